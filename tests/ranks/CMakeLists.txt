# Open MPI leaks, and is not built for the thread sanitizer.
if(TESSERA_SANITIZE)
  return()
endif()

tessera_test(ranks SOURCES library_test.cpp USES tessera_engine)
add_dependencies(ranks_test tessera)
