# Compiler settings, and the two functions that declare a layer and its tests.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_program(CCACHE ccache)
if(CCACHE)
  # It caches nothing that uses a precompiled header unless it may overlook these.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

# Contraction is off so that the source alone decides how every sum is rounded.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
if(TESSERA_SANITIZE)
  add_compile_options(-fsanitize=${TESSERA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=${TESSERA_SANITIZE})
else()
  add_link_options(-static-libstdc++ -static-libgcc)
endif()
if(TESSERA_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS -ffunction-sections)
  add_link_options(-fsanitize=fuzzer -Wl,--gc-sections)
endif()

# The same objects go into the program and into Python's module. With no interposition, calls between them are still
# direct and are inlined as in a program.
function(tessera_position_independent target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
endfunction()

# Parsing these takes most of a small file's time. The first target of a kind compiles them for the rest.
set(precompiled_for_library algorithm array atomic charconv chrono cmath condition_variable deque filesystem fstream
  functional map memory mutex numeric optional set span sstream string thread unordered_map variant vector)
set(precompiled_for_test ${precompiled_for_library} random gmock/gmock.h)

function(tessera_precompile target kind)
  get_property(first GLOBAL PROPERTY tessera_first_${kind})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    list(TRANSFORM precompiled_for_${kind} REPLACE ".+" "<\\0>" OUTPUT_VARIABLE headers)
    target_precompile_headers(${target} PRIVATE ${headers})
    set_property(GLOBAL PROPERTY tessera_first_${kind} ${target})
  endif()
endfunction()

# tessera_library(NAME SOURCES ... [USES ...]) declares the static library tessera_NAME.
function(tessera_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_library(tessera_${name} STATIC ${arg_SOURCES})
  tessera_position_independent(tessera_${name})
  tessera_precompile(tessera_${name} library)
  target_include_directories(tessera_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(tessera_${name} PUBLIC ${arg_USES})
endfunction()

# tessera_test(NAME SOURCES ... [USES ...]) declares the GoogleTest program NAME_test.
function(tessera_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  tessera_precompile(${name}_test test)
  # A precompiled header needs the same definitions everywhere, and fmt brings one.
  target_link_libraries(${name}_test PRIVATE ${arg_USES} fmt::fmt-header-only GTest::gmock GTest::gtest_main)
  include(GoogleTest)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300)
endfunction()
