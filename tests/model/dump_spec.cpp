// Prints what FOLDER's config.json describes, for comparison with transformers: a line with the number of parameters
// and the context, then a line of RoPE frequencies.
#include <iostream>

#include "base/format.h"
#include "model/weights.h"

int main(int argc, char** argv) try {
  if (argc != 2) tessera::fail("usage: dump_spec FOLDER");
  const tessera::ModelSpec spec = tessera::read_model_spec(argv[1]);
  std::cout << count_parameters(spec) << " " << spec.max_context << "\n";
  for (const float frequency : spec.rope.frequencies) std::cout << tessera::format_text("{} ", double{frequency});
  std::cout << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
