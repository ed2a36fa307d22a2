// The commands that quantize a model and measure what that cost it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "cli/commands.h"

namespace tessera::cli {

struct PerplexityArguments {
  std::filesystem::path file;
  std::optional<int32_t> context;  // tokens in each window
};

struct QuantizeArguments {
  std::filesystem::path out;
  std::string to;  // a mode of --quantize
  std::optional<int32_t> group_size;
  std::string method = "rtn";  // rtn, smoothquant, awq or gptq
  std::optional<std::filesystem::path> calibration;
  int32_t calibration_tokens = 65536;  // at most
  int32_t context = 512;               // tokens in each window of the calibration text
  bool static_inputs = false;
  bool kv_scales = false;
  std::optional<int32_t> threads;
};

// Throws an Error if the arguments contradict each other.
void check_quantize_arguments(const QuantizeArguments& arguments);

int perplexity(const ModelArguments& model, const PerplexityArguments& arguments, bool json);
int quantize(const std::string& model, const QuantizeArguments& arguments);

}  // namespace tessera::cli
