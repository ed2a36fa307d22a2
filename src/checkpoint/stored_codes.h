// Reads one module's quantized weight, however its maker packed it, as the rows that a back end takes.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/quantization_plan.h"
#include "checkpoint/safetensors.h"

namespace tessera {

// Gives the tensor of that name, or null.
using TensorFinder = std::function<const StoredTensor*(const std::string& name)>;

// Room for some rows, laid out as HostCodes.
struct CodeRows {
  uint8_t* codes = nullptr;
  float* scales = nullptr;
  int8_t* zero_points = nullptr;
};

struct ColumnRange {
  int32_t begin = 0;
  int32_t end = std::numeric_limits<int32_t>::max();
};

class StoredCodes {
 public:
  // Asks `find` for every tensor that belongs to the weight. Throws an Error that names one that is missing or
  // misshapen; `source` names the checkpoint in it.
  StoredCodes(const TensorFinder& find, std::string source, std::string module, const ModuleFormat& format,
              int32_t num_rows, int32_t num_inputs);

  // The tensor that holds the codes.
  std::span<const std::byte> bytes() const { return codes_->bytes; }
  // Whether each row's codes lie together in it.
  bool is_row_major() const { return format_.storage == Storage::bytes || format_.storage == Storage::packed; }

  // 0 if each token gets its own.
  float input_scale() const { return input_scale_; }

  // As Linear's: the stored column that each column of `read` comes from. Empty unless the format is `ordered`.
  const std::vector<int32_t>& input_order() const { return input_order_; }

  // Any number of threads may read at once. Returns what is wrong with the values, or nothing, for `refuse`. Rows
  // keep their whole width, but codes outside `columns` may be left as they were.
  std::string_view read(int32_t first_row, int32_t num_rows, const CodeRows& to, ColumnRange columns = {}) const;

  // Throws "<source> stores <module> <complaint>."
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  const StoredTensor& require(const TensorFinder& find, std::string_view suffix) const;
  void check(const StoredTensor& tensor, std::string_view suffix, std::string_view dtype_name,
             const std::vector<int64_t>& shape) const;
  void find_by_rows(const TensorFinder& find);
  void find_by_columns(const TensorFinder& find);
  void read_input_order(const TensorFinder& find);
  void read_input_scale(const TensorFinder& find);

  bool read_codes(int32_t first_row, int32_t num_rows, ColumnRange columns, uint8_t* to) const;
  int32_t zero_point(int32_t row, int32_t group) const;

  std::string source_;
  std::string module_;
  ModuleFormat format_;
  int32_t num_rows_;
  int32_t num_inputs_;
  int32_t num_groups_;
  int32_t bits_;
  const StoredTensor* codes_ = nullptr;
  const StoredTensor* scales_ = nullptr;
  const StoredTensor* zero_points_ = nullptr;  // optional
  float input_scale_ = 0;
  std::vector<int32_t> input_order_;
};

// The value of a tensor that must hold one positive number. Throws an Error that names it otherwise.
float read_scale(const StoredTensor& tensor, std::string_view source, std::string_view name);

bool is_all_zero(const StoredTensor& tensor);

}  // namespace tessera
