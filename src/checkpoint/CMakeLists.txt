tessera_library(checkpoint
  SOURCES generation_config.cpp safetensors.cpp settings.cpp
  USES tessera_base)
