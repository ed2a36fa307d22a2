#include "calibrate/quantize.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/format.h"
#include "calibrate/checkpoint_writer.h"
#include "calibrate/observer.h"
#include "calibrate/smoothing.h"
#include "calibrate/text_windows.h"
#include "cpu/cpu_backend.h"
#include "model/family.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using Windows = std::vector<std::vector<int32_t>>;

Quantization quantization_of(const Recipe& recipe) { return parse_quantization({recipe.to, recipe.group_size}); }

// As many as the recipe allows, from all over the text.
Windows read_calibration(const fs::path& model_folder, const ModelSpec& spec, const Recipe& recipe) {
  if (!recipe.calibration) return {};
  const int32_t context = std::min({recipe.context, spec.max_context, recipe.calibration_tokens});
  Windows all = read_text_windows(*recipe.calibration, Tokenizer::load(model_folder), context).windows;
  Windows chosen(std::min<size_t>(all.size(), recipe.calibration_tokens / context));
  for (size_t index = 0; index < chosen.size(); ++index) {
    chosen[index] = std::move(all[index * all.size() / chosen.size()]);
    if (const int32_t highest = std::ranges::max(chosen[index]); highest >= spec.vocab_size) {
      fail("{} has the token id {}, but this model's ids are from 0 to {}. Check that the tokenizer belongs with it.",
           recipe.calibration->string(), highest, spec.vocab_size - 1);
    }
  }
  return chosen;
}

std::vector<std::string> plain_modules(const ModelSpec& spec) {
  const TensorNames& names = *spec.names;
  // transformers renames modules as it loads them: every head becomes lm_head, and the rest keep only their last parts.
  std::vector<std::string> modules{"lm_head"};
  if (names.head != "lm_head") modules.emplace_back(names.head);
  if (spec.experts.count > 0) {
    modules.push_back(format_text("re:.*\\.{}$", names.router.substr(names.router.rfind('.') + 1)));
  }
  for (const std::string_view part : names.ignored_modules) {
    if (!part.empty()) modules.push_back(format_text("re:.*{}", part));
  }
  return modules;
}

class Quantizer {
 public:
  Quantizer(const fs::path& model_folder, const fs::path& out, const Recipe& recipe, const Progress& progress)
      : recipe_(recipe),
        how_(quantization_of(recipe)),
        progress_(progress),
        checkpoint_(open_checkpoint(model_folder)),
        spec_(checkpoint_.spec),
        writer_(out, {how_, recipe.static_inputs, recipe.kv_scales, plain_modules(spec_)}),
        backend_(make_cpu_backend(recipe.threads.value_or(0))),
        algebra_(*backend_, recipe.threads.value_or(0)),
        layout_(load_vectors(checkpoint_, *backend_, DType::fp32)) {
    if (spec_.names->stacked_experts) {
      fail("{} stacks its experts in one tensor, which compressed-tensors cannot describe. Use --quantize instead.",
           checkpoint_.source);
    }
    for (const MatrixSlot& slot : layout_.matrices) {
      if (slot.projection != nullptr) total_bytes_ += std::ssize(checkpoint_.find(slot.name)->bytes);
    }
    if (Windows windows = read_calibration(model_folder, spec_, recipe); !windows.empty()) {
      observer_.emplace(*backend_, algebra_, checkpoint_, layout_, std::move(windows));
    }
  }

  void run(const fs::path& model_folder) {
    for (int32_t index = 0; index < spec_.num_layers; ++index) quantize_layer(index);
    for (const MatrixSlot& slot : layout_.matrices) copy(slot.name, checkpoint_.find(slot.name));
    for (const VectorSlot& slot : layout_.vectors) copy(slot.name, checkpoint_.find(slot.name));
    for (const auto& [name, tensor] : checkpoint_.files.tensors()) {
      if (is_ignored_tensor(spec_, name)) copy(name, &tensor);
    }
    writer_.finish(model_folder);
    if (progress_) progress_("weights", total_bytes_, total_bytes_);
  }

 private:
  bool uses(std::string_view method) const { return recipe_.method == method; }

  void copy(const std::string& name, const StoredTensor* tensor) {
    if (written_.insert(tensor).second) writer_.add_copy(name, *tensor);
  }

  // Notes that something else stands for the tensor, and gives its type.
  DType replace(const std::string& name) { return *(*written_.insert(checkpoint_.find(name)).first)->dtype; }

  // `fraction` is of a layer. Only the end of `run` reports that all is done.
  void report(int32_t index, double fraction) const {
    const auto done = static_cast<int64_t>((index + fraction) / spec_.num_layers * static_cast<double>(total_bytes_));
    if (progress_) progress_("weights", std::min(done, total_bytes_ - 1), total_bytes_);
  }

  const MatrixSlot& router_slot(int32_t index) const {
    const std::string module = layout_.layer_scopes[index] + std::string(spec_.names->router);
    return *std::ranges::find(layout_.matrices, module, &MatrixSlot::module);
  }

  static int32_t expert_of(const MatrixSlot& slot) { return slot.runs.front().row / slot.weight.num_outputs; }

