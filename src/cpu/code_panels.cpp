#include "cpu/code_panels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/format.h"

namespace tessera::cpu {
namespace {

// Rows that share cache lines go to one thread.
constexpr int rows_per_task = 32;

// Calls `visit(first, end)` for runs that cover the rows.
template <class Visit>
void for_each_run(ThreadPool& pool, int32_t num_rows, const Visit& visit) {
  pool.run(ceil_div(num_rows, rows_per_task), [&](int64_t task, int) {
    const auto first = static_cast<int32_t>(task * rows_per_task);
    visit(first, std::min(first + rows_per_task, num_rows));
  });
}

}  // namespace

CodePanels::CodePanels(const Weight& weight, const Packing& packing) : weight_(weight), packing_(packing) {
  const Quantization& how = weight.quantization;
  const int num_blocks = ceil_div(weight.num_inputs, block_inputs);
  blocks_per_group_ = how.group_size == 0 ? num_blocks : how.group_size / block_inputs;
  block_bytes_ = 2 * packing.lanes * block_inputs / (how.codes == Codes::int4 ? 2 : 1);
  head_bytes_ = 2 * packing.lanes * (how.zero_points && how.codes != Codes::int4 ? 6 : 4);
  panel_bytes_ = int64_t{head_bytes_} * how.num_groups(weight.num_inputs) + int64_t{block_bytes_} * num_blocks;
}

void CodePanels::write(int32_t row, const uint8_t* codes, const float* scales, const int8_t* zero_points) const {
  const Codes kind = weight_.quantization.codes;
  const int lanes = packing_.lanes;
  const auto [index, vector, lane] = Panels(weight_, packing_).place(row);
  const int slot = 4 * (vector * lanes + lane);
  const int num_inputs = weight_.num_inputs;
  const uint32_t offset = kind == Codes::int8 ? 0x80808080 : 0;
  std::byte* to = panel(index);
  for (int first = 0, group_end = 0; first < num_inputs; first += block_inputs) {
    if (first == group_end) {
      group_end += blocks_per_group() * block_inputs;
      const int zero = weight_.quantization.zero_points ? *zero_points : kind == Codes::int4 ? 8 : 0;
      const bool is_zero = std::all_of(codes + first, codes + std::min(group_end, num_inputs),
                                       [&](uint8_t code) { return code == static_cast<uint8_t>(zero); });
      // Products take the zero point off a group's sum in floats, so a group of zeros needs a scale of 0 to give
      // exactly 0. A scale that is not finite stays so.
      const float value = *scales++ * (is_zero ? 0.f : 1.f);
      auto scale = std::bit_cast<uint32_t>(value);
      if (weight_.quantization.zero_points && kind == Codes::int4) {
        scale = ((scale + (std::abs(value) < 0x1p127f ? 8 : 0)) & ~15u) | *zero_points++;
      } else if (weight_.quantization.zero_points) {
        const auto zero_point = static_cast<int16_t>(*zero_points++ + 128);
        std::memcpy(to + 8 * lanes + 4 * lane + 2 * vector, &zero_point, sizeof zero_point);
      }
      std::memcpy(to + slot, &scale, sizeof scale);
      to += head_bytes_;
    }
    uint32_t fours[block_inputs / 4] = {};
    if (first + block_inputs <= num_inputs) {
      std::memcpy(fours, codes + first, block_inputs);  // a constant size needs no call
    } else {
      std::memcpy(fours, codes + first, num_inputs - first);
    }
    for (int i = 0; i < block_inputs / 4; ++i, to += 8 * lanes) {
      uint32_t step = fours[i] ^ offset;
      if (kind == Codes::int4) step |= fours[++i] << 4;
      std::memcpy(to + slot, &step, sizeof step);
    }
  }
}

void CodePanels::pack_codes(ThreadPool& pool, int32_t first_row, const HostCodes& rows) const {
  const int64_t num_groups = weight_.quantization.num_groups(weight_.num_inputs);
  for_each_run(pool, rows.num_rows, [&](int32_t first, int32_t end) {
    for (int32_t row = first; row < end; ++row) {
      write(first_row + row, rows.codes + int64_t{row} * weight_.num_inputs, rows.scales + row * num_groups,
            weight_.quantization.zero_points ? rows.zero_points + row * num_groups : nullptr);
    }
  });
}

template <class Fill>
void CodePanels::round_rows(ThreadPool& pool, int32_t first_row, int32_t num_rows, const Fill& fill) const {
  for_each_run(pool, num_rows, [&](int32_t first, int32_t end) {
    std::vector<float> values(weight_.num_inputs);
    std::vector<uint8_t> codes(weight_.num_inputs);
    std::vector<float> scales(weight_.quantization.num_groups(weight_.num_inputs));
    std::vector<int8_t> zero_points(scales.size());
    for (int32_t row = first; row < end; ++row) {
      fill(row, values.data());
      packing_.round_row(weight_.quantization, values.data(), weight_.num_inputs, codes.data(), scales.data(),
                         zero_points.data());
      write(first_row + row, codes.data(), scales.data(), zero_points.data());
    }
  });
}

void CodePanels::pack_rows(ThreadPool& pool, int32_t first_row, const HostRows& rows) const {
  round_rows(pool, first_row, rows.num_rows,
             [&](int32_t row, float* values) { packing_.read(rows, row, 0, weight_.num_inputs, values); });
}

void CodePanels::randomize(ThreadPool& pool, uint64_t seed, float deviation) const {
  round_rows(pool, 0, weight_.num_experts * weight_.num_outputs, [&](int32_t row, float* values) {
    packing_.random_row(seed, row, 0, weight_.num_inputs, deviation, values);
  });
}

void CodePanels::add_row(int32_t row, float scale, float* out) const {
  const int lanes = packing_.lanes;
  const auto [index, vector, lane] = Panels(weight_, packing_).place(row);
  const std::byte* start = panel(index) + 4 * (vector * lanes + lane);
  for (int first = 0; first < weight_.num_inputs; first += block_inputs) {
    float group_scale = 0;
    std::memcpy(&group_scale, start + group_offset(first / block_inputs), sizeof group_scale);
    const std::byte* codes = start + block_offset(first / block_inputs);
    for (int i = 0; i < std::min(block_inputs, weight_.num_inputs - first); ++i) {
      const int code = std::to_integer<int>(codes[i / 4 * 8 * lanes + i % 4]) - 128;
      out[first + i] += scale * (static_cast<float>(code) * group_scale);
    }
  }
}

void check_supported(const Quantization& how) {
  if (how.group_size < 0 || how.group_size % block_inputs != 0) {
    fail("the weights are quantized in groups of {}, but a group must be a whole row or a multiple of {}",
         how.group_size, block_inputs);
  }
  const bool supported = how.input == InputCodes::int8
                             ? how.codes == Codes::int8 && how.group_size == 0 && !how.zero_points
                             : how.codes != Codes::fp8 || !how.zero_points;
  if (!supported) {
    fail(
        "int8 activations need int8 weights with one scale a row, and neither those nor FP8 weights may have zero "
        "points. Use a checkpoint that is quantized otherwise.");
  }
}

}  // namespace tessera::cpu
