tessera_library(model
  SOURCES forward.cpp layout.cpp rope.cpp spec.cpp weights.cpp gpt2.cpp llama.cpp qwen2.cpp qwen3.cpp
  USES tessera_checkpoint tessera_cpu tessera_ops)