  // Calls `visit` with each of the slot's rows as stored, and as its weight, or its expert's, numbers it.
  static void for_each_row(const MatrixSlot& slot, const std::function<void(int64_t stored, int64_t row)>& visit) {
    for (const RowRun& run : slot.runs) {
      for (int32_t i = 0; i < run.count; ++i) visit(run.stored_row + i, (run.row + i) % slot.weight.num_outputs);
    }
  }

  void read_rows(const MatrixSlot& slot, HostMatrix& values) const {
    const StoredTensor& tensor = *checkpoint_.find(slot.name);
    const int32_t size = slot.weight.num_inputs;
    if (values.num_rows() == 0) values = HostMatrix(slot.weight.num_outputs, size);
    for_each_row(slot, [&](int64_t stored, int64_t row) {
      convert(&tensor.bytes[stored * size * size_of(*tensor.dtype)], *tensor.dtype, values[row], DType::fp32, size);
      if (!std::all_of(values[row], values[row] + size, [](float value) { return std::isfinite(value); })) {
        fail("{} stores {} with values that are not finite. Download it again.", checkpoint_.source, slot.name);
      }
    });
    Safetensors::release(tensor.bytes);
  }

  void quantize_layer(int32_t index) {
    std::vector<const MatrixSlot*> slots;
    ObservedLayer layer{.index = index};
    for (const MatrixSlot& slot : layout_.matrices) {
      if (slot.projection == nullptr || slot.layer != index) continue;
      slots.push_back(&slot);
      layer.weights[slot.site].resize(slot.weight.num_experts);
      read_rows(slot, layer.weights[slot.site][expert_of(slot)].values);
    }
    if (spec_.layers[index].has_experts) read_rows(router_slot(index), layer.router);
    // Scales are stored in the weights' type, since transformers would round them to it.
    const DType dtype = *checkpoint_.find(slots.front()->name)->dtype;

    // GPTQ hands the next layer what this one computes once rounded, so that it can allow for that.
    if (observer_) {
      observer_->run(layer, {.observe = true, .products = uses("awq") || uses("gptq"), .advance = !uses("gptq")},
                     [&](double done) { report(index, 0.5 * done); });
    }
    if (uses("smoothquant") || uses("awq")) {
      smooth_layer(algebra_, uses("awq") ? Smoothing::awq : Smoothing::smoothquant, how_, spec_, dtype, layout_, layer);
      write_smoothed(layer);
    }
    for (size_t first = 0, next = 0; first < slots.size(); first = next) {
      const Site site = slots[first]->site;
      const int32_t expert = expert_of(*slots[first]);
      const RoundedWeight rounded = round(layer.weights[site][expert], dtype);
      for (; next < slots.size() && slots[next]->site == site && expert_of(*slots[next]) == expert; ++next) {
        write_module(*slots[next], rounded, layer.weights[site], dtype);
      }
      report(index, 0.5 + 0.3 * static_cast<double>(next) / static_cast<double>(slots.size()));
    }
    if (recipe_.kv_scales) {
      const std::string attention = attention_scope(spec_, layout_, index);
      write_scale(attention + "k_scale", symmetric_scale(layer.largest_key, true), dtype);
      write_scale(attention + "v_scale", symmetric_scale(std::ranges::max(layer.largest_values), true), dtype);
    }
    if (uses("gptq") && index + 1 < spec_.num_layers) {
      observer_->run(layer, {.advance = true}, [&](double done) { report(index, 0.8 + 0.2 * done); });
    }
  }

  RoundedWeight round(ObservedWeight& weight, DType dtype) {
    // With 8 bits, clipping gains next to nothing.
    const bool clips = how_.codes == Codes::int4 && (uses("awq") || uses("gptq"));
    std::vector<GroupScale> groups =
        choose_scales(algebra_, how_, dtype, weight.values, clips ? &weight.inputs.products : nullptr);
    if (uses("gptq"))
      return round_with_feedback(algebra_, how_, weight.values, std::move(groups), weight.inputs.products);
    return round_to_nearest(algebra_, how_, weight.values, std::move(groups));
  }

  void write_scale(std::string name, float scale, DType dtype) {
    scale = storable_scale(scale, dtype);
    writer_.add_floats(std::move(name), {1}, dtype, {&scale, 1});
  }

  void write_module(const MatrixSlot& slot, const RoundedWeight& whole, const std::vector<ObservedWeight>& experts,
                    DType dtype) {
    const int64_t size = slot.weight.num_inputs;
    const int64_t num_groups = how_.num_groups(slot.weight.num_inputs);
    RoundedWeight part{std::vector<GroupScale>(slot.num_rows * num_groups), std::vector<uint8_t>(slot.num_rows * size)};
    for_each_row(slot, [&](int64_t stored, int64_t row) {
      std::copy_n(&whole.groups[row * num_groups], num_groups, &part.groups[stored * num_groups]);
      std::copy_n(&whole.codes[row * size], size, &part.codes[stored * size]);
    });
    replace(slot.name);
    writer_.add_codes(slot.module, part, slot.weight.num_inputs, dtype);
    if (!recipe_.static_inputs) return;
    // Experts share a scale when they run, and no token may have reached this one.
    float largest = 0;
    for (const ObservedWeight& expert : experts) largest = std::max(largest, std::ranges::max(expert.inputs.largest));
    write_scale(slot.module + ".input_scale", symmetric_scale(largest, how_.input == InputCodes::fp8), dtype);
  }

