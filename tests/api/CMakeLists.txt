tessera_test(api SOURCES engine_test.cpp generate_test.cpp USES tessera_api)
