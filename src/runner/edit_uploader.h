// Takes a step's RowEdits to the device through one block of planned size, and applies them.
#pragma once

#include <algorithm>

#include "ops/backend.h"
#include "schedule/row_edits.h"

namespace tessera {

class EditUploader {
 public:
  // Room for the largest row, or for every row to have a mask and 4,096 words besides. Room for the most that a step
  // can have would exceed that of its logits.
  static int64_t block_bytes(int32_t max_samples, int32_t vocab_size) {
    const int64_t usual_words = max_samples * int64_t{vocab_size / 32 + 4096};
    return std::max(usual_words, max_edit_words(vocab_size)) * word_bytes + max_samples * edit_bytes;
  }

  // `block` is device memory of `size_bytes`, which block_bytes() gave. The marker is this object's alone.
  EditUploader(Backend& backend, std::byte* block, int64_t size_bytes, int marker)
      : backend_(backend),
        block_(block),
        size_bytes_(size_bytes),
        staging_(backend.allocate_staging(size_bytes)),
        marker_(marker) {
    backend.mark(marker);
  }

  // Nearly always one round. Another waits for the forward pass.
  void apply(const RowEdits& edits, const Matrix& logits, SampleRow* samples) {
    for (auto next = edits.rows.begin(); next != edits.rows.end();) {
      backend_.wait(marker_);
      auto* staged = reinterpret_cast<RowEdit*>(staging_.get());
      const int32_t* words = edits.words.data() + next->first_word;
      int32_t count = 0, num_words = 0;
      do {
        staged[count] = *next;
        staged[count++].first_word = num_words;
        num_words += next++->num_words();
      } while (next != edits.rows.end() &&
               (count + 1) * edit_bytes + (num_words + next->num_words()) * word_bytes <= size_bytes_);
      std::copy_n(words, num_words, reinterpret_cast<int32_t*>(staged + count));
      backend_.upload(block_, staged, count * edit_bytes + num_words * word_bytes);
      backend_.mark(marker_);
      backend_.edit_logits({.logits = logits,
                            .edits = reinterpret_cast<const RowEdit*>(block_),
                            .num_edits = count,
                            .words = reinterpret_cast<const int32_t*>(block_ + count * edit_bytes),
                            .samples = samples});
    }
  }

 private:
  static constexpr int64_t edit_bytes = sizeof(RowEdit), word_bytes = sizeof(int32_t);

  Backend& backend_;
  std::byte* block_;
  int64_t size_bytes_;
  Buffer staging_;  // free once the marker is reached
  int marker_;
};

}  // namespace tessera
