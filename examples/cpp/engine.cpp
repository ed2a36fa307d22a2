// Runs three requests of token ids at once: by callback, by iterator and awaited. Usage: engine_example [MODEL]
#include <tessera/tessera.h>

#include <iostream>

int main(int argc, char** argv) try {
  // A program that has a tokenizer of its own would make a tessera::Engine, from the same arguments.
  tessera::LLM llm(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct", {.max_context = 2048});
  tessera::Engine& engine = llm.engine();
  const auto request = [&](std::string_view text, int32_t max_tokens) {
    return tessera::GenerationRequest{
        .prompt = llm.encode(text), .max_tokens = max_tokens, .temperature = 0, .stop_tokens = engine.end_tokens()};
  };

  int num_events = 0;
  tessera::Generation watched = engine.submit(request("Once upon a time", 8), [&](const auto&) { ++num_events; });
  tessera::Generation streamed = engine.submit(request("1, 2, 3, 4,", 1000));
  tessera::Generation awaited = engine.submit(request("The capital of France is", 8));

  std::vector<int32_t> tokens;
  for (const tessera::Event& event : streamed) {
    if (event.token) tokens.push_back(*event.token);
    if (tokens.size() == 12) streamed.cancel();
  }
  std::cout << "Streamed:" << llm.decode(tokens) << '\n';
  std::cout << "Awaited:" << llm.decode(awaited.wait().choices[0].tokens) << '\n';
  watched.wait();
  std::cout << "The callback saw " << num_events << " events\n";

  const tessera::EngineStatistics statistics = engine.statistics();
  std::cout << statistics.num_generated_tokens << " tokens in " << statistics.num_steps << " steps on "
            << engine.options().device << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
