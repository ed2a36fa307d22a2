// `rope_store` and `attention`. A page's layout is the back end's own, so stored keys and values are seen only through
// attention.
#include <algorithm>
#include <limits>

#include "base/format.h"
#include "ops/harness.h"

namespace tessera::conformance {
namespace {

struct Lengths {
  int cached = 0;  // stored by an earlier step
  int fresh = 1;
};

struct AttentionCase {
  Heads heads;
  std::vector<Lengths> sequences;
  int page_size = 64;
  bool single_tokens = false;
  int padding = 0;  // tokens, and as many slices
  bool rotate = false;
  bool normalize = false;
  float query_deviation = 2;  // about that of the scores: a few keys stand out even in a long context
  int32_t skipped_pages = 0;  // at the start of the cache, never touched
};

constexpr float norm_epsilon = 1e-3f;

// One scenario: an earlier step fills the cache, then the step under test adds to it and attends.
class AttentionCheck {
 public:
  AttentionCheck(Device& device, AttentionCase scenario) : device_(device), c_(std::move(scenario)) {}

  void run() {
    SCOPED_TRACE(format_text("heads {}/{} of {}, pages of {}, {} sequences, single tokens {}, rotate {}, normalize {}",
                             heads_.num_query, heads_.num_kv, heads_.size, c_.page_size, c_.sequences.size(),
                             c_.single_tokens, c_.rotate, c_.normalize));
    configure();
    make_cache();
    make_sequences();
    store(false);
    const RopeStore stored = store(true);
    const HostMatrix qkv = device_.read(stored.qkv);
    const Attention op{.qkv = stored.qkv,
                       .heads = heads_,
                       .scale = scale_,
                       .cache = cache_,
                       .batch = stored.batch,
                       .out = device_.matrix(dtype_, qkv.num_rows, heads_.num_query * heads_.size)};
    device_->attention(op);
    HostMatrix out = device_.read(op.out);
    const int num_tokens = out.num_rows - c_.padding;
    ASSERT_NO_FATAL_FAILURE(check_queries(qkv));
    ASSERT_TRUE(finite_rows(out, num_tokens));
    ASSERT_NO_FATAL_FAILURE(check_output(qkv, out));
    for (const int32_t page : free_pages_) {
      ASSERT_TRUE(device_.is_poison(page_data(page), page_bytes_))
          << "page " << page << " is nobody's, but was written";
    }
    device_.poison(op.out.data, op.out.num_rows * op.out.stride * size_of(dtype_));
    device_->attention(op);
    out.values.resize(static_cast<size_t>(num_tokens) * out.num_columns);
    ASSERT_TRUE(same_bits(device_.read(op.out), out)) << "on the second run";
  }

 private:
  struct Sequence {
    Lengths lengths;
    std::vector<int32_t> pages;
    HostMatrix qkv;  // before `rope_store`, a row for each position
    HostMatrix angles;
  };

  void configure() {
    StepLimits limits{.max_slices = static_cast<int32_t>(c_.sequences.size()) + c_.padding};
    int num_cached = 0;
    for (const auto [cached, fresh] : c_.sequences) {
      num_cached += cached;
      limits.max_tokens += fresh;
      limits.max_context = std::max(limits.max_context, cached + fresh);
    }
    limits.max_tokens = std::max(limits.max_tokens, num_cached) + c_.padding;
    device_.configure(
        {.heads = heads_, .width = heads_.num_query * heads_.size, .page_size = c_.page_size, .limits = limits});
  }

  std::byte* page_data(int64_t page) const { return memory_.get() + page * page_bytes_; }

  void make_cache() {
    int num_pages = 2;
    for (const auto [cached, fresh] : c_.sequences) num_pages += ceil_div(cached + fresh, c_.page_size);
    memory_ = device_->allocate((c_.skipped_pages + num_pages) * page_bytes_);
    cache_ = {memory_.get(), device_.dtype(), c_.skipped_pages + num_pages};
    device_.poison(page_data(c_.skipped_pages), num_pages * page_bytes_);
    free_pages_ = random_.permutation(num_pages);
    std::iter_swap(std::ranges::max_element(free_pages_), free_pages_.end() - 1);  // the last page is always used
    for (int32_t& page : free_pages_) page += c_.skipped_pages;
  }

