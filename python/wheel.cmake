# What `pip install` builds: the module and the program, with CUDA by the Makefile's rule.

set(TESSERA_PYTHON ON CACHE BOOL "" FORCE)

if(NOT "$ENV{TESSERA_CUDA}" MATCHES "^[01]?$")
  message(FATAL_ERROR "TESSERA_CUDA must be 0 or 1.")
elseif("$ENV{TESSERA_CUDA}" STREQUAL "1" OR ("$ENV{TESSERA_CUDA}" STREQUAL "" AND EXISTS /dev/nvidiactl))
  set(TESSERA_CUDA ON CACHE BOOL "" FORCE)
  # pip's isolation hides pip itself, which may be needed to fetch the compiler.
  execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH ${PROJECT_SOURCE_DIR}/scripts/find-nvcc
    OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(ENV{CUDACXX} ${nvcc})
else()
  set(TESSERA_CUDA OFF CACHE BOOL "" FORCE)
endif()
