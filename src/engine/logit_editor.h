// What one choice or beam does to its logits before each draw: its biases, penalties and bans.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "schedule/row_edits.h"

namespace tessera {

// It follows the tokens that are delivered and nothing else, so preemption and dropped draws leave it right. A copy
// serves another choice or beam, and shares what never changes.
class LogitEditor {
 public:
  // Beams always need one, since it asks for their log-softmax.
  static bool is_needed(const GenerationRequest& request);

  // For a request that has been validated.
  LogitEditor(const GenerationRequest& request, int32_t vocab_size);

  // Appends the edits for the next token, whose logits are in `row`, and for the token after each draft, in the rows
  // that follow. The editor is left as it was.
  void add_edits(int32_t row, RowEdits& edits, std::span<const int32_t> drafts = {});
  // Moves past an output token.
  void accept(int32_t token);

 private:
  struct Rules;

  // How often each of some ids occurs, in order of id.
  struct Counts {
    std::vector<int32_t> ids;
    std::vector<int32_t> counts;

    void add(int32_t id, int32_t change);
  };

  void count(int32_t token, int32_t change);
  float top_p_after(float top_p, int32_t token) const;
  void add_row(int32_t row, float top_p, RowEdits& edits);
  void add_bans(std::vector<int32_t>& words) const;

  std::shared_ptr<const Rules> rules_;
  float top_p_;
  int32_t num_output_ = 0;
  // Each is kept only if a rule reads it.
  std::vector<int32_t> history_;  // the prompt, then the output
  Counts in_history_;
  Counts in_output_;
};

}  // namespace tessera