  void make_sequences() {
    for (const Lengths lengths : c_.sequences) {
      const int length = lengths.cached + lengths.fresh;
      Sequence sequence{
          .lengths = lengths, .qkv = {length, qkv_width_}, .angles = {c_.rotate ? length : 0, heads_.size}};
      for (int i = 0; i < length; i += c_.page_size) {
        sequence.pages.push_back(free_pages_.back());
        free_pages_.pop_back();
      }
      const int query_width = heads_.num_query * heads_.size;
      for (int position = 0; position < length; ++position) {
        for (int i = position < lengths.cached ? query_width : 0; i < qkv_width_; ++i) {
          sequence.qkv[position][i] = random_.value(i < query_width ? c_.query_deviation : 1, device_.dtype());
        }
      }
      for (int position = 0; position < sequence.angles.num_rows; ++position) {
        for (int i = 0; i < heads_.size / 2; ++i) {
          const float angle = random_.value(2, DType::fp32);
          sequence.angles[position][i] = std::cos(angle);
          sequence.angles[position][heads_.size / 2 + i] = std::sin(angle);
        }
      }
      sequences_.push_back(std::move(sequence));
    }
  }

  static void append_rows(HostMatrix& to, const HostMatrix& from, int first, int count) {
    to.values.insert(to.values.end(), from[first], from[first + count]);
    to.num_rows += count;
  }

  Matrix upload_padded(DType dtype, HostMatrix values) {
    values.num_rows += c_.padding;
    values.values.resize(static_cast<size_t>(values.num_rows) * values.num_columns,
                         std::numeric_limits<float>::quiet_NaN());
    return device_.matrix(dtype, values);
  }

  // Runs `rope_store` on every sequence's fresh tokens, or on its cached ones.
  RopeStore store(bool fresh) {
    StepSpec step{.single_tokens = fresh && c_.single_tokens};
    HostMatrix qkv{0, qkv_width_};
    HostMatrix angles{0, heads_.size};
    for (const Sequence& sequence : sequences_) {
      const int first = fresh ? sequence.lengths.cached : 0;
      const int count = fresh ? sequence.lengths.fresh : sequence.lengths.cached;
      if (count == 0) continue;
      step.slices.push_back(
          {static_cast<int32_t>(step.slices.size()), first, std::vector<int32_t>(count), sequence.pages});
      append_rows(qkv, sequence.qkv, first, count);
      if (c_.rotate) append_rows(angles, sequence.angles, first, count);
    }
    if (step.slices.empty()) return {};
    step.padded_tokens = qkv.num_rows + c_.padding;
    step.padded_slices = static_cast<int32_t>(step.slices.size()) + c_.padding;
    RopeStore op{.qkv = upload_padded(dtype_, qkv), .heads = heads_, .cache = cache_, .batch = device_.prepared(step)};
    if (c_.rotate) op.angles = upload_padded(DType::fp32, angles);
    if (c_.normalize) {
      op.query_norm = {.gain = device_.array(query_gain_), .epsilon = norm_epsilon};
      op.key_norm = {.gain = device_.array(key_gain_), .epsilon = norm_epsilon};
    }
    device_->rope_store(op);
    return op;
  }

