# xgrammar, from its pinned source archive. Only its EBNF parser, compiler and matcher are built: Tessera writes the
# EBNF for schemas and patterns itself (docs/structured-output.md says why).

set(TESSERA_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "xgrammar's source archive, for a build without a network")

set(xgrammar_version 0.2.9)
set(xgrammar_sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
set(xgrammar_name xgrammar-${xgrammar_version})
set(xgrammar_folder ${PROJECT_BINARY_DIR}/xgrammar)
set(xgrammar_root ${xgrammar_folder}/${xgrammar_name})

# pip knows this machine's index, proxy and certificates. It insists on asking an archive's build backend for metadata,
# so it is given a backend that copies the archive's own: nothing else is downloaded, and nothing in the archive runs.
function(download_xgrammar)
  file(WRITE ${xgrammar_folder}/backend/scikit_build_core/__init__.py "")
  file(WRITE ${xgrammar_folder}/backend/scikit_build_core/build.py [[
import os, shutil
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{folder}/xgrammar.dist-info")
    shutil.copy("PKG-INFO", f"{folder}/xgrammar.dist-info/METADATA")
    return "xgrammar.dist-info"
]])
  file(WRITE ${xgrammar_folder}/pin.txt "xgrammar==${xgrammar_version} --hash=sha256:${xgrammar_sha256}\n")
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${xgrammar_folder}/backend
      python3 -m pip download --quiet --disable-pip-version-check --no-deps --no-binary xgrammar --no-build-isolation
      --requirement pin.txt
    WORKING_DIRECTORY ${xgrammar_folder}
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not download ${xgrammar_name}.tar.gz. Install pip, or fetch that file elsewhere "
      "and name it in -DTESSERA_XGRAMMAR_ARCHIVE=PATH.")
  endif()
endfunction()

if(NOT EXISTS ${xgrammar_root}/ready)
  if(TESSERA_XGRAMMAR_ARCHIVE)
    set(xgrammar_archive ${TESSERA_XGRAMMAR_ARCHIVE})
  else()
    download_xgrammar()
    set(xgrammar_archive ${xgrammar_root}.tar.gz)
  endif()
  file(SHA256 ${xgrammar_archive} xgrammar_found_sha256)
  if(NOT xgrammar_found_sha256 STREQUAL xgrammar_sha256)
    message(FATAL_ERROR "${xgrammar_archive} is not ${xgrammar_name}.tar.gz: its SHA-256 must be ${xgrammar_sha256}.")
  endif()
  set(xgrammar_parts LICENSE NOTICE cpp include 3rdparty/picojson 3rdparty/dlpack/include)
  list(TRANSFORM xgrammar_parts PREPEND ${xgrammar_name}/)
  file(ARCHIVE_EXTRACT INPUT ${xgrammar_archive} DESTINATION ${xgrammar_folder} PATTERNS ${xgrammar_parts})
  # It takes a token that merely contains the one before it for an extension of that one, and masks both or neither.
  file(READ ${xgrammar_root}/cpp/tokenizer_info.cc xgrammar_source)
  string(REPLACE "token.find(prefix_stack.top().first)" "token.rfind(prefix_stack.top().first, 0)" xgrammar_source
    "${xgrammar_source}")
  file(WRITE ${xgrammar_root}/cpp/tokenizer_info.cc "${xgrammar_source}")
  file(TOUCH ${xgrammar_root}/ready)
endif()

# One translation unit, so that its headers are compiled once. CMake's own unity files hold absolute paths, which
# would keep ccache from sharing the object between build folders.
set(xgrammar_unit compiled_grammar earley_parser fsm fsm_builder grammar grammar_builder grammar_compiler
  grammar_functor grammar_matcher grammar_parser grammar_printer suffix_automata testing tokenizer_info
  support/recursion_guard)
list(TRANSFORM xgrammar_unit REPLACE ".+" "#include \"\\0.cc\"\n")
list(JOIN xgrammar_unit "" xgrammar_unit)
file(CONFIGURE OUTPUT ${xgrammar_root}/cpp/unit.cc CONTENT "${xgrammar_unit}")

# src/grammar/xgrammar_hooks.cpp defines its logging, and the converters left out here.
add_library(xgrammar OBJECT ${xgrammar_root}/cpp/unit.cc)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)
tessera_position_independent(xgrammar)
target_compile_options(xgrammar PRIVATE -w -O1)
# No fuzzer reaches it, and instrumenting it takes minutes.
if(TESSERA_FUZZ)
  target_compile_options(xgrammar PRIVATE -O0 -fno-sanitize=all)
endif()
target_compile_definitions(xgrammar PUBLIC XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0)
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_root}/include ${xgrammar_root}/cpp
  ${xgrammar_root}/3rdparty/picojson ${xgrammar_root}/3rdparty/dlpack/include)
