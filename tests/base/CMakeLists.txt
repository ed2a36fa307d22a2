# A GPU's streams are opened by the CUDA layer.
tessera_test(base SOURCES base_test.cpp memory_test.cpp USES tessera_base tessera_cuda)
set_source_files_properties(memory_test.cpp PROPERTIES COMPILE_DEFINITIONS $<$<BOOL:${TESSERA_CUDA}>:TESSERA_CUDA>)
