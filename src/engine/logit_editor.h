// What one choice does to its logits before each draw: its biases, its penalties and its constraint.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "schedule/step.h"

namespace tessera {

// It follows the tokens that are delivered and nothing else, so preemption and dropped draws leave it right.
class LogitEditor {
 public:
  static bool is_needed(const GenerationRequest& request);

  LogitEditor(const GenerationRequest& request, int32_t vocab_size);

  // Appends the edits for the next token, whose logits are in `row`. Throws whatever the constraint does.
  void add_edits(int32_t row, LogitEdits& edits);
  // Moves past an output token, and returns whether the constraint lets nothing follow. Throws if it forbade the token.
  bool accept(int32_t token);

 private:
  struct Entry {
    int32_t token = 0;
    float bias = 0;
    int32_t count = 0;  // in the output
  };

  Entry& entry_of(int32_t token);

  float presence_penalty_;
  float frequency_penalty_;
  std::vector<Entry> entries_;
  std::unordered_map<int32_t, size_t> index_by_token_;
  std::unique_ptr<TokenConstraint> constraint_;
  int32_t num_mask_words_;
};

}  // namespace tessera
