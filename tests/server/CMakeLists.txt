add_executable(faulty_server faulty_server.cpp)
target_include_directories(faulty_server PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(faulty_server PRIVATE -O0)
target_link_libraries(faulty_server PRIVATE tessera_server)
