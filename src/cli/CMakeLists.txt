find_package(CLI11 REQUIRED)

tessera_library(cli
  SOURCES batch.cpp batch_output.cpp bench.cpp chat.cpp console.cpp file.cpp flags.cpp info.cpp line_editor.cpp
          line_reader.cpp loading.cpp perplexity.cpp quantize.cpp run.cpp serve.cpp tally.cpp text_model.cpp
          tokenize.cpp
  USES tessera_calibrate tessera_server tessera_protocol tessera_engine static::edit static::tinfo static::bsd static::md)

add_executable(tessera main.cpp)
target_compile_definitions(tessera PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
target_link_libraries(tessera PRIVATE tessera_cli CLI11::CLI11)
# CLI11 is large and runs once, so more would only slow the build. Less would slow the program: the linker keeps this
# file's copies of the standard library's templates.
target_compile_options(tessera PRIVATE -O1)
