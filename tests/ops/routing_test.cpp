// The operations that give each token weights of its own: `route` and `combine` for experts, and `adapt`.
#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "base/format.h"
#include "ops/harness.h"

namespace tessera::conformance {
namespace {

struct RouteCase {
  int num_tokens = 0;
  int num_padding = 0;
  int num_experts = 8;
  int num_chosen = 2;
  int width = 72;
  bool renormalize = false;
  float deviation = 2;  // of the logits, which are rounded to halves so that many tie
  CopySpec copy;
};

// Padding tokens are poison.
Route make_route(Device& device, const RouteCase& c, const HostMatrix& logits, const HostMatrix& in) {
  const int total = c.num_tokens + c.num_padding;
  const int num_rows = total * c.num_chosen;
  const auto integers = [&](int count) { return reinterpret_cast<int32_t*>(device.allocate(count * sizeof(int32_t))); };
  const Route op{.logits = device.matrix(DType::fp32, total, c.num_experts),
                 .renormalize = c.renormalize,
                 .batch = device.prepared({.slices = {{0, 0, std::vector(c.num_tokens, 0)}}, .padded_tokens = total}),
                 .routing = {c.num_experts, c.num_chosen, integers(c.num_experts + 1),
                             device.array(std::vector(num_rows, 12345)), reinterpret_cast<float*>(integers(num_rows))},
                 .in = device.matrix(device.activation_dtype(), total, c.width),
                 .out = device.matrix(device.activation_dtype(), num_rows, c.width),
                 .quantized = device.quantized(c.copy, num_rows, c.width)};
  device.write(op.logits, logits);
  device.write(op.in, in);
  return op;
}

struct ExpectedRouting {
  std::vector<int32_t> offsets;
  std::vector<int32_t> rows;
  std::vector<Expected> shares;  // not of padding
};

ExpectedRouting expected_routing(const RouteCase& c, const HostMatrix& logits) {
  ExpectedRouting expected{.rows = std::vector((c.num_tokens + c.num_padding) * c.num_chosen, -1)};
  std::vector<std::vector<int>> choices_of(c.num_experts);
  for (int token = 0; token < c.num_tokens; ++token) {
    std::vector<int> ranked(c.num_experts);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, [&](int a, int b) { return logits[token][a] > logits[token][b]; });
    const auto distance = [&](int place) { return double{logits[token][ranked[0]]} - logits[token][ranked[place]]; };
    double total = 0;
    for (int place = 0; place < (c.renormalize ? c.num_chosen : c.num_experts); ++place) {
      total += std::exp(-distance(place));
    }
    for (int place = 0; place < c.num_chosen; ++place) {
      choices_of[ranked[place]].push_back(token * c.num_chosen + place);
      const double share = std::exp(-distance(place)) / total;
      expected.shares.push_back({share, share * (sum_error(c.num_experts) + distance(place) * 0x1p-22) + 0x1p-120});
    }
  }
  expected.offsets.push_back(0);
  for (const std::vector<int>& choices : choices_of) {
    int32_t row = expected.offsets.back();
    for (const int choice : choices) expected.rows[choice] = row++;
    expected.offsets.push_back(row);
  }
  return expected;
}

void check_combine(Device& device, const RouteCase& c, const Routing& routing) {
  Random random(2);
  const DType dtype = device.activation_dtype();
  const int total = c.num_tokens + c.num_padding;
  const std::vector<int32_t> rows = device.read(routing.rows, total * c.num_chosen);
  const std::vector<float> shares = device.read(routing.shares, total * c.num_chosen);
  const HostMatrix in = random_matrix(random, c.num_tokens * c.num_chosen, c.width, 1, dtype);
  const Combine op{device.matrix(dtype, total * c.num_chosen, c.width), routing, device.matrix(dtype, total, c.width)};
  device.write(op.in, in);
  device->combine(op);
  const HostMatrix out = device.read(op.out);
  for (int token = 0; token < total; ++token) {
    for (int i = 0; i < c.width; ++i) {
      Expected sum;
      for (int choice = token * c.num_chosen; token < c.num_tokens && choice < (token + 1) * c.num_chosen; ++choice) {
        const double term = double{shares[choice]} * in[rows[choice]][i];
        sum = {sum.value + term, sum.error + sum_error(c.num_chosen) * std::abs(term)};
      }
      ASSERT_TRUE(matches(out[token][i], sum.rounded_to(dtype), token, i)) << "after combining";
    }
  }
}

void check_routing(Device& device, const RouteCase& c) {
  SCOPED_TRACE(format_text("{} tokens and {} of padding, {} of {} experts, width {}, renormalized {}, {}", c.num_tokens,
                           c.num_padding, c.num_chosen, c.num_experts, c.width, c.renormalize, describe(c.copy)));
  Random random(c.num_tokens);
  HostMatrix logits = random_matrix(random, c.num_tokens, c.num_experts, c.deviation, DType::fp32);
  for (float& logit : logits.values) logit = std::rint(2 * logit) / 2;  // -0 among them, which ties with 0
  const HostMatrix in = random_matrix(random, c.num_tokens, c.width, 1, device.activation_dtype());
  const Route op = make_route(device, c, logits, in);
  device->route(op);

  const ExpectedRouting expected = expected_routing(c, logits);
  ASSERT_EQ(device.read(op.routing.offsets, c.num_experts + 1), expected.offsets);
  ASSERT_EQ(device.read(op.routing.rows, std::ssize(expected.rows)), expected.rows);
  const int num_used = c.num_tokens * c.num_chosen;
  const std::vector<float> shares = device.read(op.routing.shares, num_used);
  const Result sorted(device, op.out, op.quantized, num_used);
  for (int choice = 0; choice < num_used; ++choice) {
    const int token = choice / c.num_chosen;
    ASSERT_TRUE(matches(shares[choice], expected.shares[choice], token, choice % c.num_chosen)) << "in the shares";
    for (int i = 0; i < c.width; ++i) ASSERT_TRUE(sorted.matches({in[token][i]}, expected.rows[choice], i));
  }
  check_combine(device, c, op.routing);
  device.release();
}

TEST_P(Ops, RouteAndCombineTakeAnyNumberOfTokens) {
  for (const auto& [num_tokens, num_padding] : {std::pair{1, 0}, {3, 5}, {32, 0}, {31, 2}, {257, 0}, {2000, 48}}) {
    check_routing(device(), {.num_tokens = num_tokens, .num_padding = num_padding, .width = 8});
  }
}

TEST_P(Ops, RouteAndCombineTakeAnyNumberOfExperts) {
  for (const auto& [num_experts, num_chosen] : {std::pair{2, 1}, {4, 4}, {60, 4}, {128, 8}, {256, 10}}) {
    for (const int num_tokens : {5, 70}) {
      for (const bool renormalize : {false, true}) {
        check_routing(device(), {num_tokens, 2, num_experts, num_chosen, 16, renormalize});
      }
    }
  }
}

TEST_P(Ops, RouteAndCombineTakeWideRows) {
  for (const int num_tokens : {2, 33}) check_routing(device(), {.num_tokens = num_tokens, .width = 2056});
}

TEST_P(Ops, RouteSurvivesHugeAndEqualLogits) {
  for (const float deviation : {0.f, 300.f}) {
    for (const int num_tokens : {9, 100}) check_routing(device(), {.num_tokens = num_tokens, .deviation = deviation});
  }
}

TEST_P(Ops, RouteMakesAQuantizedCopy) {
  for (const CopySpec& copy : every_copy(1.5f)) {
    for (const int num_tokens : {3, 40}) {
      check_routing(device(), {.num_tokens = num_tokens, .num_padding = 1, .copy = copy});
    }
  }
}

TEST_P(Ops, RouteChoosesDistinctExpertsFromLogitsThatAreNotFinite) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  constexpr float odd_values[] = {nan, -nan, infinity, -infinity};
  for (const int num_tokens : {12, 50}) {
    const RouteCase c{.num_tokens = num_tokens, .num_chosen = 3};
    Random random(1);
    HostMatrix logits = random_matrix(random, num_tokens, c.num_experts, 1, DType::fp32);
    for (int token = 0; token < num_tokens; ++token) {
      for (int i = 0; i < c.num_experts; ++i) {
        if (token < 4 || random.below(2) == 0) logits[token][i] = odd_values[token < 8 ? token % 4 : random.below(4)];
      }
    }
    const Route op = make_route(device(), c, logits, HostMatrix{num_tokens, c.width});
    device()->route(op);
    const std::vector<int32_t> offsets = device().read(op.routing.offsets, c.num_experts + 1);
    std::vector<int32_t> rows = device().read(op.routing.rows, num_tokens * c.num_chosen);
    ASSERT_TRUE(offsets.front() == 0 && offsets.back() == std::ssize(rows) && std::ranges::is_sorted(offsets));
    std::set<std::pair<size_t, int64_t>> tokens_and_experts;
    for (size_t i = 0; i < rows.size(); ++i) {
      tokens_and_experts.emplace(i / c.num_chosen, std::ranges::upper_bound(offsets, rows[i]) - offsets.begin());
    }
    EXPECT_EQ(tokens_and_experts.size(), rows.size());
    std::ranges::sort(rows);
    for (int i = 0; i < std::ssize(rows); ++i) ASSERT_EQ(rows[i], i);
  }
}

