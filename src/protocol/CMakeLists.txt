tessera_library(protocol
  SOURCES generation.cpp messages.cpp options.cpp prompter.cpp request.cpp responder.cpp response.cpp text_model.cpp
          transcript.cpp
  USES tessera_engine tessera_grammar tessera_text)
