// The CPU's promise that nothing about how work is arranged changes a bit of any result.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "base/format.h"
#include "base/random.h"
#include "base/workspace.h"
#include "cpu/cpu_backend.h"

namespace tessera {
namespace {

// No size fills its last vector or panel, and the inner width spans two blocks of depth.
constexpr Heads heads{6, 2, 20};
constexpr int width = 72;
constexpr int inner_width = 792;
constexpr int vocabulary = 101;
constexpr int num_layers = 2;
constexpr int num_sequences = 4;
constexpr int lengths[num_sequences] = {150, 140, 1, 77};
constexpr int max_length = 150;
constexpr int max_tokens = num_sequences * max_length;
constexpr int shared_prefix = 100;  // of the first two sequences

int32_t token_at(int sequence, int position) {
  return random_bits(7, sequence == 1 && position < shared_prefix ? 0 : sequence, position) % vocabulary;
}

struct Chunk {
  int sequence = 0;
  int position = 0;
  int num_tokens = 0;
};

// By sequence and position: the logits, then the token sampled from them if the position ended a chunk.
using Results = std::map<std::pair<int, int>, std::pair<std::vector<float>, int32_t>>;
constexpr int32_t not_sampled = -9;

class Model {
 public:
  Model(CpuPath path, DType dtype, int num_threads, int page_size)
      : backend_(make_cpu_backend(num_threads, path)), dtype_(dtype), page_size_(page_size) {
    const Workload workload{dtype, heads, width, page_size, {max_tokens, num_sequences, max_length}};
    backend_->configure(workload, allocate(backend_->scratch_bytes(workload)));
    for (int i = 0; i < num_pages_; ++i) pages_.push_back(num_pages_ - 1 - i);
    for (KvLayer& layer : cache_)
      layer = {allocate(num_pages_ * kv_page_bytes(heads, page_size, dtype)), dtype, num_pages_};
    for (int i = 0; i < inner_width; ++i) numbers_.push_back(0.5f + random_unit(1, 0, i));
  }

  // Gives the second sequence the first one's whole pages of their common prefix, and returns how many tokens they
  // hold.
  int share_prefix() {
    const int num_shared = shared_prefix / page_size_;
    std::copy_n(pages_.begin(), num_shared, pages_.begin() + num_pages_ / num_sequences);
    return num_shared * page_size_;
  }

  void step(const std::vector<Chunk>& chunks, Results& results) {
    std::vector<Slice> slices;
    std::vector<SampleRow> samples;
    std::vector<int32_t> tokens;
    for (const auto [sequence, position, count] : chunks) {
      samples.push_back({static_cast<int32_t>(slices.size()), 0.9f, 50, 0.9f, static_cast<uint64_t>(sequence)});
      slices.push_back(
          {sequence, static_cast<int32_t>(tokens.size()), count, position, sequence * num_pages_ / num_sequences});
      for (int i = 0; i < count; ++i) tokens.push_back(token_at(sequence, position + i));
    }
    const auto num_slices = static_cast<int32_t>(slices.size());
    int32_t positions[max_tokens], slots[max_tokens], sampled_from[num_sequences], sampled[num_sequences];
    RowState rows[num_sequences];
    const Batch batch{static_cast<int32_t>(tokens.size()),
                      num_slices,
                      num_slices,
                      page_size_,
                      false,
                      slices.data(),
                      samples.data(),
                      tokens.data(),
                      pages_.data(),
                      positions,
                      slots,
                      sampled_from,
                      rows};
    forward(batch);
    for (const Slice& slice : slices) {
      for (int i = 0; i < slice.num_tokens; ++i) {
        const auto* row = static_cast<const float*>(logits_.row(slice.first_token + i));
        results[{slice.row, slice.position + i}] = {{row, row + vocabulary}, not_sampled};
      }
    }
    for (int i = 0; i < num_slices; ++i)
      std::memmove(logits_.row(i), logits_.row(sampled_from[i]), vocabulary * sizeof(float));
    backend_->sample({logits_, batch, sampled});
    for (int i = 0; i < num_slices; ++i) results[{slices[i].row, positions[sampled_from[i]]}].second = sampled[i];
  }

