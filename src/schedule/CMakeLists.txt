tessera_library(schedule
  SOURCES beam_search.cpp committing.cpp ngram_drafts.cpp page_pool.cpp page_tables.cpp planning.cpp scheduler.cpp
  USES tessera_ops)
