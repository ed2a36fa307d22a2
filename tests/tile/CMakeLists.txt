tessera_test(tile SOURCES layout_test.cpp USES tessera_base)
