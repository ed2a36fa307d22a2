// Decode attention over a 16-bit cache. In a step of single tokens it can do the work of `rope_store` too: the warp
// that prepares a task's queries also takes its new key and value, so nothing that is fetched from the cache has to
// wait for the kernel before.
#include "cuda/attention_decode.cuh"
#include "cuda/rope.cuh"

namespace tessera::cuda {
namespace {

struct HalvesParameters : AttentionParameters {
  bool stores = false;  // if not, there are no angles or gains either
  Matrix angles;
  Norm query_norm, key_norm;
  CUtensorMap granules, strips;
};

template <Half T, int padded_size>
struct HalvesCache {
  static constexpr int head_size = padded_size;
  static constexpr int joined_rows = 4;
  static constexpr int row_pieces = head_size / 8;  // of 16 bytes

  using Parameters = HalvesParameters;
  using Tile = SharedTile<T, key_granule, head_size>;
  using Scores = Accumulator<strip_keys>;
  using Output = Accumulator<head_size>;

  struct Granule {
    Tile keys, values;
  };
  // The task's queries, then its new key and value. The padding spreads ldmatrix's rows over the banks.
  struct alignas(16) Queries {
    T rows[warp_query_rows][head_size + 8];
    T zeros[8];  // read in place of the tile's rows that hold no query
  };

  __device__ static bool stores_keys(const Parameters& p) { return p.stores; }
  __device__ static int strip_bytes(const Parameters&) { return strip_keys * head_size * sizeof(T); }

  __device__ static int place(const Parameters& p, const AttentionTask& task, int page, int key) {
    return kv_row(page, task.kv_head, p.op.heads.num_kv, p.op.batch.page_size) + key % p.op.batch.page_size;
  }

  // Slots past those stored may hold NaNs, which a weight of 0 does not cancel. They are not read, and become zeros.
  __device__ static void load(const Parameters& p, Granule& to, int first_row, int num_strips, int num_stored,
                              Barrier& full) {
    const int to_values = p.op.heads.num_kv * p.op.batch.page_size;
    const bool is_whole = num_stored == key_granule;
    const CUtensorMap& map = is_whole ? p.granules : p.strips;
#pragma unroll 1
    for (int row = 0; row < (is_whole ? 1 : num_strips) * strip_keys; row += strip_keys) {
      // The cache's very first strip cannot be cut short, but it holds keys, whose scores are masked.
      const auto at = [&](int panel, int from) {
        const int missing = min(max(row + strip_keys - num_stored, 0), from);
        return is_whole ? int3{panel * 64, from, 0} : int3{panel * 64, missing, from - missing};
      };
#pragma unroll
      for (int panel = 0; panel < head_size / 64; ++panel) {
        tma_load(to.keys.box(row, panel), map, at(panel, first_row + row), full, Reuse::once);
        tma_load(to.values.box(row, panel), map, at(panel, first_row + to_values + row), full, Reuse::once);
      }
    }
  }

  // What a lane holds of one staged row.
  struct Piece {
    static constexpr int lanes = head_size / 16;

    int row, kv_index;  // as in a page; negative for a query
    bool exists, rotates;
    Eight low{}, high{}, cosine, sine;

    __device__ static int column() { return threadIdx.x % lanes * 8; }

    // Rows count the task's queries, then its key and value.
    __device__ void load(const Parameters& p, const AttentionTask& task, int first_row, int num_rows) {
      const Heads heads = p.op.heads;
      row = first_row + threadIdx.x % warp_threads / lanes;
      const int past_queries = row - task.num_tokens * p.tiling.heads, half = heads.size / 2;
      const QueryRow at = past_queries < 0 ? QueryRow::of(p.tiling, row) : QueryRow{0, 0};
      const int token = task.first_token + at.token;
      kv_index = past_queries < 0 ? -1 : task.kv_head + past_queries * heads.num_kv;
      exists = row < num_rows && at.in(task) && column() < half;
      rotates = exists && past_queries <= 0 && p.angles.data != nullptr;
      const int head = kv_index < 0 ? task.first_head + at.head : heads.num_query + kv_index;
      const T* from = row_of<T>(p.op.qkv, token) + head * heads.size + column();
      const float* angles = row_of<float>(p.angles, token) + column();
      wait_for_previous_kernel();
      if (exists) low = Eight::load(from), high = Eight::load(from + half);
      if (rotates) cosine = Eight::load(angles), sine = Eight::load(angles + half);
    }

