// The short way out of the Hopper kernel, for a warp whose 16 rows are whole: through the epilogue in registers, and by
// TMA in pieces 128 bytes wide. Up to `num_kept` pieces wait in registers and leave while the next tile is multiplied,
// since every block ends a tile at the same moment, and L2 takes microseconds to absorb them all.
#pragma once

#include "tessera/tile/arch/tma.cuh"
#include "tessera/tile/arch/wgmma_any.cuh"
#include "tessera/tile/epilogue/finish.cuh"
#include "tessera/tile/mma.cuh"

namespace tessera::tile::detail {

// A warp fills one while TMA drains the other.
using LineBuffers = SharedTile<uint8_t, chunk_rows, 128>[2];

template <class Result, int num_kept>
class LineStore {
  static constexpr int piece_columns = 128 / sizeof(Result);

 public:
  __device__ LineStore(const CUtensorMap& map, LineBuffers& buffers) : map_(map), buffers_(buffers) {}

  // Takes the first `width` columns of the sums. No piece may be waiting.
  template <int capacity, class Sum, class Output>
  __device__ void take(const Accumulator<capacity, Sum>& sums, int width, const Output& output, Coord corner,
                       int32_t batch) {
    const auto value = [&](int index) {
      return output.value(output.scaled(sums.values[index]),
                          corner + accumulator_coord(threadIdx.x % warp_threads, index), batch);
    };
    at_ = {corner.column * int{sizeof(Result) / 2}, corner.row, batch};
    num_waiting_ = min(num_kept, width / piece_columns);
#pragma unroll
    for (int index = capacity / piece_columns - 1; index >= 0; --index) {
      Piece piece = {};
      if (index * piece_columns < width) {
#pragma unroll
        for (int i = 0; i < piece_columns / 2; i += 2) {
          const int first = index * piece_columns / 2 + i;
          convert_packet<Result>(Packet<decltype(value(0)), 2>{value(first), value(first + 1)})
              .store(&piece[i * sizeof(Result) / 4]);
        }
        if (index >= num_kept) send(index, piece);
      }
      if (index < num_kept) kept_[index] = piece;
    }
  }

  // In place of take(), after the tile has left some other way. The compiler then knows that the pieces' registers
  // were free for that.
  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < num_kept; ++i) kept_[i] = {};
  }

  __device__ bool is_waiting() const { return num_kept > 0 && num_waiting_ > 0; }

  // Registers cannot be indexed, so the pieces move up.
  __device__ void send_one() {
    send(0, kept_[0]);
#pragma unroll
    for (int i = 1; i < num_kept; ++i) kept_[i - 1] = kept_[i];
    --num_waiting_, at_.x += 64;
  }

  __device__ void send_all() {
#pragma unroll 1
    while (is_waiting()) send_one();
  }

 private:
  using Piece = Packet<uint32_t, 16>;

  __device__ void send(int index, const Piece& piece) {
    auto& buffer = buffers_[turn_ ^= 1];
    tma_wait_for_store_reads<1>();
    __syncwarp();
    write(buffer, piece);
    fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % warp_threads == 0) tma_store(map_, {at_.x + 64 * index, at_.y, at_.z}, &buffer);
    tma_commit_stores();
  }

  template <class Buffer>
  __device__ static void write(Buffer& buffer, const Piece& piece) {
    const int lane = threadIdx.x % warp_threads;
#pragma unroll
    for (int i = 0; i < 16; i += 8 / sizeof(Result)) {
      if constexpr (sizeof(Result) == 2) {
        store_matrices(buffer.at(lane % 16, i * 8 + lane / 16 * 16),
                       {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]});
      } else {
        const Coord at = accumulator_coord(lane, i);
        Packet<uint32_t, 2>{piece[i], piece[i + 1]}.store(buffer.at(at.row, at.column * 4));
      }
    }
  }

  const CUtensorMap& map_;
  LineBuffers& buffers_;
  Piece kept_[num_kept > 0 ? num_kept : 1] = {};
  int num_waiting_ = 0, turn_ = 0;
  int3 at_;
};

}  // namespace tessera::tile::detail
