if(NOT TESSERA_CUDA)
  tessera_library(cuda SOURCES presence.cpp gemm_plan.cpp not_built.cpp USES tessera_ops)
  return()
endif()

tessera_library(cuda
  SOURCES presence.cpp gemm_plan.cpp cuda_backend.cpp
          attention.cu linear_bf16.cu linear_fp16.cu logits.cu norm.cu prepare.cu rope.cu sample.cu weights.cu
  USES tessera_ops)
target_include_directories(tessera_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
