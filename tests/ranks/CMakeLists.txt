tessera_test(ranks SOURCES library_test.cpp USES tessera_engine)
add_dependencies(ranks_test tessera)
