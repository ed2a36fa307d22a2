#include "model/weights.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include "base/format.h"
#include "base/portable.h"
#include "base/random.h"
#include "checkpoint/stored_codes.h"
#include "model/family.h"
#include "model/row_loader.h"

namespace tessera {
namespace {

std::string token_table_name(const TensorNames& names) {
  return format_text("{}{}.weight", names.prefix, names.token_table);
}

std::string head_name(const TensorNames& names) { return format_text("{}.weight", names.head); }

ModuleFormat format_of(const ModelSpec& spec, const MatrixSlot& slot) {
  return slot.projection == nullptr ? ModuleFormat{} : spec.quantization.format_of(slot.module);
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

// Takes the scales of an fp8 cache from the checkpoint. Makers keep them in the attention module or its projections.
void read_kv_scales(const Checkpoint& checkpoint, const TensorFinder& find, Layout& layout) {
  for (int32_t index = 0; index < checkpoint.spec.num_layers; ++index) {
    const auto read = [&](std::initializer_list<const char*> suffixes, float& scale) {
      for (const char* suffix : suffixes) {
        const std::string name = attention_scope(checkpoint.spec, layout, index) + suffix;
        if (const StoredTensor* tensor = find(name)) {
          scale = read_scale(*tensor, checkpoint.source, name);
          layout.weights.has_kv_scales = true;
        }
      }
    };
    LayerWeights& layer = layout.weights.layers[index];
    read({"kv_scale", "k_proj.output_scale", "k_proj.k_scale", "k_scale"}, layer.key_scale);
    read({"kv_scale", "v_proj.output_scale", "v_proj.v_scale", "v_scale"}, layer.value_scale);
  }
}

void check_tensors(const Checkpoint& checkpoint) {
  constexpr std::string_view advice = "Check that config.json belongs with these weights.";
  const std::string& source = checkpoint.source;
  std::set<const StoredTensor*> used;
  const TensorFinder take = [&](const std::string& name) { return *used.insert(checkpoint.find(name)).first; };
  const auto check = [&](const std::string& name, const std::vector<int64_t>& shape) {
    const StoredTensor* tensor = take(name);
    if (tensor == nullptr) fail("{} lacks the tensor {}. {}", source, name, advice);
    if (!tensor->dtype) {
      fail("{} stores {} as {:?}, but only BF16, F16 and F32 are supported. Use the original model.", source, name,
           tensor->dtype_name);
    }
    if (tensor->shape != shape) {
      fail("{} stores {} with shape {}, but config.json implies {}. {}", source, name, format_shape(tensor->shape),
           format_shape(shape), advice);
    }
  };

  Layout layout = lay_out(checkpoint.spec);
  for (const MatrixSlot& slot : layout.matrices) {
    const ModuleFormat format = format_of(checkpoint.spec, slot);
    if (format.storage == Storage::plain) {
      for (const char* suffix : {".weight_scale", ".weight_scale_inv", ".qweight"}) {
        if (checkpoint.find(slot.module + suffix) == nullptr) continue;
        if (slot.projection != nullptr) {
          fail("{} stores {} quantized, though its settings do not say so. {}", source, slot.module, advice);
        }
        fail(
            "{} stores {} quantized, but quantized heads, embeddings and routers are not supported. Use a checkpoint "
            "that leaves them plain.",
            source, slot.module);
      }
      check(slot.name, slot.shape);
      continue;
    }
    if (slot.shape.size() > 2) {
      fail("{} stacks its quantized experts in {}, which is not supported. Use a checkpoint with a tensor for each.",
           source, slot.module);
    }
    const StoredCodes checked(take, source, slot.module, format, slot.num_rows, slot.num_inputs);
    // AutoGPTQ saves a bias for every module, even in a model that has none.
    const StoredTensor* bias = checkpoint.find(slot.module + ".bias");
    if (bias != nullptr && is_all_zero(*bias)) used.insert(bias);
  }
  for (const VectorSlot& slot : layout.vectors) check(slot.name, {slot.size});
  if (checkpoint.spec.tied_head) take(head_name(*checkpoint.spec.names));
  read_kv_scales(checkpoint, take, layout);

  for (const auto& [name, tensor] : checkpoint.files.tensors()) {
    if (name.ends_with(".act.scales")) {
      fail(
          "{} holds {:?}, but AWQ's scaled activations are not supported. Use a GPTQ or compressed-tensors checkpoint, "
          "or the plain one with --quantize w4a16.",
          source, name);
    }
    const bool is_idle = (name.ends_with(".k_zero_point") || name.ends_with(".v_zero_point")) && is_all_zero(tensor);
    if (!used.contains(&tensor) && !is_idle && !is_ignored_tensor(checkpoint.spec, name)) {
      fail("{} holds the tensor {:?}, which this model does not use. {}", source, name, advice);
    }
  }
}

template <class T>
void upload(Backend& backend, T* to, const std::vector<T>& values) {
  backend.upload(to, values.data(), std::span(values).size_bytes());
}

// Allocates, and fills in what does not come from tensors.
Layout allocate_weights(const ModelSpec& spec, Backend& backend, DType dtype) {
  Buffer memory = backend.allocate_weights(weights_bytes(spec, backend, dtype));
  Layout layout = lay_out(spec, &backend, dtype, memory.get());
  layout.weights.memory = std::move(memory);
  for (const ConstantSlot& slot : layout.constants) upload(backend, slot.data, slot.values);
  return layout;
}

RowLoader::Elements stored_elements(const StoredTensor& tensor, const MatrixSlot& slot) {
  return [&](int64_t row, int64_t column, int32_t count, float* to) {
    const DType dtype = *tensor.dtype;
    if (!slot.transposed) {
      return convert(&tensor.bytes[(row * slot.num_inputs + column) * size_of(dtype)], dtype, to, DType::fp32, count);
    }
    for (int32_t i = 0; i < count; ++i) {
      convert(&tensor.bytes[((column + i) * slot.num_rows + row) * size_of(dtype)], dtype, to + i, DType::fp32, 1);
    }
  };
}

// What Backend::randomize would put in the whole model's weight, of which `whole` fills some rows.
RowLoader::Elements random_elements(const MatrixSlot& whole, uint64_t seed, float deviation) {
  return [&whole, seed, deviation](int32_t stored_row, int32_t column, int32_t count, float* to) {
    const RowRun& run = *std::prev(std::ranges::upper_bound(whole.runs, stored_row, {}, &RowRun::stored_row));
    const int32_t row = run.row + stored_row - run.stored_row;
    for (int32_t i = 0; i < count; ++i) to[i] = random_weight(seed, row, column + i, deviation);
  };
}

// Those of the slot's rows that this rank holds, where `bytes` are those of all.
int64_t held_bytes(const MatrixSlot& slot, std::span<const std::byte> bytes) {
  return std::ssize(bytes) / slot.num_rows * count_rows(slot.runs);
}

bool begins_weight(const MatrixSlot& slot) { return std::ranges::count(slot.runs, 0, &RowRun::row) > 0; }

}  // namespace

const StoredTensor* Checkpoint::find(std::string_view name) const {
  const TensorNames& names = *spec.names;
  const Safetensors::Table& tensors = files.tensors();
  auto found = tensors.find(name);
  if (found == tensors.end() && name.starts_with(names.prefix)) found = tensors.find(name.substr(names.prefix.size()));
  if (found == tensors.end() && spec.tied_head && name == token_table_name(names))
    found = tensors.find(head_name(names));
  return found == tensors.end() ? nullptr : &found->second;
}

void apply_quantization(ModelSpec& spec) {
  choose_formats(spec, [&](std::span<const MatrixSlot> slots) {
    const MatrixSlot& first = slots.front();
    const ModuleFormat format = format_of(spec, first);
    for (const MatrixSlot& slot : slots.subspan(1)) {
      const ModuleFormat other = format_of(spec, slot);
      if (other.quantization == format.quantization && other.ordered == format.ordered &&
          other.static_inputs == format.static_inputs) {
        continue;
      }
      fail(
          "config.json quantizes {} and {} differently, but they run as one projection. Use a checkpoint that treats "
          "them alike.",
          first.module, slot.module);
    }
    if (format.ordered && first.weight.num_experts > 1) {
      fail("config.json gives {} an act-order, which is not supported for experts. Use a checkpoint without one.",
           first.module);
    }
    return ProjectionFormat{format.quantization, format.ordered};
  });
}

Checkpoint open_checkpoint(const std::filesystem::path& folder, const QuantizeOptions& options) {
  Checkpoint checkpoint{read_model_spec(folder, options), Safetensors(folder), folder.string()};
  ModelSpec& spec = checkpoint.spec;
  const TensorNames* first_names = spec.names;
  choose_tensor_names(spec, checkpoint.files.tensors());
  if (spec.names != first_names) apply_quantization(spec);
  if (spec.tied_head) {
    const StoredTensor* table = checkpoint.find(token_table_name(*spec.names));
    const StoredTensor* head = checkpoint.find(head_name(*spec.names));
    spec.tied_head = head == nullptr || is_copy(*table, *head);
  }
  check_tensors(checkpoint);
  return checkpoint;
}

std::string attention_scope(const ModelSpec& spec, const Layout& layout, int32_t index) {
  const std::string_view first_part = spec.names->qkv[0];
  return layout.layer_scopes[index] + std::string(first_part.substr(0, first_part.rfind('.') + 1));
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

Layout load_vectors(const Checkpoint& checkpoint, Backend& backend, DType dtype) {
  Layout layout = allocate_weights(checkpoint.spec, backend, dtype);
  for (const VectorSlot& slot : layout.vectors) {
    const StoredTensor& tensor = *checkpoint.find(slot.name);
    std::vector<float> values(slot.size);
    for (const RowRun& run : slot.runs) {
      convert(&tensor.bytes[run.stored_row * size_of(*tensor.dtype)], *tensor.dtype, &values[run.row], DType::fp32,
              run.count);
    }
    for (float& value : values) value += slot.offset;
    upload(backend, slot.data, values);
  }
  read_kv_scales(checkpoint, [&](const std::string& name) { return checkpoint.find(name); }, layout);
  return layout;
}

void load_plain_matrix(const Checkpoint& checkpoint, Backend& backend, const MatrixSlot& slot,
                       const std::function<void(int64_t bytes)>& on_read) {
  const StoredTensor& tensor = *checkpoint.find(slot.name);
  const int64_t element_bytes = size_of(*tensor.dtype);
  if (slot.transposed) {
    for (const RowRun& run : slot.runs) {
      const int64_t first = int64_t{slot.first_input} * slot.num_rows + run.stored_row;
      backend.pack_rows(slot.weight, run.row,
                        {&tensor.bytes[first * element_bytes], *tensor.dtype, run.count, 1, slot.num_rows});
    }
    Safetensors::release(tensor.bytes);
    if (on_read) on_read(held_bytes(slot, tensor.bytes));
    return;
  }
  const int64_t row_bytes = slot.num_inputs * element_bytes;
  const int32_t step = rows_per_chunk(row_bytes);
  for (const RowRun& run : slot.runs) {
    for (int32_t done = 0; done < run.count; done += step) {
      const int32_t count = std::min(step, run.count - done);
      const std::span<const std::byte> bytes =
          tensor.bytes.subspan((run.stored_row + done) * row_bytes, count * row_bytes);
      backend.pack_rows(slot.weight, run.row + done,
                        {&bytes[slot.first_input * element_bytes], *tensor.dtype, count, slot.num_inputs});
      Safetensors::release(bytes);
      if (on_read) on_read(std::ssize(bytes));
    }
  }
}

Weights load_weights(const Checkpoint& checkpoint, Backend& backend, DType dtype, const Progress& progress) {
  Layout layout = load_vectors(checkpoint, backend, dtype);
  const TensorFinder find = [&](const std::string& name) { return checkpoint.find(name); };
  std::vector<std::optional<StoredCodes>> stored;  // for each matrix that is not plain
  int64_t total_bytes = 0;
  for (const MatrixSlot& slot : layout.matrices) {
    std::optional<StoredCodes>& codes = stored.emplace_back();
    if (const ModuleFormat format = format_of(checkpoint.spec, slot); format.storage != Storage::plain) {
      codes.emplace(find, checkpoint.source, slot.module, format, slot.num_rows, slot.num_inputs);
    }
    total_bytes += held_bytes(slot, codes ? codes->bytes() : find(slot.name)->bytes);
  }

  int64_t done_bytes = 0;
  const auto advance = [&](int64_t bytes) {
    done_bytes += bytes;
    if (progress) progress("weights", done_bytes, total_bytes);
  };
  std::optional<RowLoader> loader;
  for (size_t index = 0; index < stored.size(); ++index) {
    const MatrixSlot& slot = layout.matrices[index];
    if (!stored[index] && !rounds_across_shards(slot)) {
      load_plain_matrix(checkpoint, backend, slot, advance);
      continue;
    }
    if (!loader) loader.emplace(backend);
    const std::span<const std::byte> bytes = stored[index] ? stored[index]->bytes() : find(slot.name)->bytes;
    if (stored[index]) {
      loader->load_codes(*stored[index], slot);
    } else {
      loader->load_elements(stored_elements(*find(slot.name), slot), slot);
    }
    Safetensors::release(bytes);
    advance(held_bytes(slot, bytes));
  }
  return std::move(layout.weights);
}

Weights random_weights(const ModelSpec& spec, Backend& backend, DType dtype) {
  constexpr float deviation = 0.02f;
  constexpr float largest_input = 8;  // with static scales
  Layout layout = allocate_weights(spec, backend, dtype);
  for (const VectorSlot& slot : layout.vectors) upload(backend, slot.data, std::vector(slot.size, slot.neutral));

  // A shard has the values of the whole model, whose weights are seeded in order.
  const Layout whole = lay_out(spec.whole_model());
  std::map<std::string_view, std::pair<const MatrixSlot*, uint64_t>> seeded;
  uint64_t num_weights = 0;
  for (const MatrixSlot& slot : whole.matrices) {
    num_weights += begins_weight(slot) ? 1 : 0;
    seeded[slot.name] = {&slot, num_weights - 1};
  }
  std::optional<RowLoader> loader;
  if (spec.world.tp > 1) loader.emplace(backend);

  for (const MatrixSlot& slot : layout.matrices) {
    const auto [whole_slot, seed] = seeded.at(slot.name);
    if (loader) loader->load_elements(random_elements(*whole_slot, seed, deviation), slot);
    if (!begins_weight(slot)) continue;
    if (!loader) backend.randomize(slot.weight, seed, deviation);
    const ModuleFormat format = format_of(spec, slot);
    if (format.static_inputs && format.quantization.input != InputCodes::none) {
      slot.projection->input_scale = symmetric_scale(largest_input, format.quantization.input == InputCodes::fp8);
    }
    if (format.ordered) {
      std::vector<int32_t> order(slot.weight.num_inputs);
      std::iota(order.rbegin(), order.rend(), slot.num_inputs - slot.first_input - slot.weight.num_inputs);
      upload(backend, slot.projection->input_order, order);
    }
  }
  return std::move(layout.weights);
}

}  // namespace tessera
