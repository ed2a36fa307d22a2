#include "checkpoint/safetensors.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include "base/files.h"
#include "base/format.h"
#include "base/json.h"
#include "checkpoint/descriptor.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A file is the header's size as 8 little-endian bytes, the header's JSON, and the tensors end to end.
constexpr uint64_t size_field_bytes = 8;
constexpr uint64_t max_header_bytes = 100'000'000;  // the format's own limit

struct Entry {
  std::string name;
  StoredTensor tensor;  // without its bytes
  uint64_t begin = 0;   // in bytes from the end of the header
  uint64_t end = 0;
};

[[noreturn]] void fail_corrupt(const fs::path& path, std::string_view reason) {
  fail("{} is corrupt: {}. Download it again.", path.string(), reason);
}

[[noreturn]] void fail_truncated(const fs::path& path, uint64_t bytes, uint64_t described_bytes) {
  fail("{} ends at {}, but its header describes {} more. Download it again.", path.string(), format_bytes(bytes),
       format_bytes(described_bytes - bytes));
}

[[noreturn]] void fail_no_weights(const fs::path& folder) {
  for (const char* name : {single_weights_file, shard_index_file}) refuse_broken_link(folder / name);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const fs::path extension = entry.path().extension();
    if (extension == ".bin" || extension == ".gguf" || extension == ".pth" || extension == ".safetensors") {
      fail("{} has {}, but weights must be in {} or in shards listed by {}. Use the model as transformers saves it.",
           folder.string(), entry.path().filename().string(), single_weights_file, shard_index_file);
    }
  }
  fail("{} has neither {} nor {}. Use a model with safetensors weights, or --random-weights.", folder.string(),
       single_weights_file, shard_index_file);
}

std::optional<DType> parse_dtype(std::string_view name) {
  if (name == "F32") return DType::fp32;
  if (name == "BF16") return DType::bf16;
  if (name == "F16") return DType::fp16;
  return {};
}

// 0 for a type that nothing reads.
int64_t size_of_codes(std::string_view name) { return name == "I32" ? 4 : name == "I8" || name == "F8_E4M3" ? 1 : 0; }

// Bounded far below 2^63, so that sums of a few cannot overflow.
std::optional<std::vector<int64_t>> parse_sizes(const SortedJson& description, const char* key) {
  const auto list = description.find(key);
  if (list == description.end() || !list->is_array()) return {};
  std::vector<int64_t> sizes;
  for (const SortedJson& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() >> 60 != 0) return {};
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

Entry parse_entry(const fs::path& path, const std::string& name, const SortedJson& description) {
  const auto dtype = description.find("dtype");
  const auto shape = parse_sizes(description, "shape");
  const auto offsets = parse_sizes(description, "data_offsets");
  if (dtype == description.end() || !dtype->is_string()) fail_corrupt(path, format_text("{:?} has no dtype", name));
  if (!shape) fail_corrupt(path, format_text("{:?} has no valid shape", name));
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    fail_corrupt(path, format_text("{:?} has no valid data_offsets", name));
  }

  StoredTensor tensor{.dtype_name = dtype->get<std::string>(), .shape = *shape};
  tensor.dtype = parse_dtype(tensor.dtype_name);
  if (int64_t bytes = tensor.dtype ? size_of(*tensor.dtype) : size_of_codes(tensor.dtype_name); bytes > 0) {
    bool overflowed = false;
    for (const int64_t size : tensor.shape) overflowed |= __builtin_mul_overflow(bytes, size, &bytes);
    if (overflowed || bytes != offsets->back() - offsets->front()) {
      fail_corrupt(path, format_text("the shape of {:?} does not match its data_offsets", name));
    }
  }
  return {name, std::move(tensor), static_cast<uint64_t>(offsets->front()), static_cast<uint64_t>(offsets->back())};
}

