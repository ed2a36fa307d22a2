tessera_library(engine
  SOURCES engine.cpp event_queue.cpp logit_editor.cpp setup.cpp step_loop.cpp
  USES tessera_cpu tessera_cuda tessera_runner tessera_schedule)
