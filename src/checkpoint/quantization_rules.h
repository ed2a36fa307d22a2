// What the settings of every maker of quantized checkpoints come to: an ordered list of rules over modules' names.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

#include "checkpoint/quantization_plan.h"

namespace tessera {

struct QuantizationRule {
  std::function<bool(std::string_view module)> matches;
  ModuleFormat format;
};

// The first rule that matches a module decides, and a module that none matches is plain. Empty for a plain checkpoint.
std::vector<QuantizationRule> read_quantization_rules(const std::filesystem::path& folder);

// Why no back end runs the combination, or nothing if it is one of those in ops/quantization.h.
std::string_view why_unsupported(const Quantization& quantization);

}  // namespace tessera
