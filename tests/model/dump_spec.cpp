// Prints what FOLDER's config.json describes, for comparison with transformers. The lines hold the number of parameters
// and the context; each layer's window; and the magnitude and frequencies of the usual, the local and the long RoPE.
#include <iostream>

#include "base/format.h"
#include "model/weights.h"

namespace {

void print_rope(float magnitude, const std::vector<float>& frequencies) {
  if (!frequencies.empty()) std::cout << tessera::format_text("{}", double{magnitude});
  for (const float frequency : frequencies) std::cout << tessera::format_text(" {}", double{frequency});
  std::cout << "\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) tessera::fail("usage: dump_spec FOLDER");
  const tessera::ModelSpec spec = tessera::read_model_spec(argv[1]);
  std::cout << count_parameters(spec) << " " << spec.max_context << "\n";
  for (const tessera::LayerSpec& layer : spec.layers) std::cout << layer.window << " ";
  std::cout << "\n";
  print_rope(spec.rope.magnitude, spec.rope.frequencies);
  print_rope(spec.local_rope.magnitude, spec.local_rope.frequencies);
  print_rope(spec.rope.magnitude, spec.rope.long_frequencies);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
