// Makes a quantized checkpoint from a plain one, on the CPU and a layer at a time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "tessera/progress.h"

namespace tessera {

// Named as the flags of `tessera quantize`.
struct Recipe {
  std::string to;  // a mode of --quantize
  std::optional<int32_t> group_size;
  std::string method = "rtn";  // rtn, smoothquant, awq or gptq
  std::optional<std::filesystem::path> calibration;
  int32_t calibration_tokens = 32768;  // at most
  int32_t context = 512;               // tokens in each window of the calibration text, at most
  bool static_inputs = false;
  bool kv_scales = false;
  std::optional<int32_t> threads;
};

// Throws an Error if the options contradict each other.
void check_recipe(const Recipe& recipe);

// Throws an Error for all that can be known to fail without the weights.
void check_job(const std::filesystem::path& model_folder, const std::filesystem::path& out, const Recipe& recipe);

// Creates the folder `out`, whole or not at all.
void quantize_checkpoint(const std::filesystem::path& model_folder, const std::filesystem::path& out,
                         const Recipe& recipe, const Progress& progress = {});

}  // namespace tessera
