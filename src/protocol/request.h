// One request, as every front end states it: read from JSON, or filled in from a command line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json.h"

namespace tessera::protocol {

inline constexpr size_t max_request_bytes = size_t{32} << 20;
inline constexpr size_t max_stop_strings = 64;
inline constexpr size_t max_stop_string_bytes = 4096;
inline constexpr size_t max_stop_token_ids = 256;

// What is left empty comes from the checkpoint's generation_config.json, then from OpenAI's defaults.
struct Options {
  std::optional<int32_t> max_tokens;
  std::optional<float> temperature;
  std::optional<int32_t> top_k;
  std::optional<float> top_p;
  std::optional<int64_t> seed;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::string cache_salt;
};

// Fails, naming the option, unless each is in its range.
void check_options(const Options& options);

// What a chat template is given.
struct Chat {
  std::shared_ptr<const Json> messages;            // objects, each with a role and a content that are strings
  std::shared_ptr<const Json> tools;               // may be null
  std::shared_ptr<const Json> template_variables;  // may be null
  bool add_generation_prompt = true;
};

struct Message {
  std::string role;
  std::string content;
};

// `template_variables` is the text of a JSON object, or empty.
Chat chat_of(std::span<const Message> messages, std::string_view template_variables = {});

struct Request {
  std::variant<std::string, std::vector<int32_t>, Chat> prompt;
  Options options;
  std::optional<bool> add_special_tokens;  // by default a text gets them and a chat does not
  bool return_token_ids = false;
  std::optional<std::string> model;       // only repeated in the response
  std::shared_ptr<const Json> custom_id;  // likewise; may be null
};

// Reads one JSON object. `source` names the text in errors: "line 7".
Request parse_request(std::string_view text, std::string_view source);

}  // namespace tessera::protocol
