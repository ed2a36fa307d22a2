// The tensors of a checkpoint's safetensors files, mapped into memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace tessera {

struct StoredTensor {
  std::string dtype_name;      // as the file spells it: "BF16", "U8"
  std::optional<DType> dtype;  // empty for a type that plain weights cannot have
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;  // of any alignment
};

// "[2, 3]"
std::string format_shape(const std::vector<int64_t>& shape);

class Safetensors {
 public:
  using Table = std::map<std::string, StoredTensor, std::less<>>;

  // Maps model.safetensors, or else the shards that model.safetensors.index.json names, and checks every header.
  explicit Safetensors(const std::filesystem::path& folder);
  static Safetensors from_file(const std::filesystem::path& file);

  const Table& tensors() const { return tensors_; }

  // Takes some of a tensor's bytes out of the process's memory. They stay readable, from the file.
  static void release(std::span<const std::byte> bytes);

 private:
  Safetensors() = default;
  void add_file(const std::filesystem::path& path);

  std::vector<std::shared_ptr<const std::byte>> mappings_;
  Table tensors_;
};

inline constexpr const char* single_weights_file = "model.safetensors";
inline constexpr const char* shard_index_file = "model.safetensors.index.json";

// The distinct files that a shard index names. Each is a relative path that stays within the index's folder.
std::vector<std::string> read_shard_names(const std::filesystem::path& index);

}  // namespace tessera
