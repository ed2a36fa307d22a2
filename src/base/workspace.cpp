// Every piece is padded to the alignment, so measuring needs no address.
#include "base/workspace.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/format.h"

namespace tessera {

Workspace::Workspace(void* base, int64_t alignment) : base_(static_cast<std::byte*>(base)), alignment_(alignment) {
  if (alignment < 1 || !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    fail("a workspace's alignment is {}, but must be a power of two.", alignment);
  }
  if (reinterpret_cast<uintptr_t>(base) % alignment != 0) {
    fail("a workspace's base must be a multiple of its alignment, {} bytes.", alignment);
  }
}

void* Workspace::take_piece(int64_t count, int64_t element_bytes, int64_t element_alignment) {
  if (element_alignment > alignment_) {
    fail("a workspace aligned to {} bytes cannot hold elements that need {}.", alignment_, element_alignment);
  }
  if (count < 0 || count > (std::numeric_limits<int64_t>::max() - used_bytes_ - alignment_) / element_bytes) {
    fail("a workspace cannot hold a piece of {} elements.", count);
  }
  void* piece = base_ != nullptr && count > 0 ? base_ + used_bytes_ : nullptr;
  used_bytes_ += round_up(count * element_bytes, alignment_);
  return piece;
}

Matrix Workspace::take_matrix(DType dtype, int32_t num_rows, int32_t num_columns) {
  if (num_rows < 0 || num_columns < 0) fail("a workspace cannot hold a matrix of {} by {}.", num_rows, num_columns);
  const int64_t element_bytes = size_of(dtype), row_bytes = round_up(num_columns * element_bytes, alignment_);
  return {take_piece(row_bytes > 0 ? num_rows : 0, std::max<int64_t>(row_bytes, 1), element_bytes), dtype, num_rows,
          num_columns, row_bytes / element_bytes};
}

}  // namespace tessera
