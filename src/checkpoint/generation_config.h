// The decoding defaults that a checkpoint publishes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tessera {

// A field that the checkpoint leaves out is empty.
struct GenerationConfig {
  std::vector<int32_t> end_tokens;  // not yet checked against the vocabulary
  std::optional<bool> do_sample;
  std::optional<float> temperature;
  std::optional<int32_t> top_k;  // 0 is off
  std::optional<float> top_p;
  // The other settings that would change what transformers generates, as "repetition_penalty = 1.1".
  std::vector<std::string> unapplied;
};

// Reads generation_config.json. What that file lacks of the end tokens, or everything if there is no such file, comes
// from config.json.
GenerationConfig read_generation_config(const std::filesystem::path& folder);

}  // namespace tessera
