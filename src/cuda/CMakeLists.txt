if(NOT TESSERA_CUDA)
  tessera_library(cuda SOURCES presence.cpp gemm_plan.cpp not_built.cpp USES tessera_ops)
  return()
endif()

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
tessera_library(cuda SOURCES presence.cpp gemm_plan.cpp attention_limits.cpp cuda_backend.cpp cuda_collectives.cpp nccl.cpp stream.cpp ${kernels} USES tessera_ops)
target_include_directories(tessera_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
