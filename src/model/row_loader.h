// Prepares a weight's rows on the host for the back end, a chunk at a time and on several threads.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "checkpoint/stored_codes.h"
#include "cpu/thread_pool.h"
#include "model/layout.h"
#include "ops/backend.h"

namespace tessera {

// How much of a file is in memory at once while it is packed or compared.
inline constexpr int64_t chunk_bytes = int64_t{32} << 20;

int32_t rows_per_chunk(int64_t row_bytes);

// Whether a back end, which sees only the shard, would round the slot's plain rows with other scales than those of the
// whole weight. With 8-bit inputs and no groups that is left so: a shard's inputs have scales of their own too.
bool rounds_across_shards(const MatrixSlot& slot);

class RowLoader {
 public:
  // Fills in `count` elements of a stored row, from a stored column on. Several threads call it at once.
  using Elements = std::function<void(int32_t row, int32_t column, int32_t count, float* to)>;

  explicit RowLoader(Backend& backend);

  void load_codes(const StoredCodes& stored, const MatrixSlot& slot);
  void load_elements(const Elements& elements, const MatrixSlot& slot);

 private:
  void set_input_order(const StoredCodes& stored, const MatrixSlot& slot);
  void pack_codes(const MatrixSlot& slot, const RowRun& rows,
                  const std::function<void(int32_t first_row, int32_t num_rows, const CodeRows& to)>& read);
  void for_each_task(int32_t num_rows, const std::function<void(int32_t first, int32_t count)>& task);

  // As CodeRows.
  struct Room {
    std::vector<uint8_t> codes;
    std::vector<float> scales;
    std::vector<int8_t> zero_points;

    void reserve(int64_t num_rows, int32_t num_inputs, const Quantization& how);
    CodeRows from_row(int64_t row, int32_t num_inputs, const Quantization& how);
  };

  Backend& backend_;
  cpu::ThreadPool pool_;
  Room stored_;
  Room shard_;
  std::vector<float> elements_;
  const Projection* projection_ = nullptr;  // the newest, which has the input order below
  std::vector<int32_t> input_order_;
};

}  // namespace tessera