// In the order of their bytes, which follow one another exactly.
std::vector<Entry> parse_header(const fs::path& path, std::string_view text) {
  SortedJson header;
  try {
    header = parse_sorted_json(text, "its header");
  } catch (const Error& error) {
    fail_corrupt(path, error.what());
  }
  if (!header.is_object()) fail_corrupt(path, "its header is not a JSON object");
  header.erase("__metadata__");

  std::vector<Entry> entries;
  for (const auto& item : header.items()) entries.push_back(parse_entry(path, item.key(), item.value()));
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin < end) fail_corrupt(path, format_text("{:?} overlaps another tensor", entry.name));
    if (entry.begin > end) fail_corrupt(path, format_text("there is a gap before {:?}", entry.name));
    end = entry.end;
  }
  return entries;
}

std::shared_ptr<const std::byte> map_file(const fs::path& path, uint64_t bytes) {
  const Descriptor file(path, O_RDONLY);
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (data == MAP_FAILED) fail_on_file("map", path);
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

std::string format_shape(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += format_text("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

std::vector<std::string> read_shard_names(const fs::path& index) {
  const SortedJson contents = parse_sorted_json(read_text_file(index), index.string());
  const auto weight_map = contents.find("weight_map");
  if (weight_map == contents.end() || !weight_map->is_object() || weight_map->empty()) {
    fail_corrupt(index, "it has no weight_map");
  }
  std::set<std::string> names;
  for (const auto& item : weight_map->items()) {
    if (!item.value().is_string()) fail_corrupt(index, format_text("it names no file for {:?}", item.key()));
    names.insert(item.value().get<std::string>());
  }
  for (const std::string& name : names) {
    const fs::path path = name;
    if (!path.has_filename() || path.is_absolute() || name.find('\0') != std::string::npos ||
        std::find(path.begin(), path.end(), "..") != path.end()) {
      fail("{} names the shard {:?}, which is not a file within its folder", index.string(), name);
    }
  }
  return {names.begin(), names.end()};
}

Safetensors::Safetensors(const fs::path& folder) {
  if (fs::exists(folder / single_weights_file)) {
    add_file(folder / single_weights_file);
    return;
  }
  const fs::path index = folder / shard_index_file;
  if (!fs::exists(index)) fail_no_weights(folder);
  for (const std::string& name : read_shard_names(index)) {
    refuse_broken_link(folder / name);
    std::error_code ignored;
    if (!fs::exists(folder / name, ignored)) {
      fail("{} names the shard {:?}, which is missing. Download it.", index.string(), name);
    }
    add_file(folder / name);
  }
}

Safetensors Safetensors::from_file(const fs::path& file) {
  refuse_broken_link(file);
  Safetensors files;
  files.add_file(file);
  return files;
}

void Safetensors::add_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) fail("{} is not a file", path.string());
  const uint64_t file_bytes = fs::file_size(path);
  if (file_bytes < size_field_bytes) fail_corrupt(path, format_text("it holds only {}", format_bytes(file_bytes)));
  const std::byte* data = mappings_.emplace_back(map_file(path, file_bytes)).get();
  const std::string_view text(reinterpret_cast<const char*>(data), file_bytes);
  if (text.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.", path.string());
  }

  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, data, size_field_bytes);
  if (header_bytes > max_header_bytes) fail_corrupt(path, "it does not begin with a safetensors header");
  const uint64_t data_offset = size_field_bytes + header_bytes;
  if (data_offset > file_bytes) fail_truncated(path, file_bytes, data_offset);

  std::vector<Entry> entries = parse_header(path, text.substr(size_field_bytes, header_bytes));
  const uint64_t described_bytes = data_offset + (entries.empty() ? 0 : entries.back().end);
  if (described_bytes > file_bytes) fail_truncated(path, file_bytes, described_bytes);
  if (described_bytes < file_bytes) {
    fail_corrupt(path, format_text("{} follow its last tensor", format_bytes(file_bytes - described_bytes)));
  }
  for (Entry& entry : entries) {
    entry.tensor.bytes = {data + data_offset + entry.begin, entry.end - entry.begin};
    if (!tensors_.emplace(entry.name, std::move(entry.tensor)).second) {
      fail("{} holds {:?}, and so does another shard. Download the model again.", path.string(), entry.name);
    }
  }
}

void Safetensors::release(std::span<const std::byte> bytes) {
  // Whole pages go, with a neighbour's bytes if they share one: reading those again maps them again.
  const size_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<std::byte*>(bytes.data()) - lead, lead + bytes.size(), MADV_DONTNEED);
}

}  // namespace tessera
