#include "model/adapters.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "base/workspace.h"
#include "checkpoint/settings.h"
#include "model/family.h"
#include "model/layout.h"
#include "text/tokenizer/pattern.h"

namespace tessera {
namespace {

constexpr int32_t max_adapter_rank = 512;
constexpr int32_t max_virtual_tokens = 1 << 14;
constexpr std::string_view wrong_model = "Use it with the model that it was trained for.";

// A module's name from its layer on. What comes before depends on which classes wrapped the model in training.
std::string_view core_name(const ModelSpec& spec, std::string_view name) {
  const std::string_view wrappers[] = {"base_model.", "model.", "language_model.", spec.names->prefix};
  while (true) {
    const auto* wrapper = std::ranges::find_if(wrappers, [&](std::string_view each) { return name.starts_with(each); });
    if (wrapper == std::end(wrappers)) return name;
    name.remove_prefix(wrapper->size());
  }
}

std::string in_capitals(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return text;
}

void refuse_lora_variants(const Settings& config) {
  constexpr std::string_view advice = "which is not supported. Merge the adapter into the model instead.";
  for (const char* key : {"modules_to_save", "layer_replication", "target_parameters", "trainable_token_indices",
                          "alora_invocation_tokens", "arrow_config", "kasa_config"}) {
    if (config.has(key)) config.refuse(key, advice);
  }
  for (const std::string& key : config.keys()) {
    const bool is_variant = key == "lora_bias" || (key.starts_with("use_") && key != "use_rslora");
    if (is_variant && config.has(key.c_str()) && !config.equals(key.c_str(), "false")) {
      config.refuse(key.c_str(), advice);
    }
  }
  if (in_capitals(config.text("bias").value_or("none")) != "NONE") config.refuse("bias", advice);

  // The other ways to start training also change the model's own weights.
  const char* start = "init_lora_weights";
  const auto starts_as = [&](std::string_view json) { return config.equals(start, json); };
  constexpr std::string_view harmless[] = {"true", "false", R"("gaussian")", R"("eva")", R"("orthogonal")"};
  if (config.has(start) && std::ranges::none_of(harmless, starts_as)) config.refuse(start, advice);
}

// A number that PEFT lets regular expressions override for the modules whose names end in a match.
class PatternedNumber {
 public:
  PatternedNumber(const Settings& config, const char* key, const char* patterns_key)
      : usual_(config.number(key, 0, 1e9).value_or(8)) {
    const std::optional<Settings> patterns = config.section(patterns_key);
    if (!patterns) return;
    for (const std::string& source : patterns->keys()) {
      const double value = patterns->number(source.c_str(), 0, 1e9).value_or(usual_);
      try {
        overrides_.emplace_back(Pattern::regex(format_text("\\A(?:.*\\.)?(?:{})\\z", source)), value);
      } catch (const Error& error) {
        config.refuse(patterns_key, format_text("but {:?} cannot be used: {}", source, error.what()));
      }
    }
  }

  double of(std::string_view module) const {
    for (const auto& [pattern, value] : overrides_) {
      if (pattern.occurs_in(module)) return value;
    }
    return usual_;
  }

