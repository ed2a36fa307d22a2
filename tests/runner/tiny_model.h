// A temporary model folder that holds only a config.json, for running on random weights.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "base/format.h"
#include "base/random.h"

namespace tessera {

struct TinyConfig {
  int32_t max_context = 1024;
  int32_t num_layers = 2;
  std::string dtype = "bfloat16";
  int32_t vocab_size = 500;
};

class TinyModel {
 public:
  static constexpr int32_t vocab_size = 500;  // unless the config has more

  explicit TinyModel(const TinyConfig& config = {}) {
    std::string name = std::filesystem::temp_directory_path() / "tessera-tiny-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("cannot make the folder {}", name);
    folder_ = name;
    std::ofstream(folder_ / "config.json")
        << format_text(R"({{"model_type": "llama", "vocab_size": {}, "hidden_size": 256, "intermediate_size": 256,
                           "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": {},
                           "num_hidden_layers": {}, "dtype": "{}"}})",
                       config.vocab_size, config.max_context, config.num_layers, config.dtype);
  }
  TinyModel(const TinyModel&) = delete;
  TinyModel& operator=(const TinyModel&) = delete;
  ~TinyModel() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  const std::filesystem::path& folder() const { return folder_; }

  // Prompts of one seed begin alike.
  static std::vector<int32_t> prompt(int32_t size, uint64_t seed) {
    std::vector<int32_t> tokens(size);
    for (int32_t i = 0; i < size; ++i) tokens[i] = static_cast<int32_t>(random_bits(seed, 0, i) % vocab_size);
    return tokens;
  }

 private:
  std::filesystem::path folder_;
};

}  // namespace tessera
