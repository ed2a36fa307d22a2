// Searches with two beams from a packed batch of token ids, and reads the tensors. Usage: batch_example [MODEL]
#include <tessera/tessera.h>

#include <iostream>

int main(int argc, char** argv) try {
  tessera::LLM llm(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct", {.max_context = 2048});
  std::vector<int32_t> ids;
  std::vector<int32_t> lengths;
  for (const char* text : {"The capital of Italy is", "The largest planet in the solar system is"}) {
    const std::vector<int32_t> prompt = llm.encode(text);
    ids.insert(ids.end(), prompt.begin(), prompt.end());
    lengths.push_back(static_cast<int32_t>(prompt.size()));
  }

  const tessera::GenerationOutput output =
      tessera::generate(llm.engine(), {.ids = tessera::Tensor::from(ids),
                                       .lengths = tessera::Tensor::from(lengths),
                                       .options = {{.max_tokens = 6, .logprobs = 0, .beam_width = 2}}});

  for (int64_t row = 0; row < std::ssize(lengths); ++row) {
    for (int64_t beam = 0; beam < 2; ++beam) {
      const int32_t length = output.lengths[row].values<int32_t>()[beam];
      std::cout << output.cumulative_logprobs[row].values<float>()[beam] << '\t'
                << llm.decode(output.ids[row][beam].values<int32_t>().first(length)) << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
