// Reads the members of a request's JSON, saying which one is at fault when a type is wrong.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.h"
#include "base/json.h"
#include "protocol/failure.h"
#include "protocol/request.h"

namespace tessera::protocol {

// Null if the member is left out, or is null, or `object` is no object.
inline const Json* find_member(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

// `name` is the value's place in the request: "messages[2].role".
[[noreturn]] inline void refuse_type(const Json* value, std::string_view name, std::string_view wanted) {
  if (value == nullptr) fail("{} is missing. It must be {}.", name, wanted);
  const std::string found = value->is_structured() ? format_text("an {}", value->type_name())
                            : value->is_string()   ? "a string"
                                                   : value->dump();
  fail("{} is {}, but must be {}.", name, found, wanted);
}

inline Json parse_body(std::string_view text, std::string_view source) {
  if (text.size() > max_request_bytes) fail("{} is longer than the limit of {} MiB.", source, max_request_bytes >> 20);
  Json body = parse_json(text, source);
  if (!body.is_object()) refuse_type(&body, source, "a JSON object");
  return body;
}

inline const std::string& string_of(const Json* value, std::string_view name) {
  if (value == nullptr || !value->is_string()) refuse_type(value, name, "a string");
  return value->get_ref<const std::string&>();
}

inline bool boolean_of(const Json& value, std::string_view name) {
  if (!value.is_boolean()) refuse_type(&value, name, "true or false");
  return value.get<bool>();
}

// 8.0 counts, since data frames write integers so, up to where a double stops holding every integer.
inline bool is_whole(const Json& value) {
  if (!value.is_number_float()) return value.is_number();
  const auto real = value.get<double>();
  return real == std::trunc(real) && std::abs(real) < 0x1p53;
}

inline bool is_int32(const Json& value) {
  return is_whole(value) && std::abs(value.get<double>()) <= std::numeric_limits<int32_t>::max();
}

inline int32_t int32_of(const Json& value, std::string_view name) {
  if (!is_int32(value)) refuse_type(&value, name, "an integer of at most 32 bits");
  return value.get<int32_t>();
}

inline float float_of(const Json& value, std::string_view name) {
  if (!value.is_number() || std::abs(value.get<double>()) > std::numeric_limits<float>::max()) {
    refuse_type(&value, name, "a number that fits a 32-bit float");
  }
  return value.get<float>();
}

inline std::vector<std::string> strings_of(const Json& value, std::string_view name) {
  if (!value.is_array()) refuse_type(&value, name, "an array of strings");
  std::vector<std::string> texts;
  for (const Json& text : value) texts.push_back(string_of(&text, format_text("{}[{}]", name, texts.size())));
  return texts;
}

// A label is copied for each prompt, or repeated in each chunk.
inline void check_label_size(std::string_view name, size_t bytes) {
  constexpr size_t max_bytes = 1024;
  if (bytes > max_bytes) fail("{} has {} bytes, but may have at most {}.", name, bytes, max_bytes);
}

inline std::vector<int32_t> token_ids_of(const Json& value, std::string_view name, std::string_view wanted) {
  if (!value.is_array()) refuse_type(&value, name, wanted);
  std::vector<int32_t> ids;
  ids.reserve(value.size());
  for (const Json& id : value) {
    if (!is_int32(id) || id.get<int32_t>() < 0) refuse_type(&id, format_text("{}[{}]", name, ids.size()), "a token id");
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

}  // namespace tessera::protocol
