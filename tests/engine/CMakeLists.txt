tessera_test(engine
  SOURCES batch_decoder_test.cpp
    combination_test.cpp decoding_test.cpp determinism_test.cpp generation_test.cpp logit_editor_test.cpp refusal_test.cpp
  USES tessera_engine)
