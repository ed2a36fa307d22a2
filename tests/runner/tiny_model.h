// A temporary model folder that holds only a config.json, for running on random weights.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/format.h"
#include "base/random.h"
#include "checkpoint/scratch_folder.h"

namespace tessera {

struct TinyConfig {
  int32_t max_context = 1024;
  int32_t num_layers = 2;
  std::string dtype = "bfloat16";
  int32_t vocab_size = 500;
  std::string family = R"("model_type": "llama")";  // and any settings that only it has
};

class TinyModel {
 public:
  static constexpr int32_t vocab_size = 500;  // unless the config has more

  explicit TinyModel(const TinyConfig& config = {}) {
    folder_.write("config.json",
                  format_text(R"({{{}, "vocab_size": {}, "hidden_size": 256, "intermediate_size": 256,
                           "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": {},
                           "num_hidden_layers": {}, "dtype": "{}"}})",
                              config.family, config.vocab_size, config.max_context, config.num_layers, config.dtype));
  }

  const std::filesystem::path& folder() const { return folder_.path(); }

  // Prompts of one seed begin alike.
  static std::vector<int32_t> prompt(int32_t size, uint64_t seed) {
    std::vector<int32_t> tokens(size);
    for (int32_t i = 0; i < size; ++i) tokens[i] = static_cast<int32_t>(random_bits(seed, 0, i) % vocab_size);
    return tokens;
  }

 private:
  ScratchFolder folder_;
};

}  // namespace tessera
