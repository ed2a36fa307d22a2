tessera_test(cuda SOURCES index_test.cpp USES tessera_cuda)
