tessera_test(cpu SOURCES conversion_test.cpp invariance_test.cpp machine_test.cpp USES tessera_cpu)
