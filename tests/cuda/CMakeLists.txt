tessera_test(cuda SOURCES gemm_test.cpp index_test.cpp USES tessera_cuda)
