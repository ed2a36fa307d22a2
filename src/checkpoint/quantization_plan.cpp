#include "checkpoint/quantization_plan.h"

#include <algorithm>
#include <vector>

#include "base/format.h"
#include "checkpoint/quantization_rules.h"

namespace tessera {
namespace {

struct Mode {
  std::string_view name;
  Quantization defaults;
};

constexpr Mode modes[] = {
    {"fp8", {Codes::fp8, InputCodes::fp8}},
    {"int8", {Codes::int8, InputCodes::int8}},
    {"w8a16", {Codes::int8, InputCodes::none}},
    {"w4a16", {Codes::int4, InputCodes::none, true, 128}},
    {"w4a8", {Codes::int4, InputCodes::fp8, true, 128}},
};

std::string describe_mode(const Quantization& quantization) {
  if (quantization.group_size == 0) return std::string(name_of(quantization));
  return format_text("{} in groups of {}", name_of(quantization), quantization.group_size);
}

// Stored codes stay as they are, so a mode can only choose how the inputs are rounded.
void apply_mode(const std::string& folder, const QuantizeOptions& options, Quantization& stored) {
  const Quantization asked = parse_quantization(options);
  Quantization changed = stored;
  changed.input = asked.input;
  if (asked.codes != stored.codes || options.group_size.value_or(stored.group_size) != stored.group_size ||
      !why_unsupported(changed).empty()) {
    fail("{} is already quantized, to {}, which cannot run as {}. Leave out --quantize, or use the original model.",
         folder, describe_mode(stored), options.group_size ? describe_mode(asked) : options.mode);
  }
  stored = changed;
}

}  // namespace

std::string_view why_unsupported(const Quantization& how) {
  if (how.codes == Codes::fp8) {
    if (how.zero_points) return "FP8 weights have no zero points";
    if (how.input == InputCodes::int8) return "FP8 weights take FP8 inputs";
    return how.group_size % 128 == 0 ? "" : "groups of FP8 weights must be a multiple of 128";
  }
  if (how.input == InputCodes::int8) {
    if (how.codes == Codes::int4) return "4-bit weights take 16-bit or FP8 inputs";
    return how.group_size == 0 && !how.zero_points ? "" : "weights with INT8 inputs have no groups or zero points";
  }
  if (how.input == InputCodes::fp8 && how.codes == Codes::int8) return "INT8 weights take 16-bit or INT8 inputs";
  return how.group_size % 32 == 0 ? "" : "groups must be a multiple of 32";
}

Quantization parse_quantization(const QuantizeOptions& options) {
  if (options.mode.empty()) {
    if (options.group_size) fail("--group-size has no effect without --quantize. Add that, or leave this out.");
    return {};
  }
  const Mode* mode = std::ranges::find(modes, options.mode, &Mode::name);
  if (mode == std::end(modes)) {
    fail("the quantization mode is {:?}, but must be fp8, int8, w8a16, w4a16 or w4a8.", options.mode);
  }
  Quantization quantization = mode->defaults;
  quantization.group_size = options.group_size.value_or(quantization.group_size);
  if (quantization.group_size < 0 || quantization.group_size > max_group_size) {
    fail("--group-size is {}, but must be from 0, a whole row, to {}.", quantization.group_size, max_group_size);
  }
  if (const std::string_view reason = why_unsupported(quantization); !reason.empty()) {
    fail("--group-size is {}, but {}. 0 gives each row one scale.", quantization.group_size, reason);
  }
  return quantization;
}

std::string_view name_of(const Quantization& quantization) {
  for (const Mode& mode : modes) {
    if (mode.defaults.codes == quantization.codes && mode.defaults.input == quantization.input) return mode.name;
  }
  return quantization.codes == Codes::none ? "none" : "fp8 weights alone";
}

struct QuantizationPlan::Rules {
  std::vector<QuantizationRule> list;
};

QuantizationPlan::QuantizationPlan(const std::filesystem::path& folder, const QuantizeOptions& options) {
  const Quantization asked = parse_quantization(options);
  std::vector<QuantizationRule> list = read_quantization_rules(folder);
  for (QuantizationRule& rule : list) {
    Quantization& stored = rule.format.quantization;
    if (stored.codes == Codes::none) continue;
    if (asked.codes != Codes::none) apply_mode(folder.string(), options, stored);
    if (stored.codes == Codes::fp8 && stored.input == InputCodes::none) {
      fail("{} has FP8 weights for 16-bit inputs, which is not supported. Add --quantize fp8 to round the inputs too.",
           folder.string());
    }
  }
  if (list.empty() && asked.codes != Codes::none) list.push_back({[](std::string_view) { return true; }, {asked}});
  if (!list.empty()) rules_ = std::make_shared<const Rules>(Rules{std::move(list)});
}

ModuleFormat QuantizationPlan::format_of(std::string_view module) const {
  if (!rules_) return {};
  for (const QuantizationRule& rule : rules_->list) {
    if (rule.matches(module)) return rule.format;
  }
  return {};
}

std::string QuantizationPlan::describe() const {
  if (!rules_) return "none";
  std::vector<std::string> seen;
  std::string text;
  for (const QuantizationRule& rule : rules_->list) {
    const std::string mode = describe_mode(rule.format.quantization);
    if (rule.format.quantization.codes == Codes::none || std::ranges::count(seen, mode) > 0) continue;
    text += (seen.empty() ? "" : " and ") + mode;
    seen.push_back(mode);
  }
  return text;
}

bool QuantizationPlan::is_stored_quantized() const {
  return rules_ && std::ranges::any_of(rules_->list, [](const QuantizationRule& rule) {
           return rule.format.storage != Storage::plain;
         });
}

}  // namespace tessera
