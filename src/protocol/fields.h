// Reads the members of a request's JSON, saying which one is at fault when a type is wrong.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/format.h"
#include "base/json.h"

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

inline const std::string& string_of(const Json* value, std::string_view name) {
  if (value == nullptr || !value->is_string()) refuse_type(value, name, "a string");
  return value->get_ref<const std::string&>();
}

}  // namespace tessera::protocol
