#include "calibrate/checkpoint_writer.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "checkpoint/descriptor.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// A shard waits in memory until it is this large.
constexpr int64_t shard_bytes = 2'000'000'000;

class OutputFile {
 public:
  explicit OutputFile(const fs::path& path) : path_(path), file_(path, O_WRONLY | O_CREAT | O_EXCL) {}

  void append(std::span<const std::byte> bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = write(file_.number(), bytes.data(), bytes.size());
      if (count < 0) fail_on_file("write", path_);
      bytes = bytes.subspan(count);
    }
  }

  void finish() const {
    if (fsync(file_.number()) != 0) fail_on_file("write", path_);
  }

 private:
  fs::path path_;
  Descriptor file_;
};

void write_json(const fs::path& path, const std::string& text) {
  const OutputFile file(path);
  file.append(std::as_bytes(std::span(text)));
  file.finish();
}

// Weight-only INT8 and all INT4 are packed in words; the rest have a byte for each code.
bool is_packed(const Quantization& how) { return how.codes == Codes::int4 || how.input == InputCodes::none; }

// Packed codes and zero points are unsigned.
uint32_t unsigned_code(Codes codes, int32_t code) { return codes == Codes::int4 ? code : (code ^ 0x80) & 0xff; }

Json describe_numbers(bool is_float, int32_t bits, std::string_view strategy) {
  return {{"num_bits", bits},
          {"type", is_float ? "float" : "int"},
          {"symmetric", true},
          {"strategy", strategy},
          {"dynamic", false}};
}

Json describe(const WrittenFormat& format) {
  const Quantization& how = format.quantization;
  const char* packing = is_packed(how)            ? "pack-quantized"
                        : how.codes == Codes::fp8 ? "float-quantized"
                                                  : "int-quantized";
  Json weights = describe_numbers(how.codes == Codes::fp8, how.codes == Codes::int4 ? 4 : 8,
                                  how.group_size == 0 ? "channel" : "group");
  weights["symmetric"] = !how.zero_points;
  if (how.group_size != 0) weights["group_size"] = how.group_size;
  Json inputs;
  if (how.input != InputCodes::none) {
    inputs = describe_numbers(how.input == InputCodes::fp8, 8, format.static_inputs ? "tensor" : "token");
    inputs["dynamic"] = !format.static_inputs;
  }
  const Json group = {
      {"targets", Json::array({"Linear"})}, {"weights", weights}, {"input_activations", inputs}, {"format", packing}};
  return {{"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"format", packing},
          {"config_groups", {{"group_0", group}}},
          {"ignore", format.ignored},
          {"kv_cache_scheme", format.kv_scales ? describe_numbers(true, 8, "tensor") : Json()}};
}

// Tokenizers, templates, licences and the like.
void copy_companions(const fs::path& source, const fs::path& target) {
  constexpr std::string_view endings[] = {".safetensors", ".index.json", ".bin", ".pt",      ".pth",   ".gguf",
                                          ".onnx",        ".h5",         ".ot",  ".msgpack", ".tflite"};
  fs::create_directories(target);
  for (const fs::directory_entry& entry : fs::directory_iterator(source)) {
    const std::string name = entry.path().filename().string();
    const bool is_weights =
        std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
    if (name == "additional_chat_templates" && entry.is_directory()) {
      copy_companions(entry.path(), target / name);
    } else if (entry.is_regular_file() && !is_weights && !name.starts_with('.') && name != "config.json") {
      fs::copy_file(entry.path(), target / name);
    }
  }
}

}  // namespace

void refuse_existing(const fs::path& folder) {
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(folder, ignored))) {
    fail("{} already exists, and is never overwritten. Choose another name, or remove it.", folder.string());
  }
}

CheckpointWriter::CheckpointWriter(const fs::path& folder, WrittenFormat format)
    : folder_((folder / "").lexically_normal().parent_path()), format_(std::move(format)) {
  if (folder_.empty()) fail("the output folder has no name. Give it one.");
  refuse_existing(folder_);
  // A killed run leaves its folder behind, so take the first number that is free.
  for (int number = 1; partial_.empty(); ++number) {
    const fs::path candidate = format_text("{}.partial-{}", folder_.string(), number);
    std::error_code error;
    if (fs::create_directories(candidate, error)) partial_ = candidate;
    if (error) fail("cannot create {}: {}", candidate.string(), error.message());
  }
}

CheckpointWriter::~CheckpointWriter() {
  std::error_code ignored;
  if (!partial_.empty()) fs::remove_all(partial_, ignored);
}

void CheckpointWriter::add(Entry entry) {
  if (pending_bytes_ >= shard_bytes) write_shard();
  pending_bytes_ += std::ssize(entry.tensor.bytes);
  total_bytes_ += std::ssize(entry.tensor.bytes);
  pending_.push_back(std::move(entry));
}

void CheckpointWriter::add_copy(std::string name, const StoredTensor& tensor) { add({std::move(name), tensor}); }

