tessera_test(cpu SOURCES invariance_test.cpp machine_test.cpp USES tessera_cpu)
