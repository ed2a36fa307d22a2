tessera_library(engine
  SOURCES beam_run.cpp constraints.cpp decoder.cpp draft_model.cpp engine.cpp event_queue.cpp logit_editor.cpp
          mask_workers.cpp outbox.cpp request_checks.cpp setup.cpp speculator.cpp step_loop.cpp
  USES tessera_cpu tessera_cuda tessera_runner tessera_schedule)
