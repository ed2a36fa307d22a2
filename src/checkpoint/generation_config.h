// The decoding defaults that a checkpoint publishes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tessera {

// A field that the checkpoint leaves out is empty, or asks for nothing.
struct GenerationConfig {
  std::vector<int32_t> end_tokens;  // not yet checked against the vocabulary
  std::optional<bool> do_sample;
  std::optional<float> temperature;
  std::optional<int32_t> top_k;  // 0 is off
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  int32_t no_repeat_ngram_size = 0;
  int32_t min_tokens = 0;
  std::vector<std::vector<int32_t>> bad_words;
  int32_t num_beams = 1;
  float length_penalty = 1;
  bool stops_early = false;        // early_stopping is true
  bool never_stops_early = false;  // it is "never"
  // The other settings that would change what transformers generates, as "typical_p = 0.9".
  std::vector<std::string> unapplied;
};

// Reads generation_config.json. What that file lacks of the end tokens, or everything if there is no such file, comes
// from config.json.
GenerationConfig read_generation_config(const std::filesystem::path& folder);

}  // namespace tessera
