#include "model/weights.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/format.h"
#include "base/portable.h"
#include "model/family.h"
#include "model/layout.h"

namespace tessera {
namespace {

// How much of a file is in memory at once while it is packed or compared.
constexpr int64_t chunk_bytes = int64_t{32} << 20;

std::string token_table_name(const TensorNames& names) {
  return format_text("{}{}.weight", names.prefix, names.token_table);
}

std::string head_name(const TensorNames& names) { return format_text("{}.weight", names.head); }

// Finds a layout's tensor as transformers would: with or without the family's prefix, and a tied table under the head's
// name. Null if there is none.
const StoredTensor* find_tensor(const Checkpoint& checkpoint, std::string_view name) {
  const TensorNames& names = *checkpoint.spec.names;
  const Safetensors::Table& tensors = checkpoint.files.tensors();
  auto found = tensors.find(name);
  if (found == tensors.end() && name.starts_with(names.prefix)) found = tensors.find(name.substr(names.prefix.size()));
  if (found == tensors.end() && checkpoint.spec.tied_head && name == token_table_name(names)) {
    found = tensors.find(head_name(names));
  }
  return found == tensors.end() ? nullptr : &found->second;
}

bool is_copy(const StoredTensor& a, const StoredTensor& b) {
  if (&a == &b) return true;
  if (a.dtype_name != b.dtype_name || a.shape != b.shape || a.bytes.size() != b.bytes.size()) return false;
  for (size_t offset = 0; offset < a.bytes.size(); offset += chunk_bytes) {
    const size_t count = std::min<size_t>(chunk_bytes, a.bytes.size() - offset);
    if (std::memcmp(&a.bytes[offset], &b.bytes[offset], count) != 0) return false;
    Safetensors::release(a.bytes.subspan(offset, count));
    Safetensors::release(b.bytes.subspan(offset, count));
  }
  return true;
}

std::string format_shape(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += format_text("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

void check_tensors(const Checkpoint& checkpoint, const std::string& folder) {
  constexpr std::string_view advice = "Check that config.json belongs with these weights.";
  const TensorNames& names = *checkpoint.spec.names;
  std::set<const StoredTensor*> used;
  const auto check = [&](const std::string& name, const std::vector<int64_t>& shape) {
    const StoredTensor* tensor = find_tensor(checkpoint, name);
    if (tensor == nullptr) fail("{} lacks the tensor {}. {}", folder, name, advice);
    if (!tensor->dtype) {
      fail("{} stores {} as {:?}, but only BF16, F16 and F32 are supported. Use the original model.", folder, name,
           tensor->dtype_name);
    }
    if (tensor->shape != shape) {
      fail("{} stores {} with shape {}, but config.json implies {}. {}", folder, name, format_shape(tensor->shape),
           format_shape(shape), advice);
    }
    used.insert(tensor);
  };

  const Layout layout = lay_out(checkpoint.spec);
  for (const MatrixSlot& slot : layout.matrices) {
    std::vector<int64_t> shape{slot.num_rows, slot.weight.num_inputs};
    if (slot.transposed) std::swap(shape[0], shape[1]);
    check(slot.name, shape);
  }
  for (const VectorSlot& slot : layout.vectors) check(slot.name, {slot.size});
  if (checkpoint.spec.tied_head) used.insert(find_tensor(checkpoint, head_name(names)));

  for (const auto& entry : checkpoint.files.tensors()) {
    const auto ignores = [&](std::string_view suffix) { return !suffix.empty() && entry.first.ends_with(suffix); };
    if (!used.contains(&entry.second) && std::ranges::none_of(names.ignored_suffixes, ignores)) {
      fail("{} holds the tensor {:?}, which this model does not use. {}", folder, entry.first, advice);
    }
  }
}

// Allocates, and fills in what does not come from tensors.
Layout allocate_weights(const ModelSpec& spec, Backend& backend, DType dtype) {
  Buffer memory = backend.allocate(weights_bytes(spec, backend, dtype));
  Layout layout = lay_out(spec, &backend, dtype, memory.get());
  layout.weights.memory = std::move(memory);
  if (layout.rope_frequencies != nullptr) {
    backend.upload(layout.rope_frequencies, spec.rope_frequencies.data(),
                   std::span(spec.rope_frequencies).size_bytes());
  }
  return layout;
}

void upload_vector(Backend& backend, const VectorSlot& slot, const std::vector<float>& values) {
  backend.upload(slot.data, values.data(), std::span(values).size_bytes());
}

// Calls `packed` with each run of the tensor's bytes once the back end is done with it.
void pack_matrix(Backend& backend, const MatrixSlot& slot, const StoredTensor& tensor,
                 const std::function<void(std::span<const std::byte>)>& packed) {
  if (slot.transposed) {
    backend.pack_rows(slot.weight, slot.first_row,
                      {tensor.bytes.data(), *tensor.dtype, slot.num_rows, 1, slot.num_rows});
    packed(tensor.bytes);
    return;
  }
  const int64_t row_bytes = slot.weight.num_inputs * size_of(*tensor.dtype);
  const auto rows_per_chunk = static_cast<int32_t>(round_up(ceil_div(chunk_bytes, row_bytes), 64));
  for (int32_t row = 0; row < slot.num_rows; row += rows_per_chunk) {
    const int32_t num_rows = std::min(rows_per_chunk, slot.num_rows - row);
    const std::span<const std::byte> bytes = tensor.bytes.subspan(row * row_bytes, num_rows * row_bytes);
    backend.pack_rows(slot.weight, slot.first_row + row,
                      {bytes.data(), *tensor.dtype, num_rows, slot.weight.num_inputs});
    packed(bytes);
  }
}

}  // namespace

Checkpoint open_checkpoint(const std::filesystem::path& folder) {
  Checkpoint checkpoint{read_model_spec(folder), Safetensors(folder)};
  if (checkpoint.spec.tied_head) {
    const StoredTensor* table = find_tensor(checkpoint, token_table_name(*checkpoint.spec.names));
    const StoredTensor* head = find_tensor(checkpoint, head_name(*checkpoint.spec.names));
    checkpoint.spec.tied_head = head == nullptr || is_copy(*table, *head);
  }
  check_tensors(checkpoint, folder.string());
  return checkpoint;
}

int64_t count_parameters(const ModelSpec& spec) {
  const Layout layout = lay_out(spec);
  int64_t count = 0;
  for (const MatrixSlot& slot : layout.matrices) count += int64_t{slot.num_rows} * slot.weight.num_inputs;
  for (const VectorSlot& slot : layout.vectors) count += slot.size;
  return count;
}

int64_t weights_bytes(const ModelSpec& spec, const Backend& backend, DType dtype) {
  return lay_out(spec, &backend, dtype).bytes;
}

Weights load_weights(const Checkpoint& checkpoint, Backend& backend, DType dtype, const Progress& progress) {
  Layout layout = allocate_weights(checkpoint.spec, backend, dtype);
  for (const VectorSlot& slot : layout.vectors) {
    const StoredTensor& tensor = *find_tensor(checkpoint, slot.name);
    std::vector<float> values(slot.size);
    convert(tensor.bytes.data(), *tensor.dtype, values.data(), DType::fp32, slot.size);
    upload_vector(backend, slot, values);
  }

  int64_t total_bytes = 0;
  for (const MatrixSlot& slot : layout.matrices) total_bytes += std::ssize(find_tensor(checkpoint, slot.name)->bytes);
  int64_t done_bytes = 0;
  for (const MatrixSlot& slot : layout.matrices) {
    pack_matrix(backend, slot, *find_tensor(checkpoint, slot.name), [&](std::span<const std::byte> bytes) {
      Safetensors::release(bytes);
      done_bytes += std::ssize(bytes);
      if (progress) progress("weights", done_bytes, total_bytes);
    });
  }
  return std::move(layout.weights);
}

Weights random_weights(const ModelSpec& spec, Backend& backend, DType dtype) {
  constexpr float deviation = 0.02f;
  Layout layout = allocate_weights(spec, backend, dtype);
  for (const VectorSlot& slot : layout.vectors) upload_vector(backend, slot, std::vector(slot.size, slot.neutral));
  uint64_t seed = 0;
  for (const MatrixSlot& slot : layout.matrices) {
    if (slot.first_row == 0) backend.randomize(slot.weight, seed++, deviation);
  }
  return std::move(layout.weights);
}

}  // namespace tessera
