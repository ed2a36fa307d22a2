#include "ops/attention_check.h"

#include <algorithm>
#include <limits>

#include "base/format.h"

namespace tessera::conformance {
namespace {

constexpr float norm_epsilon = 1e-3f;

using Head = std::vector<Expected>;

// What a cache of codes may hold for a head: for each element, any code that is nearest to a value within its bounds.
// Int8 codes times their scale, to 15 bits, may be rounded to a 16-bit activation type.
Head quantized(Head head, DType codes, float layer_scale, DType activation_dtype) {
  double least = 0, most = 0;  // of the largest magnitude
  for (const Expected& one : head) {
    least = std::max(least, std::abs(one.value) - one.error);
    most = std::max(most, std::abs(one.value) + one.error);
  }
  const auto scale_of = [&](double largest) {
    return codes == DType::fp8 ? layer_scale : symmetric_scale(static_cast<float>(largest), false);
  };
  const double low_scale = scale_of(least), high_scale = scale_of(most);
  for (Expected& one : head) {
    const double size = std::abs(one.value), error = one.error + 0x1p-21 * size;
    const double low = rounded((size - error) / (size > error ? high_scale : low_scale), codes) * low_scale;
    const double high = rounded((size + error) / low_scale, codes) * high_scale;
    one = {std::copysign(1.0, one.value) * (low + high) / 2, (high - low) / 2 + 0x1p-23 * high};
    if (codes == DType::int8 && activation_dtype != DType::fp32) {
      one = Expected{one.value, one.error + 0x1p-15 * high}.rounded_to(activation_dtype);
    }
  }
  return head;
}

std::vector<float> alibi_slopes(int count) {
  std::vector<float> slopes(count);
  for (int i = 0; i < count; ++i) slopes[i] = static_cast<float>(std::exp2(-8.0 * (i + 1) / count));
  return slopes;
}

class AttentionCheck {
 public:
  AttentionCheck(Device& device, AttentionCase scenario) : device_(device), c_(std::move(scenario)) {}

  void run() {
    SCOPED_TRACE(
        format_text("heads {}/{} of {}, {} pages of {}, {} sequences, single tokens {}, rotated {} at {}, normalize "
                    "{}, window {}, {}",
                    heads_.num_query, heads_.num_kv, heads_.size, name_of(kv_dtype_), c_.page_size, c_.sequences.size(),
                    c_.single_tokens, c_.rotated, c_.pair_distance, c_.normalize, c_.window, describe(c_.copy)));
    configure();
    make_cache();
    make_sequences();
    store(false);
    const RopeStore stored = store(true, c_.single_tokens);
    const HostMatrix qkv = device_.read(stored.qkv);
    ASSERT_NO_FATAL_FAILURE(check_queries(qkv));
    const Attention op = attend(stored);
    const Result out = result_of(op);
    ASSERT_NO_FATAL_FAILURE(check_output(qkv, out));
    if (c_.single_tokens) check_in_one_operation(stored, out);
    for (const int32_t page : free_pages_) {
      ASSERT_TRUE(device_.is_poison(page_data(page), page_bytes_))
          << "page " << page << " is nobody's, but was written";
    }
    ASSERT_TRUE(result_of(attend(stored)).same_bits(out)) << "on the second run";
    if (c_.deterministic) check_pieces(device_.read(op.out));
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
    for (const auto [cached, fresh, prefix] : c_.sequences) {
      num_cached += cached;
      limits.max_tokens += fresh;
      limits.max_context = std::max(limits.max_context, cached + fresh);
    }
    limits.max_tokens = std::max(limits.max_tokens, num_cached) + c_.padding;
    device_.configure({.heads = heads_,
                       .width = heads_.num_query * heads_.size,
                       .page_size = c_.page_size,
                       .limits = limits,
                       .kv_dtype = c_.kv_dtype,
                       .windows = {0, c_.window},
                       .deterministic = c_.deterministic});
  }

  std::byte* page_data(int64_t page) const { return memory_.get() + page * page_bytes_; }

  void make_cache() {
    int num_pages = 2;
    for (const auto [cached, fresh, prefix] : c_.sequences) num_pages += ceil_div(cached + fresh, c_.page_size);
    memory_ = device_->allocate((c_.skipped_pages + num_pages) * page_bytes_);
    // In fp8 the largest keys and values saturate, and the smallest values are subnormal.
    cache_ = {memory_.get(), kv_dtype_, c_.skipped_pages + num_pages, c_.window > 0 ? 1 : 0};
    if (kv_dtype_ == DType::fp8) cache_.key_scale = 0.007f, cache_.value_scale = 0.03f * c_.value_deviation;
    device_.poison(page_data(c_.skipped_pages), num_pages * page_bytes_);
    free_pages_ = random_.permutation(num_pages);
    std::iter_swap(std::ranges::max_element(free_pages_), free_pages_.end() - 1);  // the last page is always used
    for (int32_t& page : free_pages_) page += c_.skipped_pages;
  }