TEST_P(GpuOps, LargeRouteSortsAFullStep) { check_routing(device(), {2100, 12, 128, 8, 136, true}); }

struct AdaptCase {
  std::vector<int> slice_sizes;
  int num_inputs = 72;
  int rank = 8;
  std::vector<int32_t> part_ends{136};
};

// Slices take these adapters in turn. Adapter 1 is never used, and is all NaN.
constexpr int32_t slice_adapters[] = {2, no_adapter, 0, 0, 3, 2, 4};
constexpr int num_adapters = 5;

// A back end may multiply `low` as two terms of the model's type, which together keep twice its digits.
std::vector<Expected> expected_low(const Device& device, const float* in, const HostMatrix& down, int first,
                                   int count) {
  std::vector<Expected> low(count);
  for (int row = 0; row < count; ++row) {
    for (int i = 0; i < down.num_columns; ++i) {
      const double term = double{in[i]} * down[first + row][i];
      low[row] = {low[row].value + term, low[row].error + sum_error(down.num_columns) * std::abs(term)};
    }
    const double digits = roundoff(device.activation_dtype());
    low[row].error += digits * digits * std::abs(low[row].value) + 0x1p-25;
  }
  return low;
}

void check_adapt(Device& device, const AdaptCase& c) {
  const int num_parts = static_cast<int>(c.part_ends.size());
  const int num_outputs = c.part_ends.back();
  const int num_low = num_parts * c.rank;
  SCOPED_TRACE(format_text("{} slices, {} inputs, rank {}, {} outputs in {} parts", c.slice_sizes.size(), c.num_inputs,
                           c.rank, num_outputs, num_parts));
  StepSpec step;
  std::vector<int32_t> adapters;  // of each token
  for (int i = 0; i < std::ssize(c.slice_sizes); ++i) {
    step.slices.push_back({.row = i, .tokens = std::vector(c.slice_sizes[i], 0), .adapter = slice_adapters[i % 7]});
    adapters.insert(adapters.end(), c.slice_sizes[i], slice_adapters[i % 7]);
  }
  Random random(c.rank);
  const DType dtype = device.activation_dtype();
  const HostMatrix in = random_matrix(random, static_cast<int>(adapters.size()), c.num_inputs, 1, dtype);
  step.padded_tokens = in.num_rows + 2;
  step.padded_slices = static_cast<int32_t>(step.slices.size()) + 1;
  adapters.resize(step.padded_tokens, no_adapter);
  const HostMatrix down =
      random_matrix(random, num_adapters * num_low, c.num_inputs, 1 / std::sqrt(c.num_inputs), device.dtype());
  const HostMatrix up = random_matrix(random, num_adapters * num_outputs, c.rank, 0.3f, device.dtype());
  const auto stored = [&](const HostMatrix& values) {
    std::vector<std::byte> bytes(values.values.size() * size_of(device.dtype()));
    convert(values[0], DType::fp32, bytes.data(), device.dtype(), std::ssize(values.values));
    std::fill_n(&bytes[bytes.size() / num_adapters], bytes.size() / num_adapters, std::byte{0xff});
    return device.array(bytes);
  };
  Adapt op{.in = device.matrix(dtype, step.padded_tokens, c.num_inputs),
           .weights = {stored(down), stored(up), device.dtype(), c.rank, num_parts},
           .batch = device.prepared(step),
           .low = device.matrix(DType::fp32, step.padded_tokens, num_low),
           .out = device.matrix(dtype, step.padded_tokens, num_outputs)};
  std::ranges::copy(c.part_ends, op.weights.part_ends);
  device.write(op.in, in);
  device->adapt(op);

  device.read(op.low);  // for the poison around it
  const HostMatrix out = device.read(op.out);
  for (int token = 0; token < out.num_rows; ++token) {
    const int32_t adapter = adapters[token];
    const std::vector<Expected> low = adapter == no_adapter
                                          ? std::vector<Expected>{}
                                          : expected_low(device, in[token], down, adapter * num_low, num_low);
    for (int output = 0, part = 0; output < num_outputs; ++output) {
      if (output == c.part_ends[part]) ++part;
      Expected sum;
      for (int i = 0; !low.empty() && i < c.rank; ++i) {
        const double weight = up[adapter * num_outputs + output][i];
        const Expected factor = low[part * c.rank + i];
        sum.value += weight * factor.value;
        sum.error += std::abs(weight) * (factor.error + sum_error(c.rank) * std::abs(factor.value));
      }
      ASSERT_TRUE(matches(out[token][output], low.empty() ? sum : sum.rounded_to(dtype), token, output));
    }
  }
  device.release();
}

TEST_P(Ops, AdaptGivesEachSliceItsOwnAdapter) {
  for (const std::vector<int>& sizes : {std::vector{1}, std::vector(40, 1), {30, 3, 70, 1, 33, 2, 9}}) {
    check_adapt(device(), {.slice_sizes = sizes});
  }
}

TEST_P(Ops, AdaptTakesAnyRankAndParts) {
  for (const int rank : {8, 16, 24, 64, 136}) {
    check_adapt(device(), {{2, 1, 3}, 8, rank, {8}});
    check_adapt(device(), {{2, 1, 3}, 136, rank, {264, 528}});
    check_adapt(device(), {{2, 1, 3}, 328, rank, {520, 592, 664}});
  }
  check_adapt(device(), {{1, 1, 1}, 4104});
}

TEST_P(GpuOps, LargeAdaptUpdatesQkv) {
  check_adapt(device(), {std::vector(9, 1), 4096, 16, {4096, 5120, 6144}});
  check_adapt(device(), {{300, 40, 200, 1, 77}, 584, 40, {264, 336, 408}});
}

}  // namespace
}  // namespace tessera::conformance