 private:
  double usual_;
  std::vector<std::pair<Pattern, double>> overrides_;
};

const StoredTensor& find_matrix(const Safetensors& files, const std::string& file, const std::string& name,
                                int64_t num_rows, int64_t num_columns) {
  const auto found = files.tensors().find(name);
  if (found == files.tensors().end()) fail("{} lacks the tensor {:?}. Save the adapter again.", file, name);
  const StoredTensor& tensor = found->second;
  if (tensor.dtype != DType::fp32 && tensor.dtype != DType::bf16 && tensor.dtype != DType::fp16) {
    fail("{} stores {:?} as {:?}, but only BF16, F16 and F32 are supported", file, name, tensor.dtype_name);
  }
  if (tensor.shape != std::vector{num_rows, num_columns}) {
    fail("{} holds {:?}, which lacks the shape [{}, {}] that the model and adapter_config.json imply. {}", file, name,
         num_rows, num_columns, wrong_model);
  }
  return tensor;
}

void read_updates(const Settings& config, const std::string& file, const ModelSpec& spec, AdapterFiles& adapter) {
  refuse_lora_variants(config);
  const PatternedNumber ranks(config, "r", "rank_pattern");
  const PatternedNumber alphas(config, "lora_alpha", "alpha_pattern");
  const bool stabilized = config.flag("use_rslora").value_or(false);

  const Layout layout = lay_out(spec);
  std::map<std::string_view, const MatrixSlot*> slots;
  for (const MatrixSlot& slot : layout.matrices) {
    const bool is_mlp = slot.site == Site::mlp_in || slot.site == Site::mlp_out;
    if (slot.projection != nullptr && !(is_mlp && spec.layers[slot.layer].has_experts)) {
      slots[core_name(spec, slot.module)] = &slot;
    }
  }

  constexpr std::string_view down_suffix = ".lora_A.weight";
  constexpr std::string_view up_suffix = ".lora_B.weight";
  for (const auto& entry : adapter.files->tensors()) {
    const std::string& name = entry.first;
    if (is_ignored_tensor(spec, name)) continue;
    const bool is_factor = name.ends_with(down_suffix) || name.ends_with(up_suffix);
    const std::string module = is_factor ? name.substr(0, name.size() - down_suffix.size()) : "";
    const auto found = slots.find(core_name(spec, module));
    if (found == slots.end()) {
      fail(
          "{} holds {:?}, but only the attention and MLP projections of this model's layers can be adapted, not "
          "embeddings, the head, routers or experts. Check that the adapter is for this model, or merge it in.",
          file, name);
    }
    constexpr std::string_view peft_prefix = "base_model.model.";
    const std::string trained_as = module.substr(module.starts_with(peft_prefix) ? peft_prefix.size() : 0);
    const auto rank = static_cast<int64_t>(ranks.of(trained_as));
    if (rank < 1 || rank > max_adapter_rank) {
      fail("{} has a rank of {} for {:?}, but ranks from 1 to {} are supported", file, rank, name, max_adapter_rank);
    }
    const MatrixSlot& slot = *found->second;
    const auto divisor = static_cast<double>(rank);
    adapter.updates[std::string(found->first)] = {
        find_matrix(*adapter.files, file, module + std::string(down_suffix), rank, slot.weight.num_inputs),
        find_matrix(*adapter.files, file, module + std::string(up_suffix), slot.num_rows, rank),
        static_cast<float>(alphas.of(trained_as) / (stabilized ? std::sqrt(divisor) : divisor))};
  }
  if (adapter.updates.empty()) fail("{} adapts none of this model's projections. {}", file, wrong_model);
}

void read_prompt(const Settings& config, const std::string& file, const ModelSpec& spec, AdapterFiles& adapter) {
  const std::optional<int32_t> length = config.integer("num_virtual_tokens", 1, max_virtual_tokens);
  if (!length) config.refuse("num_virtual_tokens", "which prompt tuning needs");
  const std::string name = "prompt_embeddings";
  adapter.prompt = find_matrix(*adapter.files, file, name, *length, spec.width);
  for (const auto& entry : adapter.files->tensors()) {
    if (entry.first != name) fail("{} holds {:?}, but prompt tuning may change nothing else", file, entry.first);
  }
}

int32_t prompt_length(const AdapterFiles& adapter) {
  return adapter.prompt.shape.empty() ? 0 : static_cast<int32_t>(adapter.prompt.shape[0]);
}

std::vector<float> to_floats(const StoredTensor& tensor) {
  std::vector<float> values(tensor.shape[0] * tensor.shape[1]);
  convert(tensor.bytes.data(), tensor.dtype.value(), values.data(), DType::fp32, std::ssize(values));
  return values;
}

// Lays adapters out from `base`, and fills them in if there is a back end.
class AdapterCarver {
 public:
  AdapterCarver(const ModelSpec& spec, DType dtype, Backend* backend, void* base)
      : spec_(spec), dtype_(dtype), backend_(backend), workspace_(base) {}

