# The distribution's libraries, linked statically or as headers so that the program needs only glibc.

find_package(Threads REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)

foreach(name pcre2-8 utf8proc edit tinfo bsd md)
  find_library(${name}_archive lib${name}.a REQUIRED)
  add_library(static::${name} STATIC IMPORTED)
  set_target_properties(static::${name} PROPERTIES IMPORTED_LOCATION ${${name}_archive})
endforeach()
