// The engine's decoding without its model: the caller brings each step's logits, and gets tokens back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/generation.h"
#include "tessera/request.h"
#include "tessera/tensor.h"

namespace tessera {

struct BatchDecoderOptions {
  int32_t vocab_size = 0;
  int32_t num_slots = 1;
  int32_t max_beam_width = 1;     // 1 to 64
  int32_t max_draft_tokens = 0;   // in one step of one slot: 0 to 16
  int32_t max_context = 1 << 20;  // a prompt and its answer
  int32_t threads = 1;            // on the CPU
};

// What one slot is given for one step.
struct SlotInput {
  // fp32, fp16 or bf16, in any memory. The last dimension has `vocab_size` logits and then any padding. The others
  // count the rows: one for the next token and one after each draft, or one for each running beam, in order, and then
  // any spare ones up to the beam width. They are only read. Minus infinity rules a token out.
  Tensor logits;
  // A guess at the tokens that come next, as in GenerationRequest.
  std::vector<int32_t> draft_tokens;
  std::vector<float> draft_logits;
  std::optional<float> draft_acceptance_threshold;
};

// As of the last `wait`.
struct SlotState {
  bool finished = true;  // also while the slot is free
  std::string error;     // empty unless the request failed
  int32_t num_steps = 0;
  // Of the slot's last step: the drafts that it kept and the token after them, or a token for each running beam.
  std::vector<int32_t> new_tokens;
  // For each running beam, the row of that step's logits that it continues. Before the first step, one beam runs.
  std::vector<int32_t> parents;
  // The answer so far. Those of a beam search stay empty until it ends.
  std::vector<GeneratedChoice> choices;
};

// Each slot decodes one request at a time, exactly as an Engine would from the same logits. One thread at a time may
// call. A call that throws an Error for its arguments changes nothing.
class BatchDecoder {
 public:
  // It runs on the stream's device, in the stream's order.
  explicit BatchDecoder(const BatchDecoderOptions& options, const Stream& stream = {});
  BatchDecoder(BatchDecoder&& other) noexcept;
  BatchDecoder& operator=(BatchDecoder&& other) noexcept;
  ~BatchDecoder();

  // Takes a free slot. The request's `stop_tokens` are its end ids. What needs a model is refused, and so are several
  // choices without beams, and drafts, which come with each step.
  void start(int32_t slot, GenerationRequest request);

  // Enqueues a step. Input i is slot i's. A slot sits the step out if it is finished, lies past the inputs, or is false
  // in `active`, which is empty or as long as they are. Once the event is reached, the logits may be overwritten and
  // `wait` does not wait for the device.
  StreamEvent launch(const std::vector<SlotInput>& inputs, const std::vector<bool>& active = {});
  // Completes the step that was launched, if there is one. Another cannot be launched before.
  void wait();
  void step(const std::vector<SlotInput>& inputs, const std::vector<bool>& active = {}) {
    launch(inputs, active);
    wait();
  }

  const SlotState& state(int32_t slot) const;

  // Frees a slot that is in no launched step, and gives its choices: of a beam search, the best first. What has not
  // finished counts as cancelled, running beams too. If the request failed, it frees the slot and throws that Error.
  std::vector<GeneratedChoice> finalize(int32_t slot);

 private:
  class Slots;
  std::unique_ptr<Slots> slots_;
};

}  // namespace tessera
