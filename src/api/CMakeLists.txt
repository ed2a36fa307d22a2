tessera_library(api SOURCES batch_input.cpp generate.cpp llm.cpp USES tessera_protocol)
