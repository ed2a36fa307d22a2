tessera_test(base SOURCES base_test.cpp USES tessera_base)
