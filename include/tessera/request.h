// What a caller asks of the engine: a prompt of token ids, and how to decode its answer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/constraint.h"
#include "tessera/tokens.h"

namespace tessera {

inline constexpr int32_t max_choices = 128;

struct TokenBias {
  int32_t token = 0;
  float bias = 0;  // -100 to 100
};

struct GenerationRequest {
  std::vector<int32_t> prompt;
  std::optional<int32_t> max_tokens;  // for each choice, 0 or more; the end of the context also gives `length`
  float temperature = 1;              // 0 is greedy
  int32_t top_k = 0;                  // 0 or -1 is off
  float top_p = 1;
  std::optional<uint64_t> seed;      // unset: a fresh one
  std::vector<int32_t> stop_tokens;  // only these end it: include Engine::end_tokens() to stop where the model does
  std::string cache_salt;            // only requests with equal salts share cached pages

  int32_t num_choices = 1;            // they compute the prompt once, and each has its own random stream
  std::vector<TokenBias> logit_bias;  // those of one token add up
  float presence_penalty = 0;         // -2 to 2; both count only the choice's output tokens
  float frequency_penalty = 0;
  // Set to get log-probabilities of the raw logits, with this many top alternatives: 0 to max_top_logprobs.
  std::optional<int32_t> logprobs;
  std::optional<int32_t> prompt_logprobs;  // the same for the prompt, which then takes nothing from the prefix cache
  std::shared_ptr<const TokenConstraint> constraint;  // optional; `submit` clones it for each choice

  float min_p = 0;  // 0 to 1
  // After each token, top_p becomes its first value if that was `top_p_reset_id`, else max(top_p * decay, top_p_min).
  float top_p_decay = 1;    // above 0, at most 1
  float top_p_min = 1e-6f;  // above 0, at most 1
  std::optional<int32_t> top_p_reset_id;
  float repetition_penalty = 1;                 // above 0; counts the prompt and the output
  std::vector<float> embedding_bias;            // empty, or a finite value for each id of the model
  int32_t min_tokens = 0;                       // no stop token is drawn, and no stop sequence counts, before this many
  int32_t no_repeat_ngram_size = 0;             // 0 is off
  std::vector<std::vector<int32_t>> bad_words;  // none is empty
  std::vector<std::vector<int32_t>> stop_sequences;  // matched against the output alone, and delivered like any tokens

  // Above 1, the choices are the best `num_choices` hypotheses of a beam search, best first, and their events come when
  // it ends. Nothing is drawn, so the temperature, top_k, top_p, min_p and seed play no part.
  int32_t beam_width = 1;
  float length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::heuristic;
  float beam_diversity = 0;

  // The caller's guess at how the answer begins. It is checked, never trusted.
  std::vector<int32_t> draft_tokens;
  std::vector<float> draft_logits;                  // empty, or [draft_tokens][ids of the model]: those of the guesser
  std::optional<float> draft_acceptance_threshold;  // 0 to 1; without logits, the guesser counts as certain

  // The name of one of the engine's adapters, or empty. With a prompt-tuning adapter, the prompt's ids from the
  // vocabulary size on are its virtual tokens; a prompt that has none gets them all in front.
  std::string adapter;

  // Virtual tokens of the request's own, [tokens][the model's width], in place of a prompt-tuning adapter's. Requests
  // that share the pointer share its rows on the device, of which there are `EngineOptions::max_virtual_tokens`.
  std::shared_ptr<const std::vector<float>> prompt_table;

  // Raw logits in the events. Each row is copied to the host, so these are slow.
  bool context_logits = false;  // the prompt then takes nothing from the prefix cache
  bool generation_logits = false;
};

}  // namespace tessera
