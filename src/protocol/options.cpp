// Reads and checks the fields that steer decoding.
#include "protocol/options.h"

#include <charconv>

#include "protocol/fields.h"
#include "protocol/generation.h"
#include "text/jinja/strings.h"

namespace tessera::protocol {
namespace {

// Unsigned seeds keep their 64 bits too.
int64_t seed_of(const Json& value) {
  if (!is_whole(value)) refuse_type(&value, "seed", "an integer of at most 64 bits");
  return value.get<int64_t>();
}

std::vector<std::pair<int32_t, float>> logit_bias_of(const Json& value) {
  if (!value.is_object()) refuse_type(&value, "logit_bias", "an object from token ids to numbers");
  std::vector<std::pair<int32_t, float>> biases;
  for (const auto& [key, bias] : value.get_ref<const Json::object_t&>()) {
    int32_t id = -1;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ptr != key.data() + key.size() || id < 0) {
      fail("logit_bias has the key '{:.100}', but its keys must be token ids.", key);
    }
    biases.emplace_back(id, float_of(bias, format_text("logit_bias[{}]", id)));
  }
  return biases;
}

TokenLists token_lists_of(const Json& value, std::string_view name) {
  if (!value.is_array()) refuse_type(&value, name, "an array of arrays of token ids");
  if (value.size() > max_words) fail("{} has {} entries, but may have at most {}.", name, value.size(), max_words);
  TokenLists lists;
  for (const Json& ids : value) {
    lists.push_back(token_ids_of(ids, format_text("{}[{}]", name, lists.size()), "an array of token ids"));
  }
  return lists;
}

std::vector<float> logits_of(const Json& value, std::string_view name) {
  if (!value.is_array()) refuse_type(&value, name, "an array with a number for each token id");
  std::vector<float> logits;
  const std::string entry = format_text("an entry of {}", name);
  for (const Json& number : value) logits.push_back(float_of(number, entry));
  return logits;
}

std::vector<float> draft_logits_of(const Json& value) {
  if (!value.is_array()) refuse_type(&value, "draft_logits", "an array with a row of logits for each draft token");
  std::vector<float> logits;
  for (size_t i = 0; i < value.size(); ++i) {
    const std::vector<float> row = logits_of(value[i], format_text("draft_logits[{}]", i));
    if (row.empty()) fail("draft_logits[{}] is empty, but must have a number for each token id.", i);
    if (row.size() != value[0].size()) fail("draft_logits[{}] differs in length from draft_logits[0].", i);
    logits.insert(logits.end(), row.begin(), row.end());
  }
  return logits;
}

EarlyStopping early_stopping_of(const Json& value) {
  if (value == "never") return EarlyStopping::never;
  if (!value.is_boolean()) refuse_type(&value, "early_stopping", R"(true, false or "never")");
  return value.get<bool>() ? EarlyStopping::when_full : EarlyStopping::heuristic;
}

template <class Word>
void check_words(const std::vector<Word>& words, std::string_view name, std::string_view unit) {
  if (words.size() > max_words) fail("{} has {} entries, but may have at most {}.", name, words.size(), max_words);
  size_t length = 0;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i].empty()) fail("{}[{}] is empty. Leave it out.", name, i);
    length += words[i].size();
  }
  if (length > max_word_length) fail("{} has {} {}, but may have at most {}.", name, length, unit, max_word_length);
}

void check_each(const Options& options) {
  check_words(options.bad_words, "bad_words", "bytes");
  for (const std::string& word : options.bad_words) {
    if (!jinja::is_utf8(word)) fail("bad_words has a word that is not valid UTF-8. Convert it to UTF-8.");
  }
  if (options.bad_words_token_ids) check_words(*options.bad_words_token_ids, "bad_words_token_ids", "ids");
  check_words(options.stop_token_sequences, "stop_token_sequences", "ids");
  check_ranges(generation_request({}, options, {}));
  if (options.stop.size() > max_stop_strings) {
    fail("stop has {} strings, but may have at most {}.", options.stop.size(), max_stop_strings);
  }
  for (const std::string& stop : options.stop) {
    if (stop.empty() || stop.size() > max_stop_string_bytes) {
      refuse("stop", "a stop string has {} bytes, but must have from 1 to {}.", stop.size(), max_stop_string_bytes);
    }
    if (!jinja::is_utf8(stop)) refuse("stop", "a stop string is not valid UTF-8. Convert it to UTF-8.");
  }
  if (options.stop_token_ids.size() > max_stop_token_ids) {
    fail("stop_token_ids has {} ids, but may have at most {}.", options.stop_token_ids.size(), max_stop_token_ids);
  }
  for (const int32_t id : options.stop_token_ids) {
    if (id < 0) fail("stop_token_ids has {}, but a token id cannot be negative.", id);
  }
}

