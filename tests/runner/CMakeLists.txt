tessera_test(runner SOURCES runner_test.cpp USES tessera_cpu tessera_runner tessera_schedule)
