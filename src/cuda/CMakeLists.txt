if(NOT TESSERA_CUDA)
  tessera_library(cuda SOURCES presence.cpp not_built.cpp USES tessera_ops)
  return()
endif()
