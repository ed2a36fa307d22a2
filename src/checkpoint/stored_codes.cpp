// With R rows, K inputs, G groups and P codes in each little-endian 32-bit word, lowest bits first:
//
//   storage  codes                      scales              zero points
//   bytes    weight [R, K], signed      weight_scale [R, G] weight_zero_point [R, G], signed
//   packed   weight_packed [R, K / P]   weight_scale [R, G] weight_zero_point [R / P, G]
//   gptq     qweight [K / P, R]         scales [G, R]       qzeros [G, R / P], each 1 too low in the first version
//   awq      qweight [K, R / 8]         scales [G, R]       qzeros [G, R / 8]
//
// Packed values are unsigned. An AWQ word holds its eight rows in the order 0 2 4 6 1 3 5 7.
#include "checkpoint/stored_codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/format.h"

namespace tessera {
namespace {

constexpr std::string_view advice = "Check that config.json belongs with these weights.";

uint32_t word_at(const StoredTensor& tensor, int64_t index) {
  uint32_t word = 0;
  std::memcpy(&word, tensor.bytes.data() + 4 * index, 4);
  return word;
}

int32_t awq_shift(int32_t row) { return row % 8 / 2 * 4 + row % 2 * 16; }

// Writes a word's first `count` codes, a byte each. 8-bit ones become signed.
void unpack_word(uint32_t word, int32_t bits, uint8_t* to, int32_t count) {
  uint64_t codes = word ^ (bits == 8 ? 0x80808080 : 0);
  if (bits == 4) {
    codes = (codes | codes << 16) & 0x0000ffff0000ffff;
    codes = (codes | codes << 8) & 0x00ff00ff00ff00ff;
    codes = (codes | codes << 4) & 0x0f0f0f0f0f0f0f0f;
  }
  // Constant sizes make single stores.
  if (count == 8) {
    std::memcpy(to, &codes, 8);
  } else if (count == 4) {
    std::memcpy(to, &codes, 4);
  } else {
    std::memcpy(to, &codes, count);
  }
}

}  // namespace

float read_scale(const StoredTensor& tensor, std::string_view source, std::string_view name) {
  float scale = 0;
  if (tensor.dtype && std::ssize(tensor.bytes) == size_of(*tensor.dtype)) {
    convert(tensor.bytes.data(), *tensor.dtype, &scale, DType::fp32, 1);
  }
  if (!std::isnormal(scale) || scale < 0) {
    fail("{} stores {}, which must be one positive number, as something else. Quantize the model again.", source, name);
  }
  return scale;
}

bool is_all_zero(const StoredTensor& tensor) {
  return std::ranges::all_of(tensor.bytes, [](std::byte each) { return each == std::byte{0}; });
}

StoredCodes::StoredCodes(const TensorFinder& find, std::string source, std::string module, const ModuleFormat& format,
                         int32_t num_rows, int32_t num_inputs)
    : source_(std::move(source)),
      module_(std::move(module)),
      format_(format),
      num_rows_(num_rows),
      num_inputs_(num_inputs),
      num_groups_(format.quantization.num_groups(num_inputs)),
      bits_(format.quantization.codes == Codes::int4 ? 4 : 8) {
  if (format_.scale_rows == 0) format_.scale_rows = num_rows;
  if (is_row_major()) {
    find_by_rows(find);
  } else {
    find_by_columns(find);
  }
  read_input_order(find);
  read_input_scale(find);
}

void StoredCodes::refuse(std::string_view complaint) const {
  fail("{} stores {} {}. {}", source_, module_, complaint, advice);
}

const StoredTensor& StoredCodes::require(const TensorFinder& find, std::string_view suffix) const {
  const StoredTensor* tensor = find(format_text("{}.{}", module_, suffix));
  if (tensor == nullptr) {
    fail("{} lacks the tensor {}.{}, though its settings say that this module is quantized. {}", source_, module_,
         suffix, advice);
  }
  return *tensor;
}

// An empty `dtype_name` stands for any float type.
void StoredCodes::check(const StoredTensor& tensor, std::string_view suffix, std::string_view dtype_name,
                        const std::vector<int64_t>& shape) const {
  if (dtype_name.empty() ? !tensor.dtype : tensor.dtype_name != dtype_name) {
    fail("{} stores {}.{} as {:?}, but its settings imply {}. {}", source_, module_, suffix, tensor.dtype_name,
         dtype_name.empty() ? "BF16, F16 or F32" : dtype_name, advice);
  }
  // Makers differ in whether they keep dimensions of 1.
  const auto squeeze = [](std::vector<int64_t> sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  if (squeeze(tensor.shape) != squeeze(shape)) {
    fail("{} stores {}.{} with shape {}, but config.json implies {}. {}", source_, module_, suffix,
         format_shape(tensor.shape), format_shape(shape), advice);
  }
}

void StoredCodes::find_by_rows(const TensorFinder& find) {
  const int32_t per_word = 32 / bits_;
  if (format_.storage == Storage::packed) {
    codes_ = &require(find, "weight_packed");
    check(*codes_, "weight_packed", "I32", {num_rows_, ceil_div(num_inputs_, per_word)});
    find(module_ + ".weight_shape");
  } else {
    codes_ = &require(find, "weight");
    check(*codes_, "weight", format_.quantization.codes == Codes::fp8 ? "F8_E4M3" : "I8", {num_rows_, num_inputs_});
  }
  // The second name is misleading: it too multiplies the codes.
  const char* scale_name = find(module_ + ".weight_scale_inv") != nullptr ? "weight_scale_inv" : "weight_scale";
  const int32_t num_scale_rows = ceil_div(num_rows_, format_.scale_rows);
  scales_ = &require(find, scale_name);
  check(*scales_, scale_name, "", {num_scale_rows, num_groups_});

  if (format_.quantization.zero_points) {
    zero_points_ = &require(find, "weight_zero_point");
    const bool is_packed = zero_points_->dtype_name == "I32";
    check(*zero_points_, "weight_zero_point", is_packed ? "I32" : "I8",
          {ceil_div(num_scale_rows, is_packed ? per_word : 1), num_groups_});
  } else if (const StoredTensor* zeros = find(module_ + ".weight_zero_point"); zeros && !is_all_zero(*zeros)) {
    refuse("with zero points, though its settings say that it is symmetric");
  }
}

void StoredCodes::find_by_columns(const TensorFinder& find) {
  const int32_t per_word = 32 / bits_;
  const int32_t row_words = ceil_div(num_rows_, per_word);
  codes_ = &require(find, "qweight");
  if (format_.storage == Storage::awq) {
    check(*codes_, "qweight", "I32", {num_inputs_, row_words});
  } else {
    check(*codes_, "qweight", "I32", {ceil_div(num_inputs_, per_word), num_rows_});
  }
  scales_ = &require(find, "scales");
  check(*scales_, "scales", "", {num_groups_, num_rows_});
  zero_points_ = &require(find, "qzeros");
  check(*zero_points_, "qzeros", "I32", {num_groups_, row_words});
}

void StoredCodes::read_input_order(const TensorFinder& find) {
  const int32_t group_size = format_.quantization.group_size == 0 ? num_inputs_ : format_.quantization.group_size;
  if (format_.ordered) {
    input_order_.resize(num_inputs_);
    std::iota(input_order_.begin(), input_order_.end(), 0);
  }
  const char* name = is_row_major() ? "weight_g_idx" : "g_idx";
  const StoredTensor* tensor = format_.ordered ? &require(find, name) : find(format_text("{}.{}", module_, name));
  if (tensor == nullptr) return;
  check(*tensor, name, "I32", {num_inputs_});
  std::vector<int32_t> groups(num_inputs_);
  std::memcpy(groups.data(), tensor->bytes.data(), tensor->bytes.size());
  if (std::ranges::count(groups, -1) == num_inputs_) return;  // compressed-tensors' mark for "never reordered"

  std::ranges::stable_sort(input_order_, {}, [&](int32_t column) { return groups[column]; });
  for (int32_t column = 0; column < num_inputs_; ++column) {
    if (groups[format_.ordered ? input_order_[column] : column] != column / group_size) {
      refuse(format_.ordered ? format_text("with a {} that does not put {} inputs in each group", name, group_size)
                             : format_text("with a {} that reorders its inputs, though its settings do not", name));
    }
  }
}

void StoredCodes::read_input_scale(const TensorFinder& find) {
  if (!format_.static_inputs) return;
  const char* name = find(module_ + ".activation_scale") != nullptr ? "activation_scale" : "input_scale";
  input_scale_ = read_scale(require(find, name), source_, format_text("{}.{}", module_, name));
  if (const StoredTensor* zero = find(module_ + ".input_zero_point"); zero != nullptr && !is_all_zero(*zero)) {
    refuse("with a zero point for its inputs, though its settings say that they are symmetric");
  }
}

// Returns whether the codes are all in range.
bool StoredCodes::read_codes(int32_t first_row, int32_t num_rows, ColumnRange columns, uint8_t* to) const {
  const int64_t num_inputs = num_inputs_;
  if (format_.storage == Storage::bytes) {
    uint8_t all = 0;
    for (int64_t row = 0; row < num_rows; ++row) {
      const std::span codes(to + row * num_inputs + columns.begin, columns.end - columns.begin);
      std::memcpy(codes.data(), &codes_->bytes[(first_row + row) * num_inputs + columns.begin], codes.size());
      if (bits_ == 8) continue;
      for (uint8_t& code : codes) all |= code += 8;
    }
    return all < 16;
  }
  if (format_.storage == Storage::awq) {
    // A few inputs at a time, so that both sides stay in the cache.
    constexpr int32_t tile = 32;
    const int64_t row_words = ceil_div(num_rows_, 8);
    for (int32_t first = columns.begin; first < columns.end; first += tile) {
      const int32_t count = std::min(tile, columns.end - first);
      uint32_t words[tile] = {};
      for (int32_t row = first_row; row < first_row + num_rows; ++row) {
        if (row == first_row || row % 8 == 0) {
          for (int32_t i = 0; i < count; ++i) words[i] = word_at(*codes_, (first + i) * row_words + row / 8);
        }
        uint8_t codes[tile];
        for (int32_t i = 0; i < tile; ++i) codes[i] = words[i] >> awq_shift(row) & 15;
        std::memcpy(to + (row - first_row) * num_inputs + first, codes, count);
      }
    }
    return true;
  }
  const int32_t per_word = 32 / bits_;
  const int32_t num_words = ceil_div(num_inputs_, per_word);
  const int64_t row_stride = is_row_major() ? num_words : 1;
  const int64_t word_stride = is_row_major() ? 1 : num_rows_;
  const int32_t tile = is_row_major() ? num_words : 8;
  const int32_t end_word = ceil_div(columns.end, per_word);
  for (int32_t first = columns.begin / per_word; first < end_word; first += tile) {
    for (int32_t row = 0; row < num_rows; ++row) {
      for (int32_t word = first; word < std::min(first + tile, end_word); ++word) {
        unpack_word(word_at(*codes_, (first_row + row) * row_stride + word * word_stride), bits_,
                    to + row * num_inputs + word * per_word, std::min(per_word, num_inputs_ - word * per_word));
      }
    }
  }
  return true;
}

// In the codes' own terms: from 0 to 15, or signed. `row` counts rows of scales.
int32_t StoredCodes::zero_point(int32_t row, int32_t group) const {
  if (zero_points_->dtype_name == "I8") {
    return static_cast<int8_t>(zero_points_->bytes[int64_t{row} * num_groups_ + group]) + (bits_ == 4 ? 8 : 0);
  }
  const int32_t per_word = 32 / bits_;
  uint32_t word =
      word_at(*zero_points_, is_row_major() ? int64_t{row / per_word} * num_groups_ + group
                                            : int64_t{group} * ceil_div(num_rows_, per_word) + row / per_word);
  // The ones were subtracted from the whole word, so a zero point of 0 borrowed from its neighbour.
  if (format_.storage == Storage::gptq) word += bits_ == 4 ? 0x11111111 : 0x01010101;
  word >>= format_.storage == Storage::awq ? awq_shift(row) : row % per_word * bits_;
  return bits_ == 4 ? static_cast<int32_t>(word & 15) : static_cast<int32_t>(word & 255) - 128;
}

std::string_view StoredCodes::read(int32_t first_row, int32_t num_rows, const CodeRows& to, ColumnRange columns) const {
  if (format_.ordered) columns = {};  // the wanted ones are stored anywhere
  columns.end = std::min(columns.end, num_inputs_);
  if (!read_codes(first_row, num_rows, columns, to.codes)) return "with codes that do not fit in 4 bits";
  std::vector<uint8_t> stored(input_order_.size());
  for (int32_t row = 0; row < num_rows && format_.ordered; ++row) {
    uint8_t* codes = to.codes + int64_t{row} * num_inputs_;
    std::copy_n(codes, num_inputs_, stored.begin());
    std::ranges::transform(input_order_, codes, [from = stored.data()](int32_t column) { return from[column]; });
  }

  const DType dtype = *scales_->dtype;
  for (int32_t row = 0; row < num_rows; ++row) {
    const int32_t scale_row = (first_row + row) / format_.scale_rows;
    for (int32_t group = 0; group < num_groups_; ++group) {
      const int64_t index = int64_t{row} * num_groups_ + group;
      const int64_t from =
          is_row_major() ? int64_t{scale_row} * num_groups_ + group : int64_t{group} * num_rows_ + scale_row;
      convert(&scales_->bytes[from * size_of(dtype)], dtype, &to.scales[index], DType::fp32, 1);
      if (!std::isfinite(to.scales[index])) return "with a scale that is not a finite number";
      if (zero_points_ == nullptr) continue;
      const int32_t zero = zero_point(scale_row, group);
      if (format_.quantization.zero_points) {
        if (bits_ == 4 && (zero < 0 || zero > 15)) return "with zero points that do not fit in 4 bits";
        to.zero_points[index] = static_cast<int8_t>(zero);
      } else if (zero != (bits_ == 4 ? 8 : 0)) {
        return "with zero points that do not suit its sym and checkpoint_format settings";
      }
    }
  }
  return {};
}

}  // namespace tessera
