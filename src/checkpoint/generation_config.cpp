#include "checkpoint/generation_config.h"

#include <algorithm>
#include <limits>

#include "checkpoint/settings.h"

namespace tessera {
namespace {

struct Unapplied {
  const char* key;
  const char* neutral;  // the JSON value with which it changes nothing
};

constexpr Unapplied unapplied_settings[] = {
    {"repetition_penalty", "1"},
    {"presence_penalty", "0"},
    {"frequency_penalty", "0"},
    {"encoder_repetition_penalty", "1"},
    {"no_repeat_ngram_size", "0"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"min_p", "0"},
    {"top_h", "null"},
    {"typical_p", "1"},
    {"epsilon_cutoff", "0"},
    {"eta_cutoff", "0"},
    {"penalty_alpha", "0"},
    {"guidance_scale", "1"},
    {"dola_layers", "null"},
    {"token_healing", "false"},
    {"watermarking_config", "null"},
    {"num_beams", "1"},
    {"num_return_sequences", "1"},
    {"min_length", "0"},
    {"min_new_tokens", "0"},
    {"max_new_tokens", "null"},
    {"max_time", "null"},
    {"exponential_decay_length_penalty", "null"},
    {"bad_words_ids", "null"},
    {"force_words_ids", "null"},
    {"sequence_bias", "null"},
    {"suppress_tokens", "null"},
    {"begin_suppress_tokens", "null"},
    {"forced_bos_token_id", "null"},
    {"forced_eos_token_id", "null"},
    {"stop_strings", "null"},
};

// Some old checkpoints write -1 for "no end token".
std::vector<int32_t> read_end_tokens(const Settings& settings) {
  return settings.equals("eos_token_id", "-1") ? std::vector<int32_t>{} : settings.token_ids("eos_token_id");
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder) {
  const std::filesystem::path own_file = folder / "generation_config.json";
  const std::filesystem::path model_file = folder / "config.json";
  const Settings settings(std::filesystem::exists(own_file) ? own_file : model_file);

  GenerationConfig config;
  config.end_tokens = read_end_tokens(settings);
  if (config.end_tokens.empty()) config.end_tokens = read_end_tokens(Settings(model_file));
  config.do_sample = settings.flag("do_sample");
  config.temperature = settings.number("temperature", 0, 1e6);
  config.top_k = settings.integer("top_k", -1, std::numeric_limits<int32_t>::max());
  if (config.top_k) config.top_k = std::max(*config.top_k, 0);
  config.top_p = settings.number("top_p", 0, 1);
  for (const auto& [key, neutral] : unapplied_settings) {
    if (settings.has(key) && !settings.equals(key, neutral)) config.unapplied.push_back(settings.describe(key));
  }
  return config;
}

}  // namespace tessera