  // The plain tensors that smoothing may have changed.
  void write_smoothed(const ObservedLayer& layer) {
    for (const VectorSlot& slot : layout_.vectors) {
      if (!slot.name.starts_with(layout_.layer_scopes[layer.index])) continue;
      std::vector<float> values(slot.size);
      for (const RowRun& run : slot.runs) {
        for (int32_t i = 0; i < run.count; ++i) values[run.stored_row + i] = slot.data[run.row + i] - slot.offset;
      }
      writer_.add_floats(slot.name, {slot.size}, replace(slot.name), values);
    }
    if (layer.router.num_rows() == 0) return;
    const MatrixSlot& slot = router_slot(layer.index);
    std::vector<float> values;
    for (int32_t row = 0; row < slot.num_rows; ++row)
      values.insert(values.end(), layer.router[row], layer.router[row] + spec_.width);
    writer_.add_floats(slot.name, slot.shape, replace(slot.name), values);
  }

  const Recipe& recipe_;
  Quantization how_;
  const Progress& progress_;
  Checkpoint checkpoint_;
  const ModelSpec& spec_;
  CheckpointWriter writer_;
  std::unique_ptr<Backend> backend_;
  Algebra algebra_;
  Layout layout_;
  std::optional<Observer> observer_;       // with calibration text
  std::set<const StoredTensor*> written_;  // of the source
  int64_t total_bytes_ = 0;
};

}  // namespace

void check_recipe(const Recipe& recipe) {
  if (recipe.to.empty()) fail("--to needs a mode: fp8, int8, w8a16, w4a16 or w4a8.");
  const Quantization how = quantization_of(recipe);
  const std::string& method = recipe.method;
  if (method != "rtn" && method != "smoothquant" && method != "awq" && method != "gptq") {
    fail("--method is {:?}, but must be rtn, smoothquant, awq or gptq.", method);
  }
  if (how.input == InputCodes::none && (method == "smoothquant" || recipe.static_inputs)) {
    fail("{} is for modes that round their inputs, and {} does not. Use fp8, int8 or w4a8.",
         recipe.static_inputs ? "--static-inputs" : "--method smoothquant", recipe.to);
  }
  if (method == "awq" && how.codes != Codes::int4 && how.input != InputCodes::none) {
    fail("--method awq is for w4a16, w4a8 and w8a16. For {}, use smoothquant or gptq.", recipe.to);
  }
  const std::string observer = method != "rtn"        ? "--method " + method
                               : recipe.static_inputs ? "--static-inputs"
                               : recipe.kv_scales     ? "--kv-scales"
                                                      : "";
  if (!observer.empty() && !recipe.calibration)
    fail("{} needs text to run the model on. Add --calibration FILE.", observer);
  if (observer.empty() && recipe.calibration) {
    fail("--calibration has no effect with --method rtn. Choose another method, or leave it out.");
  }
  if (recipe.calibration_tokens < 2)
    fail("--calibration-tokens is {}, but must be at least 2.", recipe.calibration_tokens);
  if (recipe.context < 2) fail("--context is {}, but must be at least 2.", recipe.context);
  if (recipe.threads && (*recipe.threads < 1 || *recipe.threads > max_cpu_threads)) {
    fail("--threads is {}, but must be from 1 to {}.", *recipe.threads, max_cpu_threads);
  }
}

void check_job(const fs::path& model_folder, const fs::path& out, const Recipe& recipe) {
  check_recipe(recipe);
  refuse_existing(out);
  const ModelSpec spec = read_model_spec(model_folder);
  if (spec.quantization.is_stored_quantized()) {
    fail("{} is already quantized, to {}. Start from the original model.", model_folder.string(),
         spec.quantization.describe());
  }
  if (spec.names->transposed) {
    fail("compressed-tensors cannot describe the transposed weights of {} models. Use --quantize instead.",
         spec.family);
  }
  const int32_t group_size = quantization_of(recipe).group_size;
  for (const LayerSpec& layer : spec.layers) {
    for (const Site site : sites) {
      const int32_t num_inputs = shape_of(spec, layer, site).num_inputs;
      if (group_size == 0 || num_inputs % group_size == 0) continue;
      fail(
          "{} has weights with {} inputs, which compressed-tensors cannot split into groups of {}. Choose a "
          "--group-size that divides them, or 0.",
          model_folder.string(), num_inputs, group_size);
    }
  }
}

void quantize_checkpoint(const fs::path& model_folder, const fs::path& out, const Recipe& recipe,
                         const Progress& progress) {
  check_job(model_folder, out, recipe);
  Quantizer(model_folder, out, recipe, progress).run(model_folder);
}

}  // namespace tessera
