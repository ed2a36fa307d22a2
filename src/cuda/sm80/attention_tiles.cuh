// The parts of sm_80 attention that depend on types: fetching a block of keys or values, and a warp's two products.
#pragma once

#include "cuda/attention_task.cuh"
#include "cuda/sm80/pipeline.cuh"

namespace tessera::cuda {

// A block of keys or values in shared memory, swizzled, which all `threads` fill. Keys that the task must not read,
// and columns past the head's size, are zeros.
template <class T, int num_keys, int head_size, int threads>
class alignas(128) KeyTile {
  static constexpr int row_bytes = head_size * sizeof(T), chunk_columns = 16 / sizeof(T);
  using Place = TilePlace<num_keys>;

 public:
  static constexpr int no_page = -1;

  __device__ void fetch(const AttentionParameters& p, const AttentionTask& task, int page, int key, bool is_value) {
    const Attention& op = p.op;
    const int size = op.heads.size, token = key % op.batch.page_size, count = page == no_page ? 0 : task.end_key - key;
    if (size_of(op.cache.dtype) == 1) {
      const char* first = static_cast<const char*>(op.cache.data) + p.strips.strip(page, task.kv_head, token, is_value);
      for_each_run([&](int row, int column, const Place& place) {
        const char* strip = first + row / strip_keys * 2 * p.strips.strip_bytes;
        const bool exists = row < count && column < size;
        copy_async(place.moved(0, 0), strip + StripLayout::code(row, column), exists ? 16 : 0);
        if (op.cache.dtype == DType::int8)
          copy_async<4>(place.moved(0, 16), strip + p.strips.scale(row), exists ? 4 : 0);
      });
      return;
    }
    constexpr int row_chunks = row_bytes / 16, pass_rows = threads / row_chunks;
    const int row = threadIdx.x / row_chunks, column = threadIdx.x % row_chunks * chunk_columns;
    const int kv_index = task.kv_head + (is_value ? op.heads.num_kv : 0), num_left = column < size ? count - row : 0;
    const T* from = static_cast<const T*>(op.cache.data) +
                    (kv_row(page, kv_index, op.heads.num_kv, op.batch.page_size) + token + row) * size + column;
#pragma unroll
    for (int i = 0; i < num_keys; i += pass_rows) {
      copy_async(Place(this, row + i % 8, column * sizeof(T)).moved(i / 8 * 8, 0), from + i * size,
                 i < num_left ? 16 : 0);
    }
  }

  // Each thread widens the codes that it fetched, where they lie, so no barrier comes between. FP8 codes are exact, and
  // the layer's scales are applied elsewhere; int8 codes are multiplied by their token's scale.
  __device__ void widen(DType cache_dtype) {
    if (size_of(cache_dtype) > 1) return;
    for_each_run([&](int, int, const Place& place) {
      const uint4 codes = *reinterpret_cast<const uint4*>(place.moved(0, 0));
      const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
      const auto store = [&](auto element) {
#pragma unroll
        for (int first = 0; first < StripLayout::tile_columns; first += chunk_columns) {
          Packet<chunk_columns> x;
#pragma unroll
          for (int i = 0; i < chunk_columns; ++i) x[i] = element(words[(first + i) / 4], i % 4);
          x.store(reinterpret_cast<T*>(place.moved(0, first * sizeof(T))));
        }
      };
      if (cache_dtype == DType::fp8) {
        store([](uint32_t four, int byte) {
          const float2 two = unpack<bf16>(fp8_pair_as<bf16>(four, byte & 2));
          return (byte % 2 == 0 ? two.x : two.y) * fp8_shortfall<bf16>;
        });
      } else {
        // Under the exponent of 2^23, a byte counts in ones.
        store([scale = *reinterpret_cast<const float*>(place.moved(0, 16))](uint32_t four, int byte) {
          return (__uint_as_float(__byte_perm(four, 0x4b000000, 0x7440 + byte)) - (0x1p23f + 128)) * scale;
        });
      }
    });
  }

 private:
  // This thread's runs of 16 codes. Each lands at the start of the room that it will take, and its scale after it.
  template <class Visit>
  __device__ void for_each_run(Visit visit) {
    constexpr unsigned row_runs = head_size / StripLayout::tile_columns;
#pragma unroll 1
    for (unsigned run = threadIdx.x; run < num_keys * row_runs; run += threads) {
      const unsigned row = run / (row_runs * strip_keys) * strip_keys + run % strip_keys;
      const unsigned column = run / strip_keys % row_runs * StripLayout::tile_columns;
      visit(row, column, Place(this, row, column * sizeof(T)));
    }
  }