  Adapters carve(std::span<const AdapterFiles> files) {
    Adapters adapters;
    int32_t num_virtual = 0;
    for (const AdapterFiles& adapter : files) num_virtual += prompt_length(adapter);
    const bool ends_with_zeros = num_virtual > 0 && spec_.world.tp > 1;  // see LocalTokens
    adapters.virtual_tokens = workspace_.take_matrix(DType::fp32, num_virtual + (ends_with_zeros ? 1 : 0), spec_.width);
    if (ends_with_zeros && backend_ != nullptr) {
      const std::vector<float> zeros(spec_.width);
      backend_->upload(adapters.virtual_tokens.row(num_virtual), zeros.data(), spec_.width * size_of(DType::fp32));
    }

    int32_t next_row = 0;
    for (const AdapterFiles& adapter : files) {
      AdapterUse& use = adapters.uses.emplace_back();
      if (adapter.updates.empty()) {
        if (backend_ != nullptr && !adapter.prompt.bytes.empty()) {
          upload_prompt(adapter.prompt, adapters.virtual_tokens, next_row);
        }
        for (int32_t i = 0; i < prompt_length(adapter); ++i) use.virtual_ids.push_back(spec_.vocab_size + next_row++);
      } else {
        use.slice_adapter = static_cast<int32_t>(loras_.size());
        loras_.push_back(&adapter);
      }
    }
    if (loras_.empty()) return adapters;

    adapters.layers.resize(spec_.num_layers);
    const Layout layout = lay_out(spec_);
    for (const std::span<const MatrixSlot> parts : slots_by_projection(layout)) {
      adapters.layers[parts[0].layer][parts[0].site] = carve_projection(parts);
    }
    return adapters;
  }

  AdapterSizes sizes() const { return {workspace_.used_bytes(), max_rank_}; }

 private:
  const LowRankUpdate* find_update(const AdapterFiles& adapter, const MatrixSlot& slot) const {
    const auto found = adapter.updates.find(core_name(spec_, slot.module));
    return found == adapter.updates.end() ? nullptr : &found->second;
  }

  AdapterWeights carve_projection(std::span<const MatrixSlot> parts) {
    int32_t rank = 0;
    for (const AdapterFiles* adapter : loras_) {
      for (const MatrixSlot& slot : parts) {
        const LowRankUpdate* update = find_update(*adapter, slot);
        if (update != nullptr) rank = std::max(rank, round_up(static_cast<int32_t>(update->down.shape[0]), 8));
      }
    }
    if (rank == 0) return {};
    max_rank_ = std::max(max_rank_, rank);

    const Weight& weight = parts[0].weight;
    const int64_t down_bytes = std::ssize(parts) * rank * weight.num_inputs * size_of(dtype_);
    const int64_t up_bytes = int64_t{weight.num_outputs} * rank * size_of(dtype_);
    auto* down = workspace_.take<std::byte>(std::ssize(loras_) * down_bytes);
    auto* up = workspace_.take<std::byte>(std::ssize(loras_) * up_bytes);
    for (int64_t index = 0; backend_ != nullptr && index < std::ssize(loras_); ++index) {
      upload_update(*loras_[index], parts, rank, down + index * down_bytes, up + index * up_bytes);
    }

    AdapterWeights weights{
        .down = down, .up = up, .dtype = dtype_, .rank = rank, .num_parts = static_cast<int32_t>(parts.size())};
    for (int32_t part = 0, end = 0; part < weights.num_parts; ++part) {
      end += count_rows(parts[part].runs);
      weights.part_ends[part] = end;
    }
    return weights;
  }

