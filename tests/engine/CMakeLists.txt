tessera_test(engine SOURCES generation_test.cpp refusal_test.cpp USES tessera_engine)
