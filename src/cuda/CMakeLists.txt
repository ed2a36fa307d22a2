if(NOT TESSERA_CUDA)
  tessera_library(cuda SOURCES presence.cpp gemm_plan.cpp not_built.cpp USES tessera_ops)
  return()
endif()

file(GLOB kernels CONFIGURE_DEPENDS *.cu)
list(FILTER kernels EXCLUDE REGEX "/gather_logits.cu$")  # sm_80's code serves every chip
tessera_library(cuda SOURCES presence.cpp gemm_plan.cpp attention_limits.cpp cuda_backend.cpp cuda_collectives.cpp nccl.cpp stream.cpp ${kernels} USES tessera_ops)
target_include_directories(tessera_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# The sm_80 path: its own GEMM and attention, and these sources once more. Later chips run its PTX.
set(shared_kernels
  adapt.cu all_reduce.cu logits.cu norm.cu pages.cu prepare.cu quantize.cu rope.cu route.cu sample.cu weights.cu)
add_library(tessera_cuda_sm80 OBJECT sm80/attention.cu sm80/gemm.cu gather_logits.cu ${shared_kernels})
set_target_properties(tessera_cuda_sm80 PROPERTIES CUDA_ARCHITECTURES 80)
target_compile_definitions(tessera_cuda_sm80 PRIVATE TESSERA_SM80)
target_link_libraries(tessera_cuda_sm80 PRIVATE tessera_ops)
tessera_position_independent(tessera_cuda_sm80)
target_sources(tessera_cuda PRIVATE $<TARGET_OBJECTS:tessera_cuda_sm80>)