  // A query or key head after `rope_store`. It may be rounded to the activation type between its norm and rotation.
  std::vector<Expected> transformed(const Sequence& sequence, int position, int head) const {
    const int size = heads_.size;
    const bool is_query = head < heads_.num_query;
    const float* raw = sequence.qkv[position] + head * size;
    std::vector<Expected> x(size);
    double squares = 0;
    for (int i = 0; i < size; ++i) {
      x[i].value = raw[i];
      squares += double{raw[i]} * raw[i];
    }
    if (!c_.normalize && !c_.rotate) return x;
    for (int i = 0; c_.normalize && i < size; ++i) {
      const double value = raw[i] / std::sqrt(squares / size + norm_epsilon) * (is_query ? query_gain_ : key_gain_)[i];
      x[i] = {value, std::abs(value) * (sum_error(size) + roundoff(dtype_))};
    }
    for (int i = 0; c_.rotate && i < size / 2; ++i) {
      const double cos = sequence.angles[position][i];
      const double sin = sequence.angles[position][size / 2 + i];
      const Expected a = x[i];
      const Expected b = x[size / 2 + i];
      const double error = a.error + b.error + 0x1p-23 * (std::abs(a.value) + std::abs(b.value));
      x[i] = {a.value * cos - b.value * sin, error};
      x[size / 2 + i] = {b.value * cos + a.value * sin, error};
    }
    for (Expected& one : x) one = one.rounded_to(is_query ? dtype_ : device_.dtype());
    return x;
  }

  void check_queries(const HostMatrix& qkv) const {
    int token = 0;
    for (const Sequence& sequence : sequences_) {
      for (int position = sequence.lengths.cached; position < sequence.qkv.num_rows; ++position, ++token) {
        for (int head = 0; head < heads_.num_query; ++head) {
          int column = head * heads_.size;
          for (const Expected& expected : transformed(sequence, position, head)) {
            ASSERT_TRUE(matches(qkv[token][column], expected, token, column)) << "in the queries";
            ++column;
          }
        }
      }
    }
  }

  // Probabilities may be rounded to the activation type before they meet the values.
  std::vector<Expected> attend(const float* query, std::span<const std::vector<Expected>> keys,
                               const float* values) const {
    const int size = heads_.size;
    const double dot_error = sum_error(size);
    std::vector<Expected> scores;
    double highest = -std::numeric_limits<double>::infinity();
    for (const std::vector<Expected>& key : keys) {
      double sum = 0;
      double error = 0;
      for (int i = 0; i < size; ++i) {
        sum += query[i] * key[i].value;
        error += std::abs(query[i]) * (key[i].error + dot_error * std::abs(key[i].value));
      }
      scores.push_back({sum * scale_, error * scale_});
      highest = std::max(highest, sum * scale_);
    }
    const double shared_error = roundoff(dtype_) + sum_error(std::ssize(keys));
    const double underflow = Expected{}.rounded_to(dtype_).error;
    std::vector<Expected> out(size);
    Expected total;
    for (const Expected& score : scores) {
      const double weight = std::exp(score.value - highest);
      const double error = weight * (std::expm1(score.error) + shared_error) + underflow;
      total = {total.value + weight, total.error + error};
      for (int i = 0; i < size; ++i) {
        out[i].value += weight * values[i];
        out[i].error += error * std::abs(values[i]);
      }
      values += qkv_width_;
    }
    for (Expected& one : out) {
      const double value = one.value / total.value;
      one =
          Expected{value, (one.error + std::abs(value) * total.error) / (total.value - total.error)}.rounded_to(dtype_);
    }
    return out;
  }

