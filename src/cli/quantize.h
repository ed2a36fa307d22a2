// The commands that quantize a model and measure what that cost it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "calibrate/quantize.h"
#include "cli/commands.h"

namespace tessera::cli {

struct PerplexityArguments {
  std::filesystem::path file;
  std::optional<int32_t> context;  // tokens in each window
};

struct QuantizeArguments : Recipe {
  std::filesystem::path out;
};

// Throws an Error if the arguments contradict each other.
void check_quantize_arguments(const QuantizeArguments& arguments);

int perplexity(const ModelArguments& model, const PerplexityArguments& arguments, bool json);
int quantize(const std::string& model, const QuantizeArguments& arguments);

}  // namespace tessera::cli
