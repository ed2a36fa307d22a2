// The CPU's promise that nothing about how work is arranged changes a bit of any result.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include "base/format.h"
#include "base/random.h"
#include "base/workspace.h"
#include "cpu/cpu_backend.h"

namespace tessera {
namespace {

// The widths fill no last panel, and the inner one spans two blocks of depth.
constexpr int width = 72;
constexpr int inner_width = 792;
constexpr int vocabulary = 101;
constexpr int num_layers = 2;
constexpr int num_sequences = 4;
constexpr int lengths[num_sequences] = {530, 140, 1, 77};  // the first has three segments of keys
constexpr int max_length = 530;
constexpr int max_tokens = std::accumulate(lengths, lengths + num_sequences, 0);
constexpr int shared_prefix = 100;  // of the first two sequences

constexpr int num_experts = 3;
constexpr int num_chosen = 2;
constexpr int rank = 8;

struct Recipe {
  const char* name = nullptr;
  DType dtype = DType::bf16;
  int head_size = 20;  // 32 fills panels, so that few queries read some sizes of page in place
  Quantization quantization;
  std::optional<DType> kv_dtype;
  int window = 0;  // of the first layer, which then has a soft cap, slopes and an input order too
  bool experts = false;
  bool adapters = false;

  friend std::ostream& operator<<(std::ostream& stream, const Recipe& recipe) { return stream << recipe.name; }
};

constexpr Recipe recipes[] = {
    {.name = "fp32", .dtype = DType::fp32, .window = 70, .adapters = true},
    {.name = "bf16", .head_size = 32},
    {.name = "fp16", .dtype = DType::fp16, .head_size = 32, .window = 9, .experts = true},
    {.name = "fp8", .head_size = 32, .quantization = {Codes::fp8, InputCodes::fp8, false, 128}, .kv_dtype = DType::fp8},
    {.name = "int8", .quantization = {Codes::int8, InputCodes::int8}, .kv_dtype = DType::int8, .experts = true},
    {.name = "w8a16", .quantization = {Codes::int8}, .adapters = true},
    {.name = "w4a16",
     .head_size = 32,
     .quantization = {Codes::int4, InputCodes::none, true, 64},
     .kv_dtype = DType::int8,
     .window = 45},
};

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
  Model(CpuPath path, const Recipe& recipe, int num_threads, int page_size)
      : backend_(make_cpu_backend(num_threads, path)), recipe_(recipe), page_size_(page_size) {
    const Workload workload{recipe.dtype, heads_, width, page_size, {max_tokens, num_sequences, max_length}};
    backend_->configure(workload, allocate(backend_->scratch_bytes(workload)));
    for (int i = 0; i < num_pages_; ++i) pages_.push_back(num_pages_ - 1 - i);
    const DType kv_dtype = recipe.kv_dtype.value_or(recipe.dtype);
    for (KvLayer& layer : cache_) {
      layer = {allocate(num_pages_ * kv_page_bytes(heads_, page_size, kv_dtype)), kv_dtype, num_pages_, 0, 0.3f, 0.7f};
    }
    for (int i = 0; i < inner_width; ++i) numbers_.push_back(0.5f + random_unit(1, 0, i));
    for (int i = 0; i < width; ++i) order_.push_back(i * 5 % width);
    for (int i = 0; i < 2 * qkv_width_ * rank; ++i) low_rank_.push_back(random_weight(3, 0, i, 0.1f));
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
      slices.push_back({sequence, static_cast<int32_t>(tokens.size()), count, position,
                        sequence * num_pages_ / num_sequences, sequence < 2 ? 1 : sequence - 3});
      for (int i = 0; i < count; ++i) tokens.push_back(token_at(sequence, position + i));
    }
    const auto num_slices = static_cast<int32_t>(slices.size());
    int32_t positions[max_tokens], slots[max_tokens], token_slices[max_tokens], sampled_from[num_sequences],
        sampled[num_sequences];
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
                      rows,
                      1,
                      token_slices};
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
    backend_->add_norm({.residual = rows(residual_), .norm = rms, .out = rows(normed_), .quantized = normed_codes_});
    for (const KvLayer& layer : cache_) {
      attend(batch, layer, rms);
      backend_->add_norm({.residual = rows(residual_),
                          .delta = rows(delta_),
                          .norm = layer_norm,
                          .out = rows(normed_),
                          .quantized = normed_codes_});
      feed_forward(batch);
      backend_->add_norm({.residual = rows(residual_),
                          .delta = rows(delta_),
                          .norm = rms,
                          .out = rows(normed_),
                          .quantized = normed_codes_});
    }
    backend_->linear({.in = rows(normed_), .weight = table_, .out = rows(logits_)});
  }

  void attend(const Batch& batch, const KvLayer& layer, const Norm& norm) {
    const auto rows = [&](const Matrix& matrix) { return matrix.first_rows(batch.num_tokens); };
    Linear project{.in = rows(normed_),
                   .weight = to_qkv_,
                   .bias = numbers_.data(),
                   .out = rows(qkv_),
                   .quantized_in = normed_codes_};
    Attention attention{rows(qkv_), heads_, 0.3f, layer, batch, rows(mixed_), mixed_codes_};
    if (recipe_.adapters) {
      const AdapterWeights weights{low_rank_.data(), low_rank_.data(), DType::fp32, rank, 2, {50, qkv_width_}};
      backend_->adapt({rows(normed_), weights, batch, rows(low_), rows(addend_)});
      project.addend = rows(addend_);
    }
    if (recipe_.window != 0 && &layer == cache_) {
      project.input_order = order_.data();
      attention.window = recipe_.window;
      attention.soft_cap = 5;
      attention.slopes = numbers_.data();
    }
    backend_->linear(project);
    backend_->rope_store({rows(qkv_), heads_, rows(angles_), norm, norm, layer, batch});
    backend_->attention(attention);
    backend_->linear({.in = rows(mixed_), .weight = from_heads_, .out = rows(delta_), .quantized_in = mixed_codes_});
  }

  void feed_forward(const Batch& batch) {
    const auto rows = [&](const Matrix& matrix) {
      return matrix.first_rows(batch.num_tokens * (recipe_.experts ? num_chosen : 1));
    };
    Linear up{.in = rows(normed_),
              .weight = up_,
              .activation = Activation::silu,
              .out = rows(inner_),
              .quantized_in = normed_codes_,
              .quantized = inner_codes_};
    Linear down{.in = rows(inner_), .weight = down_, .out = rows(delta_), .quantized_in = inner_codes_};
    int32_t offsets[num_experts + 1], sorted_rows[max_rows];
    float shares[max_rows];
    const Routing routing{num_experts, num_chosen, offsets, sorted_rows, shares};
    if (recipe_.experts) {
      const Matrix in = normed_.first_rows(batch.num_tokens);  // its first columns serve as the router's logits
      backend_->route({in, true, batch, routing, in, rows(sorted_), normed_codes_});
      up.in = down.out = rows(sorted_);
      up.expert_offsets = down.expert_offsets = offsets;
    }
    backend_->linear(up);
    backend_->linear(down);
    if (recipe_.experts) backend_->combine({rows(sorted_), routing, delta_.first_rows(batch.num_tokens)});
  }

  void* allocate(int64_t bytes) {
    return std::memset(buffers_.emplace_back(backend_->allocate(bytes)).get(), 0xff, bytes);
  }

  Weight weight(int num_outputs, int num_inputs, Quantization how, bool gated = false, bool experts = false) {
    Weight result{nullptr, recipe_.dtype, num_outputs, num_inputs, gated, how, experts ? num_experts : 1};
    result.data = allocate(backend_->weight_bytes(result));
    backend_->randomize(result, num_outputs + num_inputs, 1 / std::sqrt(num_inputs));
    return result;
  }

  Matrix matrix(int num_columns, DType dtype = DType::fp32) {
    Workspace measured;
    measured.take_matrix(dtype, max_rows, num_columns);
    return Workspace(allocate(measured.used_bytes())).take_matrix(dtype, max_rows, num_columns);
  }

  QuantizedRows codes(int num_columns) {
    const InputCodes input = recipe_.quantization.input;
    if (input == InputCodes::none) return {};
    return {.codes = matrix(num_columns, input == InputCodes::fp8 ? DType::fp8 : DType::int8),
            .scales = static_cast<float*>(allocate(max_rows * sizeof(float))),
            .keep_plain = true};
  }

  static constexpr int max_rows = max_tokens * num_chosen;

  std::unique_ptr<Backend> backend_;
  Recipe recipe_;
  int page_size_;
  Heads heads_{6, 2, recipe_.head_size};
  int qkv_width_ = (heads_.num_query + 2 * heads_.num_kv) * heads_.size;
  int mixed_width_ = heads_.num_query * heads_.size;
  int num_pages_ = num_sequences * ceil_div(max_length, page_size_);
  std::vector<Buffer> buffers_;
  std::vector<int32_t> pages_;
  std::vector<int32_t> order_;
  std::vector<float> numbers_;   // serve as every gain, bias, slope and frequency
  std::vector<float> low_rank_;  // both halves of two adapters
  KvLayer cache_[num_layers];
  Weight table_ = weight(vocabulary, width, {});
  Weight to_qkv_ = weight(qkv_width_, width, recipe_.quantization);
  Weight from_heads_ = weight(width, mixed_width_, recipe_.quantization);
  Weight up_ = weight(2 * inner_width, width, recipe_.quantization, true, recipe_.experts);
  Weight down_ = weight(width, inner_width, recipe_.quantization, false, recipe_.experts);
  Matrix residual_ = matrix(width);
  Matrix normed_ = matrix(width);
  Matrix delta_ = matrix(width);
  Matrix sorted_ = matrix(width);
  Matrix angles_ = matrix(heads_.size);
  Matrix low_ = matrix(2 * rank);
  Matrix addend_ = matrix(qkv_width_);
  Matrix qkv_ = matrix(qkv_width_);
  Matrix mixed_ = matrix(mixed_width_);
  Matrix inner_ = matrix(inner_width);
  Matrix logits_ = matrix(vocabulary);
  QuantizedRows normed_codes_ = codes(width);
  QuantizedRows mixed_codes_ = codes(mixed_width_);
  QuantizedRows inner_codes_ = codes(inner_width);
};

class CpuInvariance : public testing::TestWithParam<std::tuple<CpuPath, Recipe>> {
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
    return {std::get<CpuPath>(GetParam()), std::get<Recipe>(GetParam()), num_threads, page_size};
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
       {std::tuple{2, 64, 1000}, {3, 32, 9}, {7, 1, 5}, {1, 100, 40}}) {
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

// The path with BF16 differs from the one before it only in plain bf16.
std::vector<std::tuple<CpuPath, Recipe>> paths_and_recipes() {
  std::vector<std::tuple<CpuPath, Recipe>> all;
  for (const CpuPath path : cpu_paths) {
    for (const Recipe& recipe : recipes) {
      const bool is_plain_bf16 = recipe.dtype == DType::bf16 && recipe.quantization.codes == Codes::none;
      if (path != CpuPath::avx512_bf16 || is_plain_bf16) all.emplace_back(path, recipe);
    }
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(, CpuInvariance, testing::ValuesIn(paths_and_recipes()), [](const auto& test) {
  return format_text("{}_{}", name_of(std::get<CpuPath>(test.param)), std::get<Recipe>(test.param).name);
});

}  // namespace
}  // namespace tessera