  // Compares every head of each slice's first and last token, and a seeded sample of the rest that bounds the work.
  void check_output(const HostMatrix& qkv, const HostMatrix& out) {
    constexpr int64_t budget = 6'000'000;
    int64_t work = 0;
    for (const auto [cached, fresh] : c_.sequences) work += int64_t{fresh} * (cached + fresh / 2 + 1) * out.num_columns;
    const auto one_in = static_cast<int>(ceil_div(work, budget));
    const int group = heads_.num_query / heads_.num_kv;
    int first_token = 0;
    for (const Sequence& sequence : sequences_) {
      const auto [cached, fresh] = sequence.lengths;
      for (int kv_head = 0; kv_head < heads_.num_kv; ++kv_head) {
        std::vector<std::vector<Expected>> keys(cached + fresh);
        for (int i = 0; i < cached + fresh; ++i) keys[i] = transformed(sequence, i, heads_.num_query + kv_head);
        const float* values = sequence.qkv[0] + (heads_.num_query + heads_.num_kv + kv_head) * heads_.size;
        for (int pair = 0; pair < fresh * group; ++pair) {
          const int offset = pair / group;
          if (offset != 0 && offset != fresh - 1 && random_.below(one_in) != 0) continue;
          const int token = first_token + offset;
          int column = (kv_head * group + pair % group) * heads_.size;
          for (const Expected& expected :
               attend(qkv[token] + column, std::span(keys).first(cached + offset + 1), values)) {
            ASSERT_TRUE(matches(out[token][column], expected, token, column))
                << "at position " << cached + offset << " of a slice with " << cached << " cached and " << fresh
                << " fresh";
            ++column;
          }
        }
      }
      first_token += fresh;
    }
  }

