tessera_library(runner SOURCES memory_plan.cpp runner.cpp step_memory.cpp USES tessera_model)