  void upload_update(const AdapterFiles& adapter, std::span<const MatrixSlot> parts, int64_t rank, void* down_to,
                     void* up_to) {
    const Weight& weight = parts[0].weight;
    std::vector<float> down(parts.size() * rank * weight.num_inputs);
    std::vector<float> up(weight.num_outputs * rank);
    for (int64_t part = 0; part < std::ssize(parts); ++part) {
      const LowRankUpdate* update = find_update(adapter, parts[part]);
      if (update == nullptr) continue;
      const std::vector<float> stored_down = to_floats(update->down), stored = to_floats(update->up);
      const int64_t own_rank = update->up.shape[1];
      for (int64_t i = 0; i < own_rank; ++i) {
        std::copy_n(&stored_down[i * parts[part].num_inputs + parts[part].first_input], weight.num_inputs,
                    &down[(part * rank + i) * weight.num_inputs]);
      }
      for (const RowRun& run : parts[part].runs) {
        for (int64_t row = 0; row < run.count; ++row) {
          for (int64_t i = 0; i < own_rank; ++i) {
            up[(run.row + row) * rank + i] = update->scale * stored[(run.stored_row + row) * own_rank + i];
          }
        }
      }
    }
    upload(down_to, down);
    upload(up_to, up);
  }

  void upload(void* to, const std::vector<float>& values) {
    std::vector<std::byte> bytes(values.size() * size_of(dtype_));
    convert(values.data(), DType::fp32, bytes.data(), dtype_, std::ssize(values));
    backend_->upload(to, bytes.data(), std::ssize(bytes));
  }

  void upload_prompt(const StoredTensor& prompt, const Matrix& table, int32_t first_row) {
    const std::vector<float> values = to_floats(prompt);
    for (int64_t row = 0; row < prompt.shape[0]; ++row) {
      backend_->upload(table.row(first_row + row), &values[row * spec_.width], spec_.width * size_of(DType::fp32));
    }
  }

  const ModelSpec& spec_;
  DType dtype_;
  Backend* backend_;
  Workspace workspace_;
  std::vector<const AdapterFiles*> loras_;
  int32_t max_rank_ = 0;
};

}  // namespace

AdapterFiles open_adapter(const std::filesystem::path& folder, const ModelSpec& spec) {
  const std::filesystem::path settings = folder / "adapter_config.json";
  const std::filesystem::path weights = folder / "adapter_model.safetensors";
  for (const std::filesystem::path& file : {settings, weights}) {
    if (!std::filesystem::exists(file)) {
      fail("{} has no {}. Use an adapter's folder as PEFT saves it, with safetensors weights.", folder.string(),
           file.filename().string());
    }
  }
  const Settings config(settings);
  const std::string type = in_capitals(config.text("peft_type").value_or(""));
  if (type != "LORA" && type != "PROMPT_TUNING") {
    config.refuse("peft_type", "but only LORA and PROMPT_TUNING are supported");
  }
  if (in_capitals(config.text("task_type").value_or("CAUSAL_LM")) != "CAUSAL_LM") {
    config.refuse("task_type", "but only CAUSAL_LM is supported");
  }
  AdapterFiles adapter{.files = Safetensors::from_file(weights)};
  (type == "LORA" ? read_updates : read_prompt)(config, weights.string(), spec, adapter);
  return adapter;
}

AdapterSizes measure_adapters(const ModelSpec& spec, std::span<const AdapterFiles> adapters, DType dtype) {
  AdapterCarver carver(spec, dtype, nullptr, nullptr);
  carver.carve(adapters);
  return carver.sizes();
}

Adapters load_adapters(const ModelSpec& spec, std::span<const AdapterFiles> adapters, Backend& backend, DType dtype) {
  if (adapters.empty()) return {};
  Buffer memory = backend.allocate(measure_adapters(spec, adapters, dtype).bytes);
  Adapters loaded = AdapterCarver(spec, dtype, &backend, memory.get()).carve(adapters);
  loaded.memory = std::move(memory);
  return loaded;
}

}  // namespace tessera
