tessera_library(engine
  SOURCES arrival.cpp batch_decoder.cpp beam_run.cpp constraints.cpp decoder.cpp draft_model.cpp engine.cpp event_queue.cpp
          generation.cpp loading.cpp prompt_tables.cpp logit_editor.cpp logits_runner.cpp
          mask_workers.cpp outbox.cpp ranks.cpp request_checks.cpp setup.cpp speculator.cpp step_loop.cpp
  USES tessera_text tessera_cpu tessera_cuda tessera_ranks tessera_schedule)
