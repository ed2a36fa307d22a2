#include "model/row_loader.h"

#include <algorithm>

#include "base/portable.h"
#include "cpu/machine.h"

namespace tessera {
namespace {

constexpr int32_t rows_per_task = 64;
constexpr int max_unpacking_threads = 16;

// Calls `visit` with runs of at most a chunk that cover the slot's.
void for_each_chunk(const MatrixSlot& slot, int64_t row_bytes, const std::function<void(const RowRun&)>& visit) {
  const int32_t step = rows_per_chunk(row_bytes);
  for (const RowRun& run : slot.runs) {
    for (int32_t done = 0; done < run.count; done += step) {
      visit({run.stored_row + done, run.row + done, std::min(step, run.count - done)});
    }
  }
}

// Each of the shard's groups lies within one stored group, whose scale it takes.
void cut_row(const MatrixSlot& slot, const CodeRows& from, const CodeRows& to) {
  const Weight& weight = slot.weight;
  const int32_t stored_size = slot.stored_quantization.group_size;
  std::copy_n(from.codes + slot.first_input, weight.num_inputs, to.codes);
  for (int32_t group = 0; group < weight.quantization.num_groups(weight.num_inputs); ++group) {
    const int32_t column = slot.first_input + group * weight.quantization.group_size;
    const int32_t stored = stored_size == 0 ? 0 : column / stored_size;
    to.scales[group] = from.scales[stored];
    to.zero_points[group] = from.zero_points[stored];
  }
}

void round_row(std::span<const float> row, const Quantization& how, const CodeRows& to) {
  const size_t size = how.group_size == 0 ? row.size() : how.group_size;
  for (size_t first = 0; first < row.size(); first += size) {
    const std::span<const float> group = row.subspan(first, std::min(size, row.size() - first));
    ValueRange range;
    for (const float value : group) range.include(value);
    const GroupScale scale = nearest_scale(how, range.low, range.high);
    to.scales[first / size] = scale.scale;
    to.zero_points[first / size] = static_cast<int8_t>(scale.zero_point);
    std::ranges::transform(group, to.codes + first, [&](float value) { return nearest_code(how.codes, scale, value); });
  }
}

}  // namespace

int32_t rows_per_chunk(int64_t row_bytes) {
  return static_cast<int32_t>(round_up(ceil_div(chunk_bytes, row_bytes), rows_per_task));
}

bool rounds_across_shards(const MatrixSlot& slot) {
  const Quantization& how = slot.weight.quantization;
  if (how.codes == Codes::none || slot.weight.num_inputs == slot.num_inputs) return false;
  return how.group_size == 0 ? how.input == InputCodes::none : how != slot.stored_quantization;
}

RowLoader::RowLoader(Backend& backend)
    : backend_(backend), pool_(std::min(cpu::usable_cores(), max_unpacking_threads)) {}

void RowLoader::load_codes(const StoredCodes& stored, const MatrixSlot& slot) {
  // Modules that are joined read the same inputs, so they round and order them alike.
  if (slot.weight.quantization.input != InputCodes::none) {
    slot.projection->input_scale = std::max(slot.projection->input_scale, stored.input_scale());
  }
  set_input_order(stored, slot);

  const size_t row_bytes = stored.bytes().size() / slot.num_rows;
  for_each_chunk(slot, slot.num_inputs, [&](const RowRun& rows) {
    std::vector<std::string_view> complaints(ceil_div(rows.count, rows_per_task));
    pack_codes(slot, rows, [&](int32_t first_row, int32_t num_rows, const CodeRows& to) {
      complaints[(first_row - rows.stored_row) / rows_per_task] =
          stored.read(first_row, num_rows, to, {slot.first_input, slot.first_input + slot.weight.num_inputs});
    });
    for (const std::string_view complaint : complaints) {
      if (!complaint.empty()) stored.refuse(complaint);
    }
    if (stored.is_row_major()) {
      Safetensors::release(stored.bytes().subspan(rows.stored_row * row_bytes, rows.count * row_bytes));
    }
  });
}

void RowLoader::load_elements(const Elements& elements, const MatrixSlot& slot) {
  const int32_t num_inputs = slot.weight.num_inputs;
  for_each_chunk(slot, slot.num_inputs * int64_t{sizeof(float)}, [&](const RowRun& rows) {
    if (rounds_across_shards(slot)) {
      const Quantization& how = slot.stored_quantization;
      const int64_t num_groups = how.num_groups(slot.num_inputs);
      return pack_codes(slot, rows, [&](int32_t first_row, int32_t num_rows, const CodeRows& to) {
        std::vector<float> values(slot.num_inputs);
        for (int64_t row = 0; row < num_rows; ++row) {
          elements(first_row + row, 0, slot.num_inputs, values.data());
          round_row(
              values, how,
              {to.codes + row * slot.num_inputs, to.scales + row * num_groups, to.zero_points + row * num_groups});
        }
      });
    }
    elements_.resize(std::max<size_t>(elements_.size(), int64_t{rows.count} * num_inputs));
    for_each_task(rows.count, [&](int32_t first, int32_t count) {
      for (int64_t row = first; row < first + count; ++row) {
        elements(rows.stored_row + row, slot.first_input, num_inputs, &elements_[row * num_inputs]);
      }
    });
    backend_.pack_rows(slot.weight, rows.row, {elements_.data(), DType::fp32, rows.count, num_inputs});
  });
}

// A shard takes consecutive places of the order, which may name any of the whole projection's inputs.
void RowLoader::set_input_order(const StoredCodes& stored, const MatrixSlot& slot) {
  if (slot.projection != projection_) {
    projection_ = slot.projection;
    input_order_ = stored.input_order();
    if (input_order_.empty()) return;
    backend_.upload(slot.projection->input_order, &input_order_[slot.first_input],
                    slot.weight.num_inputs * int64_t{sizeof(int32_t)});
  } else if (stored.input_order() != input_order_) {
    stored.refuse("with another act-order than the modules that share its inputs, which is not supported");
  }
}

// `read` gives stored rows in the stored format.
void RowLoader::pack_codes(const MatrixSlot& slot, const RowRun& rows,
                           const std::function<void(int32_t, int32_t, const CodeRows&)>& read) {
  const Weight& weight = slot.weight;
  const bool is_cut = weight.num_inputs != slot.num_inputs;
  stored_.reserve(rows.count, slot.num_inputs, slot.stored_quantization);
  if (is_cut) shard_.reserve(rows.count, weight.num_inputs, weight.quantization);
  for_each_task(rows.count, [&](int32_t first, int32_t count) {
    read(rows.stored_row + first, count, stored_.from_row(first, slot.num_inputs, slot.stored_quantization));
    for (int32_t row = first; is_cut && row < first + count; ++row) {
      cut_row(slot, stored_.from_row(row, slot.num_inputs, slot.stored_quantization),
              shard_.from_row(row, weight.num_inputs, weight.quantization));
    }
  });
  const Room& room = is_cut ? shard_ : stored_;
  backend_.pack_codes(weight, rows.row,
                      {room.codes.data(), room.scales.data(),
                       weight.quantization.zero_points ? room.zero_points.data() : nullptr, rows.count});
}

void RowLoader::for_each_task(int32_t num_rows, const std::function<void(int32_t, int32_t)>& task) {
  pool_.run(ceil_div(num_rows, rows_per_task), [&](int64_t index, int) {
    const auto first = static_cast<int32_t>(index * rows_per_task);
    task(first, std::min(rows_per_task, num_rows - first));
  });
}

void RowLoader::Room::reserve(int64_t num_rows, int32_t num_inputs, const Quantization& how) {
  codes.resize(std::max<size_t>(codes.size(), num_rows * num_inputs));
  scales.resize(num_rows * how.num_groups(num_inputs));
  zero_points.resize(scales.size());
}

CodeRows RowLoader::Room::from_row(int64_t row, int32_t num_inputs, const Quantization& how) {
  const int64_t first_group = row * how.num_groups(num_inputs);
  return {&codes[row * num_inputs], &scales[first_group], &zero_points[first_group]};
}

}  // namespace tessera
