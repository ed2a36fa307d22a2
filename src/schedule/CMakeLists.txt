tessera_library(schedule SOURCES page_pool.cpp scheduler.cpp USES tessera_ops)
