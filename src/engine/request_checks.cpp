// Ranges first, which need no model, and then ids and lengths.
#include "engine/request_checks.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"

namespace tessera {
namespace {

using Words = std::vector<std::vector<int32_t>>;

// Every step looks at all of them.
constexpr size_t max_word_tokens = 65536;

void check_between(std::string_view field, float value, float least, float most) {
  if (!(value >= least && value <= most)) fail("{} is {}, but must be from {} to {}.", field, value, least, most);
}

void check_fraction(std::string_view field, float value) {
  if (!(value > 0 && value <= 1)) fail("{} is {}, but must be above 0 and at most 1.", field, value);
}

void check_not_negative(std::string_view field, int32_t value) {
  if (value < 0) fail("{} is {}, but must not be negative.", field, value);
}

void check_finite(std::string_view field, const std::vector<float>& values) {
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) fail("{} has {} at index {}, but must be finite.", field, *bad, bad - values.begin());
}

void check_words(std::string_view field, const Words& words) {
  size_t num_tokens = 0;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i].empty()) fail("{} has no tokens at index {}. Leave that entry out.", field, i);
    num_tokens += words[i].size();
  }
  if (num_tokens > max_word_tokens) {
    fail("{} has {} tokens in all, but may have {}. Give fewer.", field, num_tokens, max_word_tokens);
  }
}

void check_beam_ranges(const GenerationRequest& request) {
  check_count("beam_width", request.beam_width, 1, max_beam_width);
  check_between("length_penalty", request.length_penalty, -10, 10);
  check_between("beam_diversity", request.beam_diversity, 0, 1e6f);
  if (request.beam_width == 1) return;
  if (request.num_choices > request.beam_width) {
    fail("n is {}, but beam_width is only {}. Lower the first or raise the second.", request.num_choices,
         request.beam_width);
  }
  const std::pair<const char*, bool> conflicts[] = {{"structured output or a forced tool call", !!request.constraint},
                                                    {"draft_token_ids", !request.draft_tokens.empty()},
                                                    {"generation_logits", request.generation_logits}};
  for (const auto& [name, is_used] : conflicts) {
    if (is_used) fail("beam_width cannot be combined with {}. Leave one of them out.", name);
  }
}

void check_draft_ranges(const GenerationRequest& request) {
  check_between("draft_acceptance_threshold", request.draft_acceptance_threshold.value_or(0), 0, 1);
  check_finite("draft_logits", request.draft_logits);
  if (request.draft_tokens.empty() && (request.draft_acceptance_threshold || !request.draft_logits.empty())) {
    fail("{} needs draft_token_ids. Give them, or leave it out.",
         request.draft_logits.empty() ? "draft_acceptance_threshold" : "draft_logits");
  }
}

void check_id(std::string_view field, int32_t id, int32_t num_ids) {
  if (id < 0 || id >= num_ids) {
    fail("{} has the token id {}, but this model's ids are from 0 to {}.", field, id, num_ids - 1);
  }
}

void check_ids(std::string_view field, const std::vector<int32_t>& ids, int32_t num_ids) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= num_ids) {
      fail("{} has the token id {} at index {}, but this model's ids are from 0 to {}.", field, ids[i], i, num_ids - 1);
    }
  }
}

void check_prompt(const GenerationRequest& request, const RequestLimits& limits) {
  if (request.prompt.empty()) fail("the prompt has no tokens. Give at least one.");
  const int32_t num_added = num_prepended(request, limits);
  const int64_t size = std::ssize(request.prompt) + num_added;
  if (size + (request.max_tokens == 0 ? 0 : 1) > limits.max_context) {
    fail("the prompt has {} tokens{}, but the context holds {}, the answer included. Shorten the prompt{}.", size,
         num_added > 0 ? " with its adapter's" : "", limits.max_context,
         limits.max_context < limits.model_context
             ? format_text(", or raise --max-context and --kv-tokens: the model allows {}", limits.model_context)
             : "");
  }
  if (size > limits.max_prompt_tokens.value_or(limits.max_context)) {
    fail(
        "the prompt has {} tokens, but this model reads a prompt in one step of at most {}. Shorten the prompt, or "
        "raise --max-step-tokens.",
        size, *limits.max_prompt_tokens);
  }
  if (limits.max_prompt_tokens && size < 2) {
    fail("the prompt has one token, but this model's positions need two. End it with [gMASK] and <sop>.");
  }
  check_ids("the prompt", request.prompt, limits.vocab_size + limits.num_virtual_tokens);
  if (request.prompt_logprobs && num_added < limits.num_virtual_tokens) {
    fail("prompt_logprobs cannot score the virtual tokens in this prompt. Leave them out: the adapter adds its own.");
  }
}

void check_beams(const GenerationRequest& request, const RequestLimits& limits) {
  if (request.beam_width > limits.max_beam_width) {
    fail(
        "beam_width is {}, but this engine allows {}. Lower it, or raise --max-beam-width, --max-batch and "
        "--max-step-tokens.",
        request.beam_width, limits.max_beam_width);
  }
  const int64_t count = candidates_per_beam(beam_options(request, limits));
  if (std::min<int64_t>(count, limits.num_token_ids) > max_row_candidates) {
    fail(
        "beam_width {} with these stop tokens and sequences needs {} candidates a beam, but may have {}. Lower it, or "
        "give fewer of them.",
        request.beam_width, count, max_row_candidates);
  }
}

}  // namespace

