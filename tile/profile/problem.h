// One GEMM's operands on the device, and the check of its result.
#pragma once

#include <functional>

#include "tessera/tile/catalogue.h"
#include "tessera/tile/reference/device_tensor.h"

namespace tessera::tile::profile {

// Device memory of any size.
class Bytes {
 public:
  explicit Bytes(size_t count) : lines_({static_cast<int32_t>(checked_lines(count)), line_bytes}) {}

  void* data() { return lines_.view().data; }

 private:
  static constexpr int32_t line_bytes = 1 << 16;

  static size_t checked_lines(size_t count) {
    if (count >= size_t{1} << 46) throw Error("a matrix of this shape fits no GPU. Choose a smaller one.");
    return ceil_div(count, line_bytes);
  }

  DeviceTensor<uint8_t> lines_;
};

struct Shape {
  int32_t m = 0, n = 0, k = 0;
  Major a_order = Major::row, b_order = Major::column;
  int32_t beta = 0;
  GemmSplit split{};
};

class Problem {
 public:
  Problem(const CatalogueEntry& entry, const Shape& shape);

  const GemmCall& call() const { return call_; }

  // Runs `multiply` on random integers, whose sums are exact in any order, and compares D with the reference GEMM for
  // equality. Of more than 509 rows or columns it takes 509, evenly spread, with the first and the last.
  bool verify(const std::function<void()>& multiply);

  // Uniform values that use all of each type's bits, as timing needs: zeros draw less power.
  void randomize();

 private:
  template <class Void>
  AnyMatrix<Void> allocate(ElementType type, Coord extent, Major order);

  std::vector<Bytes> memory_;
  GemmCall call_;
};

}  // namespace tessera::tile::profile
