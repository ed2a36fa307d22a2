// Writes a checkpoint in the format of compressed-tensors. It gets its name only once it is whole.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "calibrate/rounding.h"
#include "checkpoint/safetensors.h"

namespace tessera {

// What config.json will say.
struct WrittenFormat {
  Quantization quantization;
  bool static_inputs = false;
  bool kv_scales = false;
  std::vector<std::string> ignored;  // the modules that stay plain
};

// Throws an Error if anything has that name.
void refuse_existing(const std::filesystem::path& folder);

class CheckpointWriter {
 public:
  // Works in a new folder beside `folder`. Throws an Error if `folder` exists.
  CheckpointWriter(const std::filesystem::path& folder, WrittenFormat format);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  // Removes what an unfinished one has written.
  ~CheckpointWriter();

  // The tensor's bytes must stay until `finish`.
  void add_copy(std::string name, const StoredTensor& tensor);
  void add_floats(std::string name, std::vector<int64_t> shape, DType dtype, std::span<const float> values);
  void add_codes(const std::string& module, const RoundedWeight& weight, int32_t num_inputs, DType dtype);

  // Adds the source's config.json, amended, and those of its other files that are not weights.
  void finish(const std::filesystem::path& source);

 private:
  struct Entry {
    std::string name;
    StoredTensor tensor;
    std::vector<std::byte> owned;  // the tensor's bytes, unless they are a copy
  };

  void add(Entry entry);
  void add_owned(std::string name, std::string dtype_name, std::vector<int64_t> shape,
                 std::span<const std::byte> bytes);
  void write_shard();

  std::filesystem::path folder_;
  std::filesystem::path partial_;  // empty once finished
  WrittenFormat format_;
  std::vector<Entry> pending_;
  int64_t pending_bytes_ = 0;
  int64_t total_bytes_ = 0;
  std::vector<std::vector<std::string>> shards_;  // the names in each that is written
};

}  // namespace tessera
