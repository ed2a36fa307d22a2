tessera_library(protocol
  SOURCES messages.cpp prompter.cpp request.cpp responder.cpp response.cpp transcript.cpp
  USES tessera_engine tessera_text)