    __device__ void transform(const Parameters& p) {
      if (p.query_norm.gain != nullptr || p.key_norm.gain != nullptr) {
        const Norm& norm = kv_index < 0 ? p.query_norm : p.key_norm;
        const float* gain = exists && kv_index < p.op.heads.num_kv ? norm.gain : nullptr;
        normalize_head(low, high, column(), p.op.heads.size, lanes, gain, norm.epsilon);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (rotates) rotate(low[i], high[i], cosine[i], sine[i]);
      }
    }

    // Idle lanes put zeros past the head's size, as TMA does in the keys.
    __device__ void store(T* to, int half) const {
      low.store(to + (column() < half ? column() : 2 * column()));
      high.store(to + (column() < half ? half + column() : 2 * column() + 8));
    }
  };

  template <class Wait>
  __device__ static void stage_queries(const Parameters& p, const AttentionTask& task, Queries& to,
                                       Wait wait_for_room) {
    constexpr int piece_rows = warp_threads / Piece::lanes, count = head_size == 64 ? 1 : 2;
    const Attention& op = p.op;
    const bool stores = p.stores && task.end_key == task.num_keys;
    const int num_queries = task.num_tokens * p.tiling.heads, num_rows = num_queries + (stores ? 2 : 0);
    // Of a group's parts, the first writes to the cache.
    const int slot = stores && task.first_head == task.kv_head * p.tiling.group
                         ? op.batch.slots[op.cache.group * op.batch.num_tokens + task.first_token]
                         : -1;
#pragma unroll 1
    for (int first = 0; first < num_rows; first += count * piece_rows) {
      Piece pieces[count];
#pragma unroll
      for (int i = 0; i < count; ++i) pieces[i].load(p, task, first + i * piece_rows, num_rows);
      if (first == 0) wait_for_room();
      if (threadIdx.x % warp_threads == 0) *reinterpret_cast<uint4*>(to.zeros) = {};
#pragma unroll
      for (Piece& piece : pieces) {
        piece.transform(p);
        if (piece.row < num_rows) piece.store(to.rows[piece.row], op.heads.size / 2);
        if (!piece.exists || piece.kv_index < 0 || slot < 0) continue;
        const int page_size = op.batch.page_size;
        const int64_t row = kv_row(slot / page_size, piece.kv_index, op.heads.num_kv, page_size) + slot % page_size;
        piece.store(static_cast<T*>(op.cache.data) + row * op.heads.size, op.heads.size / 2);
      }
    }
  }

  // One warp's work on a task.
  class Reader {
   public:
    __device__ Reader(const Parameters& p, const AttentionTask& task, const Queries& staged)
        : staged_(staged),
          query_row_(threadIdx.x % 16 < task.num_tokens * p.tiling.heads
                         ? staged.rows[threadIdx.x % 16] + threadIdx.x / 16 % 2 * 8
                         : staged.zeros),
          query_step_(query_row_ == staged.zeros ? 0 : 16),
          rows_left_(task.num_tokens * p.tiling.heads - threadIdx.x % warp_threads / 4) {}

    // `num_keys` counts from the strip to the task's end.
    template <class Edit>
    __device__ void attend(const Parameters& p, Granule& granule, int strip, int num_keys, bool ends_sequence,
                           OnlineSoftmax& softmax, Output& output, Edit edit) const {
      if (p.stores && ends_sequence && num_keys <= strip_keys)
        insert_fresh(p, granule, strip * strip_keys + num_keys - 1);
      Scores scores = score(granule.keys, strip * strip_keys);
      edit(scores);
      softmax.weigh<8>(scores);
      if (__any_sync(0xffffffff, softmax.has_new_maximum())) softmax.correct(output);
      add_values(scores, granule.values, strip * strip_keys, output);
    }

    __device__ float value_scale(const Parameters&) const { return 1; }

