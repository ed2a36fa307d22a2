// What a rank does together with others. Like a back end's operations, these are enqueued in order on its memory, and
// may be part of a graph. Every rank of a stage makes the same calls, with the same shapes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ops/operations.h"

namespace tessera {

// Turns a step's tokens into rows of this rank's part of the embedding table, for an Embed whose `virtual_tokens` end
// with a row of zeros. Every token that another rank embeds reads that row.
struct LocalTokens {
  const int32_t* tokens = nullptr;
  int32_t* out = nullptr;
  int32_t num_tokens = 0;
  int32_t first_id = 0;
  int32_t num_ids = 0;
  int32_t vocab_size = 0;
  int32_t num_virtual = 0;  // that this rank embeds

  TESSERA_HOST_DEVICE constexpr int32_t row_of(int32_t token) const {
    if (token >= first_id && token < first_id + num_ids) return token - first_id;
    return num_ids + (token >= vocab_size && token - vocab_size < num_virtual ? token - vocab_size : num_virtual);
  }
};

// Sets the stage's parts side by side, in rank order. Columns past those of `whole` are padding, and are dropped.
struct GatherColumns {
  Matrix part;
  Matrix whole;
  std::byte* scratch = nullptr;  // as large as all the parts, with their strides
};

// From a matrix's first element to the end of its last row's stride.
constexpr int64_t num_spanned(const Matrix& matrix) { return matrix.num_rows * matrix.stride; }

class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void localize(const LocalTokens& op) = 0;
  // Replaces the matrix by its sum over the stage's ranks. All of them get the same bits.
  virtual void all_reduce(const Matrix& matrix) = 0;
  // Has the effect of `all_reduce` on the delta, and then of Backend::add_norm. Not with `gather`.
  virtual void reduce_add_norm(const AddNorm& op) = 0;
  virtual void gather(const GatherColumns& op) = 0;
  // To the rank in this one's place in the next stage, and from that in the stage before.
  virtual void send(const Matrix& matrix) = 0;
  virtual void receive(const Matrix& matrix) = 0;

  // Throws an Error if work that the back end has finished gave up on another rank.
  virtual void check() = 0;
  // Makes enqueued work stop waiting for other ranks. Its results are then worthless. Any thread may call it.
  virtual void abort() = 0;
};

// Some ranks as they start, when their hosts can talk but their devices cannot yet.
struct Peers {
  int32_t index = 0;  // this rank's
  int32_t count = 1;
  // Every rank gives as many bytes, and gets those of all in order.
  std::function<std::vector<std::byte>(std::span<const std::byte>)> all_gather;
};

}  // namespace tessera
