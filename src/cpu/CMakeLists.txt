tessera_library(cpu
  SOURCES code_panels.cpp cpu_backend.cpp experts.cpp machine.cpp path_avx2.cpp path_avx512.cpp path_avx512bw.cpp
    path_portable.cpp sampling.cpp thread_pool.cpp weights.cpp
  USES tessera_ops)