void check_count(std::string_view field, int32_t value, int32_t least, int32_t most) {
  if (value < least || value > most) fail("{} is {}, but must be from {} to {}.", field, value, least, most);
}

void check_ranges(const GenerationRequest& request) {
  check_not_negative("max_tokens", request.max_tokens.value_or(0));
  if (!std::isfinite(request.temperature) || request.temperature < 0) {
    fail("temperature is {}, but must be a finite number, 0 or more.", request.temperature);
  }
  if (request.top_k < -1) fail("top_k is {}, but must be positive, or 0 or -1 to turn it off.", request.top_k);
  check_between("top_p", request.top_p, 0, 1);
  check_between("min_p", request.min_p, 0, 1);
  check_fraction("top_p_decay", request.top_p_decay);
  check_fraction("top_p_min", request.top_p_min);
  check_count("n", request.num_choices, 1, max_choices);
  for (const TokenBias& each : request.logit_bias) check_between("a value of logit_bias", each.bias, -100, 100);
  check_finite("embedding_bias", request.embedding_bias);
  if (request.prompt_table) check_finite("prompt_table", *request.prompt_table);
  check_between("presence_penalty", request.presence_penalty, -2, 2);
  check_between("frequency_penalty", request.frequency_penalty, -2, 2);
  if (!std::isfinite(request.repetition_penalty) || request.repetition_penalty <= 0) {
    fail("repetition_penalty is {}, but must be a finite number above 0. 1 turns it off.", request.repetition_penalty);
  }
  check_not_negative("min_tokens", request.min_tokens);
  if (request.min_tokens > request.max_tokens.value_or(request.min_tokens)) {
    fail("min_tokens is {}, but max_tokens is only {}. Lower the first or raise the second.", request.min_tokens,
         *request.max_tokens);
  }
  check_not_negative("no_repeat_ngram_size", request.no_repeat_ngram_size);
  check_words("bad_words", request.bad_words);
  check_words("stop_token_sequences", request.stop_sequences);
  check_count("the number of top logprobs", request.logprobs.value_or(0), 0, max_top_logprobs);
  check_count("the number of top logprobs for the prompt", request.prompt_logprobs.value_or(0), 0, max_top_logprobs);
  check_beam_ranges(request);
  check_draft_ranges(request);
}

int32_t count_table_tokens(const std::vector<float>& table, int32_t width, int32_t max_virtual_tokens) {
  if (table.empty() || table.size() % width != 0) {
    fail("prompt_table has {} values, but must have this model's {} for each of its tokens.", table.size(), width);
  }
  const int64_t count = std::ssize(table) / width;
  if (count > max_virtual_tokens) {
    fail("prompt_table has {} tokens, but the engine's max_virtual_tokens is {}. Raise it.", count, max_virtual_tokens);
  }
  return static_cast<int32_t>(count);
}

int32_t num_prepended(const GenerationRequest& request, const RequestLimits& limits) {
  const auto is_virtual = [&](int32_t id) { return id >= limits.vocab_size; };
  return limits.num_virtual_tokens == 0 || std::ranges::any_of(request.prompt, is_virtual) ? 0
                                                                                           : limits.num_virtual_tokens;
}

int32_t max_new_tokens(const GenerationRequest& request, const RequestLimits& limits) {
  const int64_t room = limits.max_context - std::ssize(request.prompt) - num_prepended(request, limits);
  return static_cast<int32_t>(
      std::max<int64_t>(0, std::min<int64_t>(room, request.max_tokens.value_or(limits.max_context))));
}

BeamOptions beam_options(const GenerationRequest& request, const RequestLimits& limits) {
  return {.width = request.beam_width,
          .max_tokens = max_new_tokens(request, limits),
          .length_penalty = request.length_penalty,
          .early_stopping = request.early_stopping,
          .diversity = request.beam_diversity,
          .min_tokens = request.min_tokens,
          .stop_tokens = request.stop_tokens,
          .stop_sequences = request.stop_sequences};
}

void check_request(const GenerationRequest& request, const RequestLimits& limits) {
  check_prompt(request, limits);
  check_ranges(request);
  const int32_t vocab_size = limits.vocab_size;
  check_ids("stop_token_ids", request.stop_tokens, vocab_size);
  for (const TokenBias& each : request.logit_bias) check_id("logit_bias", each.token, vocab_size);
  check_id("top_p_reset_id", request.top_p_reset_id.value_or(0), vocab_size);
  for (const auto& word : request.bad_words) check_ids("an entry of bad_words_token_ids", word, vocab_size);
  for (const auto& word : request.stop_sequences) check_ids("an entry of stop_token_sequences", word, vocab_size);
  if (!request.embedding_bias.empty() && std::ssize(request.embedding_bias) != vocab_size) {
    fail("embedding_bias has {} values, but must have one for each of this model's {} ids.",
         request.embedding_bias.size(), vocab_size);
  }
  check_ids("draft_token_ids", request.draft_tokens, limits.num_token_ids);
  if (!request.draft_logits.empty() && request.draft_logits.size() != request.draft_tokens.size() * vocab_size) {
    fail("draft_logits has {} values, but must have this model's {} for each of the {} drafts.",
         request.draft_logits.size(), vocab_size, request.draft_tokens.size());
  }
  if (request.beam_width > 1) check_beams(request, limits);
  if (request.constraint && request.constraint->is_finished()) {
    fail("the answer's format allows no token at all. Loosen it.");
  }
}

}  // namespace tessera
