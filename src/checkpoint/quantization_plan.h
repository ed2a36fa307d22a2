// How each projection of a model is quantized: as its checkpoint's settings say, or as --quantize asks.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ops/quantization.h"

namespace tessera {

inline constexpr const char* modelopt_settings_file = "hf_quant_config.json";
inline constexpr int32_t max_group_size = 1 << 20;

struct QuantizeOptions {
  std::string mode;                   // fp8, int8, w8a16, w4a16 or w4a8; empty runs a checkpoint as it is
  std::optional<int32_t> group_size;  // 0 is a whole row; unset is the mode's default
};

// What the options ask of a plain weight. Throws an Error that names the option at fault.
Quantization parse_quantization(const QuantizeOptions& options);

// The mode's name, or "none".
std::string_view name_of(const Quantization& quantization);

// Whose names and bit order a module's tensors have.
enum class Storage : uint8_t {
  plain,   // `weight` in a float type, which is rounded while loading if it has a quantization
  bytes,   // `weight` with a byte for each code
  packed,  // compressed-tensors' `weight_packed`
  awq,
  gptq,
  gptq_v2,
};

struct ModuleFormat {
  Quantization quantization;
  Storage storage = Storage::plain;
  int32_t scale_rows = 1;      // consecutive rows that share their stored scales; 0 is all of them
  bool static_inputs = false;  // the checkpoint holds one scale for all inputs
  bool ordered = false;        // the checkpoint says which group each input is in, so a Linear needs an input order

  bool operator==(const ModuleFormat&) const = default;
};

// Cheap to copy.
class QuantizationPlan {
 public:
  // Quantizes nothing.
  QuantizationPlan() = default;
  // Reads config.json and hf_quant_config.json. Throws an Error that names any setting that is not supported.
  QuantizationPlan(const std::filesystem::path& folder, const QuantizeOptions& options);

  // `module` is a projection's whole name in the checkpoint: "model.layers.0.mlp.up_proj". Tables, the head and routers
  // are never quantized, so nothing asks about them.
  ModuleFormat format_of(std::string_view module) const;

  // The modes in use, for people: "none", "w4a16 in groups of 128".
  std::string describe() const;

  // Whether the checkpoint's own settings say that it is quantized.
  bool is_stored_quantized() const;

 private:
  struct Rules;
  std::shared_ptr<const Rules> rules_;
};

}  // namespace tessera
