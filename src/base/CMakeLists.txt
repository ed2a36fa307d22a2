tessera_library(base
  SOURCES dtype.cpp files.cpp format.cpp json.cpp logger.cpp stream.cpp tensor.cpp workspace.cpp
  USES fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads)