  char bytes_[num_keys * row_bytes];
};

// A warp's queries, and their products with `width` keys and values of a tile of `num_keys`.
template <class T, int num_keys, int width, int head_size>
class WarpProducts {
 public:
  // Of this thread's two rows.
  __device__ WarpProducts(const T* const (&rows)[2], int size) {
#pragma unroll
    for (int i = 0; i < head_size / 4; ++i) {
      const T* pair = rows[i % 2] + i / 2 * 8 + threadIdx.x % 4 * 2;
      queries_.pairs[i] = i / 4 * 16 < size ? *reinterpret_cast<const uint32_t*>(pair) : 0;
    }
  }

  __device__ Accumulator<width> score(void* keys, int first_key) const {
    Accumulator<width> scores{};
    const auto place = right_place<num_keys>(keys, first_key);
#pragma unroll
    for (int column = 0; column < head_size; column += 16) {
#pragma unroll
      for (int key = 0; key < width; key += 16) {
        uint32_t right[4];
        load_matrices(right, place.moved(key, 2 * column));
        add_pair(scores.values + key / 2, queries_.pairs + column / 4, right);
      }
    }
    return scores;
  }

  __device__ void set_weights(const Accumulator<width>& weights) { weights_.assign(weights); }

  __device__ void add_values(void* values, int first_key, Accumulator<head_size>& output) const {
    const auto place = left_place<num_keys>(values, first_key);
#pragma unroll
    for (int key = 0; key < width; key += 16) {
#pragma unroll
      for (int column = 0; column < head_size; column += 16) {
        uint32_t right[4];
        load_matrices_transposed(right, place.moved(key, 2 * column));
        add_pair(output.values + column / 2, weights_.pairs + key / 4, right);
      }
    }
  }

 private:
  __device__ static void add_pair(float* sums, const uint32_t* left, const uint32_t (&right)[4]) {
    warp_product<T>(sums, left, right[0], right[1]);
    warp_product<T>(sums + 4, left, right[2], right[3]);
  }

  RegisterTile<T, head_size> queries_;
  RegisterTile<T, width> weights_{};
};

// In fp32 each thread works out the sums that it holds. Queries are too large for registers, and stay in the cache.
template <int num_keys, int width, int head_size>
class WarpProducts<float, num_keys, width, head_size> {
  using Place = TilePlace<num_keys>;

 public:
  __device__ WarpProducts(const float* const (&rows)[2], int size) : rows_{rows[0], rows[1]}, size_(size) {}

  __device__ Accumulator<width> score(void* keys, int first_key) const {
    Accumulator<width> scores{};
#pragma unroll 2
    for (int column = 0; column < size_; column += 4) {
      const float4 queries[2] = {__ldg(reinterpret_cast<const float4*>(rows_[0] + column)),
                                 __ldg(reinterpret_cast<const float4*>(rows_[1] + column))};
#pragma unroll
      for (int i = 0; i < scores.count; ++i) {
        const Place place(keys, first_key + threadIdx.x % 4 * 2 + i % 2, 4 * column);
        add_products(scores.values[i], queries[i / 2 % 2], *reinterpret_cast<const float4*>(place.moved(i / 4 * 8, 0)));
      }
    }
    return scores;
  }

  __device__ void set_weights(const Accumulator<width>& weights) { weights_ = weights; }

  __device__ void add_values(void* values, int first_key, Accumulator<head_size>& output) {
#pragma unroll 1
    for (int key = 0; key < width; ++key) {
      const float* own = weights_.values;
      const float upper = __shfl_sync(0xffffffff, key % 2 == 0 ? own[0] : own[1], key / 2 % 4, 4);
      const float lower = __shfl_sync(0xffffffff, key % 2 == 0 ? own[2] : own[3], key / 2 % 4, 4);
      const Place place(values, first_key + key, threadIdx.x % 4 * 8);
#pragma unroll
      for (int i = 0; i < output.count; i += 4) {
        const float2 two = *reinterpret_cast<const float2*>(place.moved(0, 8 * i));
        float* sums = output.values + i;
        sums[0] += upper * two.x, sums[1] += upper * two.y, sums[2] += lower * two.x, sums[3] += lower * two.y;
      }
      if (key % 8 < 7) continue;
      // Registers cannot be indexed, so the next eight keys' weights move down.
#pragma unroll
      for (int i = 4; i < weights_.count; ++i) weights_.values[i - 4] = weights_.values[i];
    }
  }

 private:
  const float* rows_[2];
  int size_;
  Accumulator<width> weights_{};
};

}  // namespace tessera::cuda
