tessera_test(checkpoint SOURCES checkpoint_test.cpp USES tessera_checkpoint)

add_executable(fetch_model fetch_model.cpp)
target_link_libraries(fetch_model PRIVATE tessera_checkpoint)