 private:
  void forward(const Batch& batch) {
    const auto rows = [&](const Matrix& matrix) { return matrix.first_rows(batch.num_tokens); };
    const Norm rms{.gain = numbers_.data(), .epsilon = 1e-5f};
    const Norm layer_norm{NormKind::layer, numbers_.data(), numbers_.data(), 1e-5f};
    backend_->prepare(batch);
    backend_->embed({.table = table_, .batch = batch, .residual = rows(residual_)});
    backend_->rope_angles({numbers_.data(), batch, rows(angles_)});
    backend_->add_norm({.residual = rows(residual_), .norm = rms, .out = rows(normed_)});
    for (const KvLayer& layer : cache_) {
      backend_->linear({.in = rows(normed_), .weight = to_qkv_, .bias = numbers_.data(), .out = rows(qkv_)});
      backend_->rope_store({rows(qkv_), heads, rows(angles_), rms, rms, layer, batch});
      backend_->attention({rows(qkv_), heads, 0.3f, layer, batch, rows(mixed_)});
      backend_->linear({.in = rows(mixed_), .weight = from_heads_, .out = rows(delta_)});
      backend_->add_norm(
          {.residual = rows(residual_), .delta = rows(delta_), .norm = layer_norm, .out = rows(normed_)});
      backend_->linear({.in = rows(normed_), .weight = up_, .activation = Activation::silu, .out = rows(inner_)});
      backend_->linear({.in = rows(inner_), .weight = down_, .out = rows(delta_)});
      backend_->add_norm({.residual = rows(residual_), .delta = rows(delta_), .norm = rms, .out = rows(normed_)});
    }
    backend_->linear({.in = rows(normed_), .weight = table_, .out = rows(logits_)});
  }

  void* allocate(int64_t bytes) {
    return std::memset(buffers_.emplace_back(backend_->allocate(bytes)).get(), 0xff, bytes);
  }

  Weight weight(int num_outputs, int num_inputs, bool gated = false) {
    Weight result{nullptr, dtype_, num_outputs, num_inputs, gated};
    result.data = allocate(backend_->weight_bytes(result));
    backend_->randomize(result, num_outputs + num_inputs, 1 / std::sqrt(num_inputs));
    return result;
  }

  Matrix matrix(int num_columns) {
    Workspace measured;
    measured.take_matrix(DType::fp32, max_tokens, num_columns);
    return Workspace(allocate(measured.used_bytes())).take_matrix(DType::fp32, max_tokens, num_columns);
  }

  static constexpr int qkv_width = (heads.num_query + 2 * heads.num_kv) * heads.size;

  std::unique_ptr<Backend> backend_;
  DType dtype_;
  int page_size_;
  int num_pages_ = num_sequences * ceil_div(max_length, page_size_);
  std::vector<Buffer> buffers_;
  std::vector<int32_t> pages_;
  std::vector<float> numbers_;  // serve as every gain, bias and frequency
  KvLayer cache_[num_layers];
  Weight table_ = weight(vocabulary, width);
  Weight to_qkv_ = weight(qkv_width, width);
  Weight from_heads_ = weight(width, heads.num_query* heads.size);
  Weight up_ = weight(2 * inner_width, width, true);
  Weight down_ = weight(width, inner_width);
  Matrix residual_ = matrix(width);
  Matrix normed_ = matrix(width);
  Matrix delta_ = matrix(width);
  Matrix angles_ = matrix(heads.size);
  Matrix qkv_ = matrix(qkv_width);
  Matrix mixed_ = matrix(heads.num_query * heads.size);
  Matrix inner_ = matrix(inner_width);
  Matrix logits_ = matrix(vocabulary);
};

class CpuInvariance : public testing::TestWithParam<std::tuple<CpuPath, DType>> {
 protected:
  // The baseline: one thread, one sequence, one token at a time.
  void SetUp() override {
    if (std::get<CpuPath>(GetParam()) > best_cpu_path()) GTEST_SKIP() << "this processor lacks the path";
    Model alone = model(1, 64);
    for (int sequence = 0; sequence < num_sequences; ++sequence) {
      for (int position = 0; position < lengths[sequence]; ++position) alone.step({{sequence, position, 1}}, baseline_);
    }
  }