  Device& device_;
  const AttentionCase c_;
  const Heads heads_ = c_.heads;
  const DType dtype_ = device_.activation_dtype();
  const int qkv_width_ = (heads_.num_query + 2 * heads_.num_kv) * heads_.size;
  const int64_t page_bytes_ = kv_page_bytes(heads_, c_.page_size, device_.dtype());
  const float scale_ = 0.9f / std::sqrt(heads_.size);  // not the usual one, which a back end might assume
  Random random_{c_.sequences.size()};
  const std::vector<float> query_gain_ = random_.values(heads_.size, 1);
  const std::vector<float> key_gain_ = random_.values(heads_.size, 1);
  Buffer memory_;
  KvLayer cache_;
  std::vector<int32_t> free_pages_;
  std::vector<Sequence> sequences_;
};

void check_attention(Device& device, const AttentionCase& scenario) {
  if (testing::Test::HasFailure()) return;
  AttentionCheck(device, scenario).run();
  device.release();
}

// Decoding must be right with and without the promise of single tokens.
void check_decode(Device& device, AttentionCase scenario) {
  for (const bool single_tokens : {true, false}) {
    scenario.single_tokens = single_tokens;
    check_attention(device, scenario);
  }
}

std::vector<Lengths> mixed_batch() { return {{70, 1}, {0, 37}, {129, 1}, {50, 90}, {0, 1}, {63, 2}}; }

TEST_P(Ops, AttentionPrefills) {
  for (const int size : {64, 128}) {
    check_attention(device(), {{2, 1, size}, {{0, 1}}});
    check_attention(device(), {{4, 2, size}, {{0, 300}}});
    check_attention(device(), {{2, 2, size}, {{0, 63}, {0, 64}, {0, 65}, {0, 2}, {0, 128}, {0, 129}}});
  }
}

TEST_P(Ops, AttentionContinuesChunksFromMidPage) {
  for (const int size : {64, 128}) {
    for (const int page_size : {64, 128}) {
      check_attention(device(), {{4, 1, size}, {{37, 150}, {64, 64}, {127, 2}, {200, 17}}, page_size});
    }
  }
}

TEST_P(Ops, AttentionDecodesAtEveryPageBoundary) {
  for (const int size : {64, 128}) {
    for (const int page_size : {64, 128}) {
      check_decode(device(),
                   {{4, 2, size}, {{0}, {1}, {62}, {63}, {64}, {127}, {128}, {255}, {256}, {400}}, page_size});
    }
  }
}

TEST_P(Ops, AttentionSharesKeysAmongAnyGroup) {
  for (const int group : {1, 3, 4, 7, 8, 32}) {
    for (const int size : {64, 128}) {
      const int num_kv = group < 7 ? 2 : 1;
      check_attention(device(), {{group * num_kv, num_kv, size}, {{70, 1}, {0, 21}, {50, 19}}});
      check_attention(device(),
                      {.heads = {group * num_kv, num_kv, size}, .sequences = {{5}, {140}}, .single_tokens = true});
    }
  }
}

TEST_P(Ops, AttentionIgnoresPadding) {
  for (const int size : {64, 128}) {
    check_attention(device(), {.heads = {3, 1, size}, .sequences = mixed_batch(), .padding = 13});
    check_decode(device(), {.heads = {4, 2, size}, .sequences = {{90}, {3}, {200}}, .padding = 5});
  }
}

TEST_P(Ops, AttentionSurvivesHugeScores) {
  check_attention(device(), {.heads = {2, 1, 64}, .sequences = mixed_batch(), .query_deviation = 100});
  check_decode(device(), {.heads = {2, 1, 128}, .sequences = {{1500}, {3}}, .query_deviation = 100});
}

TEST_P(Ops, AttentionReadsALongContext) {
  check_decode(device(), {{4, 1, 128}, {{4500}}});
  check_attention(device(), {{2, 1, 64}, {{4100, 140}}});
}

TEST_P(Ops, AttentionTakesAFewTokensAfterALongContext) {
  check_attention(device(), {{8, 1, 64}, {{1279, 2}, {1100, 19}, {70, 5}, {1030, 1}, {1024, 33}}});
  check_attention(device(), {{3, 1, 128}, {{1140, 43}}});
  check_attention(device(), {{1, 1, 64}, {{1153, 128}}});
}

TEST_P(Ops, AttentionDecodesManyShortSequences) {
  Random random(1);
  std::vector<Lengths> sequences(300);
  for (Lengths& lengths : sequences) lengths.cached = random.below(random.below(10) == 0 ? 100 : 10);
  check_decode(device(), {{4, 2, 64}, sequences});
}

TEST_P(Ops, AttentionDecodesSkewedLengths) {
  check_decode(device(), {.heads = {4, 2, 64}, .sequences = {{2}, {3000}, {0}, {65}, {700}, {9}, {1}}, .padding = 1});
}

TEST_P(Ops, RopeStoreNormalizesAndRotates) {
  for (const int size : {64, 128}) {
    for (const auto& [rotate, normalize] : {std::pair{true, false}, {false, true}, {true, true}}) {
      check_attention(device(), {.heads = {6, 2, size},
                                 .sequences = {{0, 9}, {60, 7}, {2, 1}},
                                 .padding = 3,
                                 .rotate = rotate,
                                 .normalize = normalize});
    }
  }
}

TEST_P(CpuOps, AttentionTakesAnyHeadAndPageSize) {
  for (const auto& [size, page_size] : {std::pair{2, 1}, {8, 16}, {20, 5}, {64, 1}, {64, 16}, {80, 100}, {256, 48}}) {
    check_attention(device(), {{3, 1, size}, mixed_batch(), page_size});
    check_attention(
        device(),
        {.heads = {4, 2, size}, .sequences = {{9, 8}}, .page_size = page_size, .rotate = true, .normalize = true});
  }
  check_attention(device(), {{2, 2, 7}, mixed_batch()});
}

TEST_P(GpuOps, LargeAttentionRunsLlamaHeads) {
  check_attention(device(), {{32, 8, 128}, {{0, 1100}, {300, 1}, {100, 200}}});
  check_attention(device(),
                  {.heads = {32, 8, 128}, .sequences = std::vector<Lengths>(20, {130}), .single_tokens = true});
  check_attention(device(), {{4, 1, 128}, {{0, 4200}}});
}

// Past 2^32 elements, where a 32-bit offset would wrap.
TEST_P(GpuOps, LargeCacheIsReachedToItsLastPage) {
  constexpr Heads heads{8, 8, 128};
  const auto skipped = static_cast<int32_t>(9'000'000'000 / kv_page_bytes(heads, 64, device().dtype()));
  check_attention(device(), {.heads = heads, .sequences = {{70, 80}}, .skipped_pages = skipped});
  check_attention(device(), {.heads = heads, .sequences = {{200}}, .single_tokens = true, .skipped_pages = skipped});
}

}  // namespace
}  // namespace tessera::conformance
