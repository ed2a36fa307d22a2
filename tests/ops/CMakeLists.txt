tessera_test(ops
  SOURCES harness.cpp attention_check.cpp attention_test.cpp linear_check.cpp linear_test.cpp rope_test.cpp
    routing_test.cpp sample_logits_test.cpp sample_test.cpp step_test.cpp
  USES tessera_cpu tessera_cuda)
