tessera_library(model
  SOURCES adapters.cpp family.cpp forward.cpp layout.cpp rope.cpp row_loader.cpp shard.cpp spec.cpp weights.cpp
          chatglm.cpp falcon.cpp gemma.cpp glm.cpp gpt2.cpp gpt_neox.cpp gptj.cpp llama.cpp mistral.cpp mixtures.cpp
          phi3.cpp qwen.cpp
  USES tessera_checkpoint tessera_cpu tessera_ops)
