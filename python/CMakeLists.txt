# The Python package: tessera/ beside the extension module and the program, from the same objects as the program.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN tessera native/answer.cpp native/module.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(_native PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
# Of the command line only its table of flags is linked. glibc ends a thread with libgcc_s, so the module must unwind
# with the same.
target_link_libraries(_native PRIVATE tessera_cli gcc_s)
target_link_options(_native PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)

if(SKBUILD)
  # The engine starts other ranks with the program that it finds beside itself.
  install(TARGETS _native tessera COMPONENT python LIBRARY DESTINATION tessera RUNTIME DESTINATION tessera)
  install(FILES _tessera_command.py COMPONENT python DESTINATION .)
  install(CODE "
    execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${PROJECT_SOURCE_DIR}/scripts/licenses]]
      [[${PROJECT_BINARY_DIR}]] [[${SKBUILD_METADATA_DIR}/licenses]] [[${Python_EXECUTABLE}]])"
    COMPONENT python)
  return()
endif()

# Links make the build folder's python/ importable, and an edit needs no build.
set(package ${CMAKE_CURRENT_BINARY_DIR}/tessera)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS tessera/*.py tessera/*.pyi tessera/py.typed)
foreach(file IN LISTS files ITEMS ${PROJECT_BINARY_DIR}/tessera)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
