// Generates for a whole batch and waits for it: tensors of token ids in, tensors out.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "tessera/engine.h"
#include "tessera/tensor.h"

namespace tessera {

// In host memory. `choices` is the most that a row has, `longest` the longest prompt, and `new` the most tokens that a
// row may generate. A tensor that no row asks for is empty, and floats that a row lacks are 0.
struct GenerationOutput {
  Tensor ids;                        // int32 [batch, choices, longest + new]: the prompt, its answer, then the end id
  Tensor lengths;                    // int32 [batch, choices]: of the prompt and its answer, an end token included
  Tensor logprobs;                   // fp32 [batch, choices, new], with `logprobs`
  Tensor cumulative_logprobs;        // fp32 [batch, choices], likewise
  Tensor beam_scores;                // fp32 [batch, choices], with a `beam_width` above 1
  Tensor prompt_logprobs;            // fp32 [batch, longest], with `prompt_logprobs`; the first token has none
  Tensor context_logits;             // fp32 [batch, longest, vocabulary], with `context_logits`
  Tensor generation_logits;          // fp32 [batch, choices, new, vocabulary], with `generation_logits`
  std::vector<FinishReason> finish;  // [batch, choices]
};

// Tensors of ids and counts are int32, and the others fp32, fp16 or bf16. All but `ids` may be left empty.
struct GenerationInput {
  // Padded on the right, [batch, width]; or packed, [all the tokens].
  Tensor ids;
  // [batch]. Packed ids need it. Without it, a padded row is what comes before its trailing `pad_id`s.
  Tensor lengths;
  // Unset is the model's end tokens, and -1 is none. Without any, the output is filled with `pad_id`, or else -1.
  std::optional<int32_t> end_id;
  std::optional<int32_t> pad_id;
  // One for all rows, or one for each, without prompts. A beam search with one choice gives all its beams. A
  // `logprobs` or `prompt_logprobs` can only be 0: the tensors have no place for alternatives.
  std::vector<GenerationRequest> options = {GenerationRequest{}};

  Tensor embedding_bias;  // [vocabulary] or [batch, vocabulary]
  // [2, n] or [batch, 2, n]: the tokens of all the words, joined; and where each word ends, padded with -1.
  Tensor bad_words;
  Tensor stop_words;
  // [tasks, virtual tokens, width]. An id from the vocabulary size on reads a virtual token of its row's task. The
  // tasks in use must fit `EngineOptions::max_virtual_tokens`.
  Tensor prompt_table;
  Tensor tasks;         // [batch]; without it, every row has task 0
  Tensor draft_ids;     // [batch, drafts], padded with -1
  Tensor draft_logits;  // [batch, drafts, vocabulary]

  // Inputs in device or pinned memory are read in its order.
  Stream stream;
  // Called on the caller's thread for each step, from 0, once every choice has that step's token or has ended. Some may
  // be further on. Beams are known only when their search ends. An exception cancels the batch, and leaves `generate`.
  std::function<void(const GenerationOutput& so_far, int32_t step, bool is_last)> on_step;
};

// The batch may be of any size, and shares steps with the engine's other requests. Throws an Error for bad input,
// before any row starts, and if a row fails.
GenerationOutput generate(Engine& engine, const GenerationInput& input);

}  // namespace tessera
