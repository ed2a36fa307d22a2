tessera_test(model SOURCES model_test.cpp USES tessera_model tessera_cpu)

add_executable(dump_spec dump_spec.cpp)
target_link_libraries(dump_spec PRIVATE tessera_model)

add_executable(dump_logits dump_logits.cpp)
target_link_libraries(dump_logits PRIVATE tessera_runner tessera_cpu tessera_cuda)
