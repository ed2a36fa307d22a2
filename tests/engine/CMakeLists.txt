tessera_test(engine SOURCES decoding_test.cpp generation_test.cpp refusal_test.cpp USES tessera_engine)
