// Decodes logits that come from elsewhere: here, from a table of which letter follows which. One slot samples, and
// the other searches with three beams. Usage: decoder_example [cuda]
#include <tessera/tessera.h>

#include <iostream>
#include <string>
#include <string_view>

namespace {

constexpr int32_t vocab_size = 128;

// Row a, column b is the logit of b after a.
tessera::Tensor learn(std::string_view text) {
  tessera::Tensor table(tessera::DType::fp32, {vocab_size, vocab_size});
  std::ranges::fill(table.values<float>(), -20.f);
  for (size_t i = 0; i + 1 < text.size(); ++i) {
    float& logit = table[text[i]].values<float>()[text[i + 1]];
    logit = std::max(logit, 0.f) + 1;
  }
  return table;
}

}  // namespace

int main(int argc, char** argv) try {
  const bool on_gpu = argc > 1 && std::string_view(argv[1]) == "cuda";
  const tessera::Stream stream = on_gpu ? tessera::Stream::on_gpu() : tessera::Stream();
  const tessera::Memory memory = on_gpu ? tessera::Memory::device : tessera::Memory::host;
  const tessera::Tensor table = learn("a tile. a tessera. a little tile.").to(memory, stream);

  tessera::BatchDecoder decoder({.vocab_size = vocab_size, .num_slots = 2, .max_beam_width = 3}, stream);
  decoder.start(0, {.prompt = {'t'}, .max_tokens = 20, .seed = 1, .stop_tokens = {'.'}});
  decoder.start(1, {.prompt = {'t'}, .max_tokens = 20, .stop_tokens = {'.'}, .num_choices = 3, .beam_width = 3});

  while (!decoder.state(0).finished || !decoder.state(1).finished) {
    std::vector<tessera::SlotInput> inputs(2);
    for (int32_t slot = 0; slot < 2; ++slot) {
      // A model with a cache would first reorder it by `state.parents`.
      const tessera::SlotState& state = decoder.state(slot);
      const std::vector<int32_t> last = state.num_steps == 0 ? std::vector<int32_t>{'t'} : state.new_tokens;
      const tessera::Tensor logits(tessera::DType::fp32, {std::ssize(last), vocab_size}, memory, stream);
      for (int64_t row = 0; row < std::ssize(last); ++row) logits[row].copy_from(table[last[row]], stream);
      inputs[slot].logits = logits;
    }
    decoder.launch(inputs);
    decoder.wait();  // on a GPU, the host is free between these two
  }

  for (int32_t slot = 0; slot < 2; ++slot) {
    for (const tessera::GeneratedChoice& choice : decoder.finalize(slot)) {
      std::cout << "slot " << slot << ": t" << std::string(choice.tokens.begin(), choice.tokens.end()) << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
