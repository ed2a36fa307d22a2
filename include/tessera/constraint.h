// Limits which token may come next in one answer. A grammar implements it, and the engine obeys it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace tessera {

// One thread at a time uses an instance, except that any may clone one that is not changing. An exception fails only
// the answer that the instance serves.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // A copy in the same state, for another choice of the request. Copies may be used on different threads.
  virtual std::unique_ptr<TokenConstraint> clone() const = 0;

  // Writes every word: bit `id % 32` of word `id / 32` is set if the id may come next. The mask covers the model's
  // vocabulary, which may be larger or smaller than the tokenizer's. End tokens are allowed only where the answer may
  // end. Not called once finished.
  virtual void fill_mask(std::span<uint32_t> mask) = 0;

  // Moves past a token, end tokens included. Returns false, and stays where it is, if the token cannot come next.
  // A mask may be stricter than this.
  virtual bool accept(int32_t token) = 0;

  // Undoes the last tokens that were accepted, such as drafts that the model did not confirm.
  virtual void rollback(int32_t num_tokens) = 0;

  // Whether nothing may follow, not even an end token. The answer then finishes with `stop`.
  virtual bool is_finished() const = 0;
};

}  // namespace tessera
