# A project of its own, for an installed Tessera:
#   cmake -S examples/cpp -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.25)
project(tessera_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tessera 0.1 REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name}_example ${source})
  target_link_libraries(${name}_example PRIVATE tessera::tessera)
endforeach()