// A range check names its field first: "n is 0, but", or "a value of logit_bias is 101, but".
std::string_view field_named_in(std::string_view message) {
  const size_t underscore = message.substr(0, message.find(',')).find('_');
  if (underscore != message.npos) message.remove_prefix(message.rfind(' ', underscore) + 1);
  return message.substr(0, message.find_first_of(" ["));
}

// These return whether the field is one of their own.

bool read_common_option(std::string_view name, const Json& value, Options& options) {
  if (name == "max_tokens" || name == "max_completion_tokens") {
    const int32_t count = int32_of(value, name);
    if (options.max_tokens.value_or(count) != count)
      fail("max_tokens and max_completion_tokens differ. Give one of them.");
    options.max_tokens = count;
  } else if (name == "temperature") {
    options.temperature = float_of(value, name);
  } else if (name == "top_k") {
    options.top_k = int32_of(value, name);
  } else if (name == "top_p") {
    options.top_p = float_of(value, name);
  } else if (name == "seed") {
    options.seed = seed_of(value);
  } else if (name == "stop") {
    options.stop = value.is_string() ? std::vector{value.get<std::string>()} : strings_of(value, name);
  } else if (name == "stop_token_ids") {
    options.stop_token_ids = token_ids_of(value, name, "an array of token ids");
  } else if (name == "ignore_eos") {
    options.ignore_eos = boolean_of(value, name);
  } else if (name == "cache_salt") {
    options.cache_salt = string_of(&value, name);
    check_label_size(name, options.cache_salt.size());
  } else if (name == "n") {
    options.n = int32_of(value, name);
  } else if (name == "presence_penalty") {
    options.presence_penalty = float_of(value, name);
  } else if (name == "frequency_penalty") {
    options.frequency_penalty = float_of(value, name);
  } else if (name == "logit_bias") {
    options.logit_bias = logit_bias_of(value);
  } else if (name == "prompt_logprobs") {
    options.prompt_logprobs = num_alternatives_of(value, name);
  } else if (name == "echo") {
    options.echo = boolean_of(value, name);
  } else {
    return false;
  }
  return true;
}

bool read_edit_option(std::string_view name, const Json& value, Options& options) {
  if (name == "min_p") {
    options.min_p = float_of(value, name);
  } else if (name == "top_p_decay") {
    options.top_p_decay = float_of(value, name);
  } else if (name == "top_p_min") {
    options.top_p_min = float_of(value, name);
  } else if (name == "top_p_reset_id") {
    options.top_p_reset_id = int32_of(value, name);
  } else if (name == "repetition_penalty") {
    options.repetition_penalty = float_of(value, name);
  } else if (name == "no_repeat_ngram_size") {
    options.no_repeat_ngram_size = int32_of(value, name);
  } else if (name == "min_tokens") {
    options.min_tokens = int32_of(value, name);
  } else if (name == "embedding_bias") {
    options.embedding_bias = logits_of(value, name);
  } else if (name == "bad_words") {
    options.bad_words = strings_of(value, name);
  } else if (name == "bad_words_token_ids") {
    options.bad_words_token_ids = token_lists_of(value, name);
  } else if (name == "stop_token_sequences") {
    options.stop_token_sequences = token_lists_of(value, name);
  } else {
    return false;
  }
  return true;
}

bool read_search_option(std::string_view name, const Json& value, Options& options) {
  if (name == "beam_width") {
    options.beam_width = int32_of(value, name);
  } else if (name == "length_penalty") {
    options.length_penalty = float_of(value, name);
  } else if (name == "early_stopping") {
    options.early_stopping = early_stopping_of(value);
  } else if (name == "beam_diversity") {
    options.beam_diversity = float_of(value, name);
  } else if (name == "draft_token_ids") {
    options.draft_token_ids = token_ids_of(value, name, "an array of token ids");
  } else if (name == "draft_logits") {
    options.draft_logits = draft_logits_of(value);
  } else if (name == "draft_acceptance_threshold") {
    options.draft_acceptance_threshold = float_of(value, name);
  } else {
    return false;
  }
  return true;
}

}  // namespace

bool read_option(std::string_view name, const Json& value, Options& options) {
  return read_common_option(name, value, options) || read_edit_option(name, value, options) ||
         read_search_option(name, value, options);
}

int32_t num_alternatives_of(const Json& value, std::string_view name) {
  if (!is_int32(value) || value.get<int32_t>() < 0 || value.get<int32_t>() > max_top_logprobs) {
    refuse_type(&value, name, format_text("an integer from 0 to {}", max_top_logprobs));
  }
  return value.get<int32_t>();
}

void check_options(const Options& options) {
  const bool scores_prompt = options.echo || options.prompt_logprobs;
  if (const int32_t least = scores_prompt ? 0 : 1; options.max_tokens.value_or(least) < least) {
    refuse("max_tokens", "max_tokens is {}, but must be at least {}.", *options.max_tokens, least);
  }
  try {
    check_each(options);
  } catch (const RequestError&) {
    throw;
  } catch (const Error& error) {
    refuse(field_named_in(error.what()), "{}", error.what());
  }
}

}  // namespace tessera::protocol