void CheckpointWriter::add_owned(std::string name, std::string dtype_name, std::vector<int64_t> shape,
                                 std::span<const std::byte> bytes) {
  Entry entry{
      std::move(name), {.dtype_name = std::move(dtype_name), .shape = std::move(shape)}, {bytes.begin(), bytes.end()}};
  entry.tensor.bytes = entry.owned;
  add(std::move(entry));
}

void CheckpointWriter::add_floats(std::string name, std::vector<int64_t> shape, DType dtype,
                                  std::span<const float> values) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  convert(values.data(), DType::fp32, bytes.data(), dtype, std::ssize(values));
  add_owned(std::move(name),
            dtype == DType::fp32   ? "F32"
            : dtype == DType::bf16 ? "BF16"
                                   : "F16",
            std::move(shape), bytes);
}

void CheckpointWriter::add_codes(const std::string& module, const RoundedWeight& weight, int32_t num_inputs,
                                 DType dtype) {
  const Quantization& how = format_.quantization;
  const int64_t num_rows = std::ssize(weight.codes) / num_inputs;
  const int64_t num_groups = how.num_groups(num_inputs);
  std::vector<float> scales(weight.groups.size());
  std::ranges::transform(weight.groups, scales.begin(), &GroupScale::scale);
  add_floats(module + ".weight_scale", {num_rows, num_groups}, dtype, scales);
  if (!is_packed(how)) {
    return add_owned(module + ".weight", how.codes == Codes::fp8 ? "F8_E4M3" : "I8", {num_rows, num_inputs},
                     std::as_bytes(std::span(weight.codes)));
  }

  const int32_t bits = how.codes == Codes::int4 ? 4 : 8;
  const int32_t per_word = 32 / bits;
  const int64_t row_words = ceil_div(num_inputs, per_word);
  std::vector<uint32_t> words(num_rows * row_words);
  for (int64_t row = 0; row < num_rows; ++row) {
    for (int32_t column = 0; column < num_inputs; ++column) {
      words[row * row_words + column * bits / 32] |= unsigned_code(how.codes, weight.codes[row * num_inputs + column])
                                                     << (column * bits % 32);
    }
  }
  add_owned(module + ".weight_packed", "I32", {num_rows, row_words}, std::as_bytes(std::span(words)));
  const std::array<int64_t, 2> shape{num_rows, num_inputs};
  add_owned(module + ".weight_shape", "I64", {2}, std::as_bytes(std::span(shape)));
  if (!how.zero_points) return;

  const int64_t column_words = ceil_div<int64_t>(num_rows, per_word);
  words.assign(column_words * num_groups, 0);
  for (int64_t row = 0; row < num_rows; ++row) {
    for (int64_t group = 0; group < num_groups; ++group) {
      words[row / per_word * num_groups + group] |=
          unsigned_code(how.codes, weight.groups[row * num_groups + group].zero_point) << (row % per_word * bits);
    }
  }
  add_owned(module + ".weight_zero_point", "I32", {column_words, num_groups}, std::as_bytes(std::span(words)));
}

void CheckpointWriter::write_shard() {
  // Sizes with the most factors of two come first, which aligns every tensor to its elements.
  std::ranges::stable_sort(pending_, std::greater(),
                           [](const Entry& entry) { return std::countr_zero(entry.tensor.bytes.size() | 8); });
  SortedJson header = {{"__metadata__", {{"format", "pt"}}}};
  std::vector<std::string>& names = shards_.emplace_back();
  size_t offset = 0;
  for (const auto& [name, tensor, owned] : pending_) {
    header[name] = {{"dtype", tensor.dtype_name},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
    names.push_back(name);
  }
  std::string text = header.dump();
  text.resize(round_up<size_t>(text.size(), 8), ' ');
  const uint64_t text_bytes = text.size();

  const OutputFile file(partial_ / format_text("shard-{}", shards_.size()));
  file.append(std::as_bytes(std::span(&text_bytes, 1)));
  file.append(std::as_bytes(std::span(text)));
  for (const Entry& entry : pending_) file.append(entry.tensor.bytes);
  file.finish();
  pending_.clear();
  pending_bytes_ = 0;
}

void CheckpointWriter::finish(const fs::path& source) try {
  write_shard();
  copy_companions(source, partial_);
  SortedJson index = {{"metadata", {{"total_size", total_bytes_}}}};
  for (size_t number = 1; number <= shards_.size(); ++number) {
    const std::string file = shards_.size() == 1
                                 ? single_weights_file
                                 : format_text("model-{:05}-of-{:05}.safetensors", number, shards_.size());
    fs::rename(partial_ / format_text("shard-{}", number), partial_ / file);
    for (const std::string& name : shards_[number - 1]) index["weight_map"][name] = file;
  }
  if (shards_.size() > 1) write_json(partial_ / shard_index_file, index.dump(2) + '\n');

  // Last, since nothing takes a folder without it for a model.
  Json config = read_json_file(source / "config.json");
  config["quantization_config"] = describe(format_);
  write_json(partial_ / "config.json", config.dump(2) + '\n');
  refuse_existing(folder_);
  fs::rename(partial_, folder_);
  partial_.clear();
} catch (const fs::filesystem_error& error) {
  fail("cannot finish {}: {}", folder_.string(), error.what());
}

}  // namespace tessera
