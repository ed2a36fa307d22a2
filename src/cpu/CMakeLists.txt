tessera_library(cpu
  SOURCES cpu_backend.cpp machine.cpp path_avx2.cpp path_avx512.cpp path_portable.cpp sampling.cpp
    thread_pool.cpp weights.cpp
  USES tessera_ops)