  static Model model(int num_threads, int page_size) {
    return {std::get<CpuPath>(GetParam()), std::get<DType>(GetParam()), num_threads, page_size};
  }

  void expect_baseline(const Results& results) const {
    for (const auto& [place, result] : results) {
      const auto& [logits, token] = baseline_.at(place);
      const std::string where = format_text("sequence {}, position {}", place.first, place.second);
      ASSERT_EQ(result.first, logits) << where;
      ASSERT_TRUE(result.second == not_sampled || result.second == token) << where;
    }
  }

 private:
  Results baseline_;
};

TEST_P(CpuInvariance, BatchesChunksThreadsAndPagesChangeNothing) {
  uint32_t draw = 0;
  for (const auto& [num_threads, page_size, max_chunk] :
       {std::tuple{2, 64, 1000}, {3, 16, 40}, {7, 1, 5}, {1, 100, 13}}) {
    SCOPED_TRACE(format_text("{} threads, pages of {}, chunks up to {}", num_threads, page_size, max_chunk));
    Model batched = model(num_threads, page_size);
    Results results;
    int computed[num_sequences] = {};
    while (!std::ranges::equal(computed, lengths)) {
      std::vector<Chunk> chunks;
      for (int sequence = num_sequences - 1; sequence >= 0; --sequence) {
        const int count =
            std::min<int>(random_bits(2, 0, draw++) % (max_chunk + 1), lengths[sequence] - computed[sequence]);
        if (count > 0) chunks.push_back({sequence, computed[sequence], count});
        computed[sequence] += count;
      }
      if (!chunks.empty()) batched.step(chunks, results);
    }
    expect_baseline(results);
  }
}

TEST_P(CpuInvariance, ACacheHitChangesNothing) {
  for (const int page_size : {7, 64}) {
    Model sharing = model(2, page_size);
    Results results;
    sharing.step({{0, 0, lengths[0]}}, results);
    const int num_cached = sharing.share_prefix();
    sharing.step({{1, num_cached, lengths[1] - num_cached}}, results);
    expect_baseline(results);
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuInvariance,
                         testing::Combine(testing::Values(CpuPath::portable, CpuPath::avx2, CpuPath::avx512),
                                          testing::Values(DType::fp32, DType::bf16, DType::fp16)),
                         [](const auto& test) {
                           return format_text("{}_{}", name_of(std::get<CpuPath>(test.param)),
                                              name_of(std::get<DType>(test.param)));
                         });

// Vector kernels widen in their own ways. With one input of 1, `linear` shows each weight as they see it.
TEST(CpuWidening, EveryHalfPrecisionValueIsExact) {
  constexpr int count = 1 << 16;
  std::vector<uint16_t> all(count);
  for (int i = 0; i < count; ++i) all[i] = i;
  for (const CpuPath path : {CpuPath::portable, CpuPath::avx2, CpuPath::avx512}) {
    if (path > best_cpu_path()) continue;
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      const auto backend = make_cpu_backend(1, path);
      const Buffer scratch = backend->allocate(backend->scratch_bytes({}));
      backend->configure({}, scratch.get());
      Weight weight{nullptr, dtype, count, 1};
      const Buffer packed = backend->allocate(backend->weight_bytes(weight));
      weight.data = packed.get();
      backend->pack_rows(weight, 0, {all.data(), dtype, count, 1});
      float one = 1;
      std::vector<float> actual(count), expected(count);
      backend->linear(
          {.in = {&one, DType::fp32, 1, 1, 8}, .weight = weight, .out = {actual.data(), DType::fp32, 1, count, count}});
      convert(all.data(), dtype, expected.data(), DType::fp32, count);
      for (int i = 0; i < count; ++i) {
        ASSERT_TRUE(std::isnan(expected[i]) ? std::isnan(actual[i]) : actual[i] == expected[i])
            << name_of(path) << " reads " << name_of(dtype) << " bits " << i << " as " << actual[i];
      }
    }
  }
}

}  // namespace
}  // namespace tessera
