#include "checkpoint/generation_config.h"

#include <algorithm>
#include <limits>

#include "checkpoint/settings.h"

namespace tessera {
namespace {

constexpr int32_t most = std::numeric_limits<int32_t>::max();

struct Unapplied {
  const char* key;
  const char* neutral;  // the JSON value with which it changes nothing
};

constexpr Unapplied unapplied_settings[] = {
    {"presence_penalty", "0"},
    {"frequency_penalty", "0"},
    {"encoder_repetition_penalty", "1"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"top_h", "null"},
    {"typical_p", "1"},
    {"epsilon_cutoff", "0"},
    {"eta_cutoff", "0"},
    {"penalty_alpha", "0"},
    {"guidance_scale", "1"},
    {"dola_layers", "null"},
    {"token_healing", "false"},
    {"watermarking_config", "null"},
    {"num_return_sequences", "1"},
    {"min_length", "0"},
    {"max_new_tokens", "null"},
    {"max_time", "null"},
    {"exponential_decay_length_penalty", "null"},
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

// As in transformers, an end token cannot be banned so.
std::vector<std::vector<int32_t>> read_bad_words(const Settings& settings, const std::vector<int32_t>& end_tokens) {
  std::vector<std::vector<int32_t>> words = settings.token_id_lists("bad_words_ids");
  std::erase_if(words, [&](const std::vector<int32_t>& word) {
    return word.size() == 1 && std::ranges::count(end_tokens, word[0]) > 0;
  });
  return words;
}

void read_beams(const Settings& settings, GenerationConfig& config) {
  config.num_beams = settings.integer("num_beams", 1, most).value_or(1);
  config.length_penalty = settings.number("length_penalty", -10, 10).value_or(1);
  config.never_stops_early = settings.equals("early_stopping", R"("never")");
  config.stops_early = !config.never_stops_early && settings.flag("early_stopping").value_or(false);
  // transformers would draw each beam's tokens, which is not a search.
  if (config.num_beams > 1 && config.do_sample.value_or(false)) {
    config.num_beams = 1;
    config.unapplied.push_back(settings.describe("num_beams"));
  }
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
  config.top_k = settings.integer("top_k", -1, most);
  if (config.top_k) config.top_k = std::max(*config.top_k, 0);
  config.top_p = settings.number("top_p", 0, 1);
  config.min_p = settings.number("min_p", 0, 1);
  config.repetition_penalty = settings.number("repetition_penalty", 1e-6, 1e6);
  config.no_repeat_ngram_size = settings.integer("no_repeat_ngram_size", 0, most).value_or(0);
  config.min_tokens = settings.integer("min_new_tokens", 0, most).value_or(0);
  config.bad_words = read_bad_words(settings, config.end_tokens);
  read_beams(settings, config);
  for (const auto& [key, neutral] : unapplied_settings) {
    if (settings.has(key) && !settings.equals(key, neutral)) config.unapplied.push_back(settings.describe(key));
  }
  return config;
}

}  // namespace tessera
