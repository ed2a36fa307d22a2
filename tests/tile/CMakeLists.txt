tessera_test(tile SOURCES layout_test.cpp tensor_test.cpp types_test.cpp USES tessera::tile)

if(TESSERA_CUDA)
  tessera_test(tile_device SOURCES device_test.cu USES tessera::tile)
  add_subdirectory(gemm)
endif()

if(TESSERA_TILE_TOOLS)
  tessera_test(tile_catalogue SOURCES catalogue_test.cpp USES tessera_tile_problem)
endif()