  // In a cache of codes, tokens differ in size, so that one cannot pass with another's scale. A few values are all 0.
  float deviation_of(int head) {
    if (head < heads_.num_query) return c_.query_deviation * c_.query_gain;
    const bool is_key = head < heads_.num_query + heads_.num_kv;
    if (!c_.kv_dtype) return is_key ? 1 : c_.value_deviation;
    if (is_key) return std::ldexp(2.f, -random_.below(3));
    return random_.below(50) == 0 ? 0 : std::ldexp(8 * c_.value_deviation, -random_.below(8));
  }

  // Entries that the step must not follow, of the other group or behind the window, lead to a page of poison.
  std::vector<int32_t> page_table(const Sequence& sequence, int first_position) const {
    if (c_.window == 0) return sequence.pages;
    std::vector<int32_t> table(2 * sequence.pages.size(), free_pages_.front());
    for (size_t i = std::max(first_position + 1 - c_.window, 0) / c_.page_size; i < sequence.pages.size(); ++i) {
      table[2 * i + 1] = sequence.pages[i];
    }
    return table;
  }

  void make_sequences() {
    for (const Lengths lengths : c_.sequences) {
      const int length = lengths.cached + lengths.fresh;
      Sequence sequence{.lengths = lengths, .qkv = {length, qkv_width_}, .angles = {length, c_.rotated}};
      for (int i = 0; i < length; i += c_.page_size) {
        sequence.pages.push_back(free_pages_.back());
        free_pages_.pop_back();
      }
      for (int position = 0; position < length; ++position) {
        for (int head = position < lengths.cached ? heads_.num_query : 0; head < qkv_width_ / heads_.size; ++head) {
          std::ranges::copy(random_.values(heads_.size, deviation_of(head), device_.dtype()),
                            sequence.qkv[position] + head * heads_.size);
        }
        for (int i = 0; i < c_.rotated / 2; ++i) {
          const float angle = random_.value(2, DType::fp32);
          sequence.angles[position][i] = std::cos(angle);
          sequence.angles[position][c_.rotated / 2 + i] = std::sin(angle);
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

  // Of every sequence's fresh tokens, or of its cached ones.
  RopeStore store_of(bool fresh, bool single_tokens = false) {
    StepSpec step{.single_tokens = single_tokens, .num_page_groups = cache_.group + 1};
    HostMatrix qkv{0, qkv_width_};
    HostMatrix angles{0, c_.rotated};
    for (const Sequence& sequence : sequences_) {
      const int first = fresh ? sequence.lengths.cached : 0;
      const int count = fresh ? sequence.lengths.fresh : sequence.lengths.cached;
      if (count == 0) continue;
      step.slices.push_back({.row = static_cast<int32_t>(step.slices.size()),
                             .position = first,
                             .tokens = std::vector<int32_t>(count),
                             .pages = page_table(sequence, first),
                             .prefix_keys = sequence.lengths.prefix});
      append_rows(qkv, sequence.qkv, first, count);
      append_rows(angles, sequence.angles, first, count);
    }
    if (step.slices.empty()) return {};
    step.padded_tokens = qkv.num_rows + c_.padding;
    step.padded_slices = static_cast<int32_t>(step.slices.size()) + c_.padding;
    RopeStore op{.qkv = upload_padded(dtype_, qkv),
                 .heads = heads_,
                 .cache = cache_,
                 .batch = device_.prepared(step),
                 .pair_distance = c_.pair_distance};
    if (c_.rotated > 0) op.angles = upload_padded(DType::fp32, angles);
    if (c_.normalize) {
      op.query_norm = {.gain = device_.array(query_gain_), .epsilon = norm_epsilon};
      op.key_norm = {.gain = device_.array(key_gain_), .epsilon = norm_epsilon};
    }
    return op;
  }

  RopeStore store(bool fresh, bool single_tokens = false) {
    const RopeStore op = store_of(fresh, single_tokens);
    if (op.qkv.data != nullptr) device_->rope_store(op);
    return op;
  }

  Attention attention_of(const RopeStore& stored) {
    const int num_rows = stored.qkv.num_rows, width = heads_.num_query * heads_.size;
    return {.qkv = stored.qkv,
            .heads = heads_,
            .scale = scale_,
            .cache = cache_,
            .batch = stored.batch,
            .out = device_.matrix(dtype_, num_rows, width),
            .quantized = device_.quantized(c_.copy, num_rows, width),
            .window = c_.window,
            .soft_cap = c_.soft_cap,
            .slopes = c_.slopes ? device_.array(slopes_) : nullptr};
  }

  Attention attend(const RopeStore& stored) {
    const Attention op = attention_of(stored);
    device_->attention(op);
    return op;
  }

  Result result_of(const Attention& op) { return {device_, op.out, op.quantized, op.out.num_rows - c_.padding}; }

  // The fresh tokens' slots are first given NaNs. What replaces them shows in this result and in the next.
  void check_in_one_operation(RopeStore stored, const Result& expected) {
    const RopeStore store = store_of(true, true);
    RopeStore spoiling = store;
    spoiling.qkv = device_.matrix(dtype_, store.qkv.num_rows, qkv_width_);
    device_->rope_store(spoiling);
    const Attention op = attention_of(store);
    device_->store_and_attend(store, op);
    ASSERT_TRUE(result_of(op).same_bits(expected)) << "in one operation";
    stored.batch = store.batch;
    ASSERT_TRUE(result_of(attend(stored)).same_bits(expected)) << "after storing in one operation";
  }

  // Runs the first sequence again on a poisoned cache, as decodes, drafts and chunks.
  void check_pieces(const HostMatrix& whole) {
    constexpr int sizes[] = {1, 1, 5, 57, 1, 130, 1, 2, 201};
    sequences_.resize(1);
    Sequence& sequence = sequences_[0];
    for (const int32_t page : sequence.pages) device_.poison(page_data(page), page_bytes_);
    for (int first = 0, step = 0; first < sequence.qkv.num_rows; first += sequence.lengths.fresh, ++step) {
      const int count = std::min(sizes[step % std::size(sizes)], sequence.qkv.num_rows - first);
      sequence.lengths = {first, count};
      HostMatrix expected{0, whole.num_columns};
      append_rows(expected, whole, first, count);
      ASSERT_TRUE(same_bits(device_.read(attend(store(true, count == 1 && step % 2 == 0)).out), expected))
          << "in " << count << " tokens from position " << first;
    }
  }

  // A head after `rope_store`. It may be rounded to the activation type between its norm and rotation.
  Head transformed(const Sequence& sequence, int position, int head) const {
    const int size = heads_.size;
    const bool is_query = head < heads_.num_query;
    const float* raw = sequence.qkv[position] + head * size;
    Head x(size);
    double squares = 0;
    for (int i = 0; i < size; ++i) {
      x[i].value = raw[i];
      squares += double{raw[i]} * raw[i];
    }
    if (head >= heads_.num_query + heads_.num_kv || (!c_.normalize && c_.rotated == 0)) return x;
    for (int i = 0; c_.normalize && i < size; ++i) {
      const double value = raw[i] / std::sqrt(squares / size + norm_epsilon) * (is_query ? query_gain_ : key_gain_)[i];
      x[i] = {value, std::abs(value) * (sum_error(size) + roundoff(dtype_))};
    }
    const int half = c_.rotated / 2, distance = c_.pair_distance > 0 ? c_.pair_distance : half;
    for (int pair = 0; pair < half; ++pair) {
      const double cos = sequence.angles[position][pair];
      const double sin = sequence.angles[position][half + pair];
      const int i = pair / distance * 2 * distance + pair % distance;
      const Expected a = x[i];
      const Expected b = x[i + distance];
      const double error = a.error + b.error + 0x1p-23 * (std::abs(a.value) + std::abs(b.value));
      x[i] = {a.value * cos - b.value * sin, error};
      x[i + distance] = {b.value * cos + a.value * sin, error};
    }
    for (Expected& one : x) one = one.rounded_to(is_query || c_.kv_dtype ? dtype_ : device_.dtype());
    return x;
  }

  // A key head or, from num_kv on, a value head, at every position.
  std::vector<Head> in_cache(const Sequence& sequence, int kv_index) const {
    std::vector<Head> all(sequence.qkv.num_rows);
    const float layer_scale = kv_index < heads_.num_kv ? cache_.key_scale : cache_.value_scale;
    for (int position = 0; position < sequence.qkv.num_rows; ++position) {
      all[position] = transformed(sequence, position, heads_.num_query + kv_index);
      if (c_.kv_dtype) all[position] = quantized(std::move(all[position]), kv_dtype_, layer_scale, dtype_);
    }
    return all;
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

  // `distance` is the key's position less the query's.
  Expected score(const float* query, const Head& key, int head, int distance) const {
    const double dot_error = sum_error(heads_.size);
    Expected x;
    for (int i = 0; i < heads_.size; ++i) {
      x.value += query[i] * key[i].value * scale_;
      x.error += std::abs(query[i]) * (key[i].error + dot_error * std::abs(key[i].value)) * scale_;
    }
    if (c_.soft_cap != 0) x = {c_.soft_cap * std::tanh(x.value / c_.soft_cap), x.error + 0x1p-20 * c_.soft_cap};
    const double bias = c_.slopes ? double{slopes_[head]} * distance : 0;
    return {x.value + bias, x.error + 0x1p-21 * std::abs(bias)};
  }

  // Probabilities may be rounded to the activation type, or over a cache of codes to fp16, before they meet the values.
  Head mix(std::span<const Expected> scores, const Head* values) const {
    const double highest = std::ranges::max(scores, {}, &Expected::value).value;
    const double shared_error = roundoff(dtype_) + sum_error(std::ssize(scores));
    const double underflow = Expected{}.rounded_to(c_.kv_dtype ? DType::fp16 : dtype_).error;
    Head out(heads_.size);
    Expected total;
    for (const Expected& one : scores) {
      const double weight = std::exp(one.value - highest);
      const double error = weight * (std::expm1(one.error) + shared_error) + underflow;
      total = {total.value + weight, total.error + error};
      for (int i = 0; i < heads_.size; ++i) {
        out[i].value += weight * (*values)[i].value;
        out[i].error += error * std::abs((*values)[i].value) + (weight + error) * (*values)[i].error;
      }
      ++values;
    }
    for (Expected& one : out) {
      const double value = one.value / total.value;
      one = {value, (one.error + std::abs(value) * total.error) / (total.value - total.error)};
    }
    return out;
  }

  // Compares every head of each slice's first and last token, and a seeded sample of the rest that bounds the work.
  void check_output(const HostMatrix& qkv, const Result& out) {
    constexpr int64_t budget = 6'000'000;
    int64_t work = 0;
    for (const auto [cached, fresh, prefix] : c_.sequences)
      work += int64_t{fresh} * (cached + fresh / 2 + 1) * heads_.num_query * heads_.size;
    const auto one_in = static_cast<int>(ceil_div(work, budget));
    const int group = heads_.num_query / heads_.num_kv;
    int first_token = 0;
    for (const Sequence& sequence : sequences_) {
      const auto [num_cached, fresh, prefix] = sequence.lengths;
      for (int kv_head = 0; kv_head < heads_.num_kv; ++kv_head) {
        const std::vector<Head> keys = in_cache(sequence, kv_head),
                                values = in_cache(sequence, heads_.num_kv + kv_head);
        for (int pair = 0; pair < fresh * group; ++pair) {
          const int offset = pair / group, head = kv_head * group + pair % group;
          if (offset != 0 && offset != fresh - 1 && random_.below(one_in) != 0) continue;
          const int token = first_token + offset, position = num_cached + offset;
          const int first_key = c_.window > 0 ? std::max(position + 1 - c_.window, 0) : 0;
          int column = head * heads_.size;
          std::vector<Expected> scores;
          for (int key = first_key; key < std::max(position + 1, prefix); ++key) {
            scores.push_back(score(qkv[token] + column, keys[key], head, key - position));
          }
          for (const Expected& expected : mix(scores, &values[first_key])) {
            ASSERT_TRUE(out.matches(expected, token, column)) << "at position " << position << " of a slice with "
                                                              << num_cached << " cached and " << fresh << " fresh";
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
  const DType kv_dtype_ = c_.kv_dtype.value_or(device_.dtype());
  const int64_t page_bytes_ = kv_page_bytes(heads_, c_.page_size, kv_dtype_);
  const float scale_ =
      0.9f / std::sqrt(heads_.size) / c_.query_gain;  // not the usual one, which a back end might assume
  Random random_{c_.sequences.size()};
  const std::vector<float> query_gain_ = random_.values(heads_.size, 1);
  const std::vector<float> key_gain_ = random_.values(heads_.size, 1);
  const std::vector<float> slopes_ = alibi_slopes(heads_.num_query);
  Buffer memory_;
  KvLayer cache_;
  std::vector<int32_t> free_pages_;
  std::vector<Sequence> sequences_;
};

}  // namespace

void check_attention(Device& device, const AttentionCase& scenario) {
  if (testing::Test::HasFailure()) return;
  AttentionCheck(device, scenario).run();
  device.release();
}

void check_decode(Device& device, AttentionCase scenario) {
  for (const bool single_tokens : {true, false}) {
    scenario.single_tokens = single_tokens;
    check_attention(device, scenario);
  }
}

}  // namespace tessera::conformance
