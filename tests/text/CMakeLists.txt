tessera_test(text SOURCES reply_test.cpp streaming_test.cpp tokenizer_test.cpp USES tessera_text)

add_executable(tokenizer_driver tokenizer_driver.cpp)
target_compile_options(tokenizer_driver PRIVATE -O1)
target_link_libraries(tokenizer_driver PRIVATE tessera_text)

add_subdirectory(jinja)
