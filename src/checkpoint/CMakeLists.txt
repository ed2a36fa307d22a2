tessera_library(checkpoint
  SOURCES generation_config.cpp quantization_plan.cpp quantization_rules.cpp safetensors.cpp settings.cpp stored_codes.cpp
          http.cpp hub.cpp hub_cache.cpp hub_client.cpp hub_settings.cpp
  USES tessera_base tessera_text ${CMAKE_DL_LIBS})

# Only libcurl's headers: the library is loaded when a download needs it.
find_package(CURL REQUIRED)
target_include_directories(tessera_checkpoint SYSTEM PRIVATE ${CURL_INCLUDE_DIRS})
