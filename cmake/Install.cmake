# The library as its users get it: one archive that holds its dependencies, the public headers, and a CMake package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Appends `target`, and all that it links, to the list `found` wherever they are archives.
function(find_archives target)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "STATIC_LIBRARY")
    list(APPEND found ${target})
  endif()
  get_target_property(uses ${target} INTERFACE_LINK_LIBRARIES)
  foreach(used IN LISTS uses)
    string(REGEX REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1" used "${used}")
    if(TARGET "${used}" AND NOT used IN_LIST found)
      find_archives(${used})
    endif()
  endforeach()
  set(found ${found} PARENT_SCOPE)
endfunction()

set(found)
find_archives(tessera_api)
list(TRANSFORM found REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE parts)
if(TESSERA_CUDA)
  find_library(cudart_archive libcudart_static.a HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
  list(APPEND parts ${cudart_archive})
endif()

set(archive ${PROJECT_BINARY_DIR}/libtessera.a)
add_custom_command(OUTPUT ${archive}
  COMMAND ${CMAKE_CURRENT_LIST_DIR}/merge_archives.sh ${CMAKE_AR} ${archive} ${parts}
  DEPENDS ${parts} ${CMAKE_CURRENT_LIST_DIR}/merge_archives.sh
  COMMENT "Merging libtessera.a"
  VERBATIM)
add_custom_target(tessera_archive ALL DEPENDS ${archive})

# The examples link this, so that they see no more than a user does.
add_library(tessera_public INTERFACE)
add_library(tessera::tessera ALIAS tessera_public)
add_dependencies(tessera_public tessera_archive)
target_include_directories(tessera_public INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(tessera_public INTERFACE cxx_std_20)
target_link_libraries(tessera_public INTERFACE ${archive} pthread dl rt)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tessera)
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/tessera-config.cmake.in package/tessera-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(package/tessera-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS tessera COMPONENT program)
install(FILES ${archive} TYPE LIB COMPONENT cpp)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tessera TYPE INCLUDE COMPONENT cpp)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder} COMPONENT cpp)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC COMPONENT cpp)
