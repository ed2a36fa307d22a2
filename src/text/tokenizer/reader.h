// Builds a tokenizer's pipeline from its JSON files.
#pragma once

#include <filesystem>
#include <string_view>

#include "text/tokenizer/pipeline.h"

namespace tessera {

TokenizerPipeline parse_tokenizer(std::string_view tokenizer_json);

// tokenizer.json, with the tokens that tokenizer_config.json and special_tokens_map.json add.
TokenizerPipeline read_tokenizer(const std::filesystem::path& folder);

}  // namespace tessera
