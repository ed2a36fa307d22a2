tessera_test(protocol SOURCES answer_test.cpp request_test.cpp USES tessera_protocol)