   private:
    __device__ void insert_fresh(const Parameters& p, Granule& granule, int row) const {
#pragma unroll 1
      for (int piece = threadIdx.x % warp_threads; piece < 2 * row_pieces; piece += warp_threads) {
        Tile& tile = piece < row_pieces ? granule.keys : granule.values;
        const int column = piece % row_pieces * 8;
        *reinterpret_cast<uint4*>(tile.at(row, column)) =
            *reinterpret_cast<const uint4*>(staged_.rows[p.tiling.heads + piece / row_pieces] + column);
      }
      fence_async_proxy();  // TMA fills this stage next
      __syncwarp();
    }

    // Large batches run at the card's power limit, and zeros cost the tensor cores least.
    __device__ void clear_unused_rows(uint32_t (&pairs)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = rows_left_ > i % 2 * 8 ? pairs[i] : 0;
    }

    __device__ Scores score(Tile& keys, int first_row) const {
      const int lane = threadIdx.x % warp_threads;
      Scores sums[2] = {};  // two chains of dependent products for each eight keys
#pragma unroll
      for (int tile = 0; tile < head_size / 16; ++tile) {
        uint32_t queries[4], pairs[4];
        load_matrices(queries, query_row_ + query_step_ * tile);
        load_matrices(pairs, keys.at(first_row + lane / 16 * 8 + lane % 8, 16 * tile + lane / 8 % 2 * 8));
        warp_product<T>(sums[tile % 2].values, queries, pairs[0], pairs[1]);
        warp_product<T>(sums[tile % 2].values + 4, queries, pairs[2], pairs[3]);
      }
#pragma unroll
      for (int i = 0; i < Scores::count; ++i) sums[0].values[i] += sums[1].values[i];
      return sums[0];
    }

    __device__ void add_values(const Scores& scores, Tile& values, int first_row, Output& output) const {
      const int lane = threadIdx.x % warp_threads;
      RegisterTile<T, strip_keys> weights;
      weights.assign(scores);
      clear_unused_rows(weights.pairs);
#pragma unroll
      for (int tile = 0; tile < head_size / 16; ++tile) {
        uint32_t pairs[4];
        load_matrices_transposed(pairs, values.at(first_row + lane % 16, 16 * tile + lane / 16 * 8));
        warp_product<T>(output.values + 8 * tile, weights.pairs, pairs[0], pairs[1]);
        warp_product<T>(output.values + 8 * tile + 4, weights.pairs, pairs[2], pairs[3]);
      }
    }

    const Queries& staged_;
    const T* query_row_;
    int query_step_;
    int rows_left_;  // from this thread's first
  };

  __device__ static void store_row(const Output& output, int half, float* to) {
#pragma unroll
    for (int i = 0; i < output.count; i += 4) {
      reinterpret_cast<float2*>(to)[i + threadIdx.x % 4] = {output.values[i + 2 * half],
                                                            output.values[i + 2 * half + 1]};
    }
  }
};

}  // namespace

void enqueue_halves_decode(Queue& queue, const AttentionParameters& given, const RopeStore* store) {
  const Attention& op = given.op;
  HalvesParameters p{given};
  if (store != nullptr) p = {given, true, store->angles, store->query_norm, store->key_norm};
  const int32_t size = op.heads.size;
  const int64_t num_rows = kv_row(op.cache.num_pages, 0, op.heads.num_kv, op.batch.page_size);
  // Element (column, i, j) of `strips` is in the cache's row i + j. A box that begins at i > 0 runs past
  // that dimension's end, so TMA reads only the first strip_keys - i rows.
  const TensorMapShape strips{op.cache.data, {size, strip_keys, num_rows}, {size, size}, {64, strip_keys, 1}};
  check(encode_tensor_map(p.strips, strips), "computing attention");
  check(encode_tensor_map(p.granules, matrix_shape(op.cache.data, num_rows, size, size, key_granule, 64)),
        "computing attention");
  with_half(op.qkv.dtype, [&]<class T> {
    with_head_size(op.heads, [&]<int size> { enqueue_decode<HalvesCache<T, size>>(queue, p); });
  });
}

}  // namespace tessera::cuda
