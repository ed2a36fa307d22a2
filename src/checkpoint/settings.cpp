#include "checkpoint/settings.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "base/format.h"

namespace tessera {
namespace {

bool is_between(const Json& value, double least, double most) {
  return value.is_number() && value.get<double>() >= least && value.get<double>() <= most;
}

}  // namespace

Settings::Settings(const std::filesystem::path& file)
    : object_(std::make_shared<const Json>(read_json_file(file))), file_(file.string()) {}

const Json* Settings::find(const char* key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Settings::mentions(const char* key) const { return object_->contains(key); }

bool Settings::has(const char* key) const {
  const Json* value = find(key);
  return value != nullptr && !value->empty();
}

std::optional<bool> Settings::flag(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_boolean()) refuse(key, "but it must be true or false");
  return value->get<bool>();
}

std::optional<int32_t> Settings::integer(const char* key, int32_t least, int32_t most) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_number_integer() || !is_between(*value, least, most)) {
    refuse(key, format_text("but it must be a whole number from {} to {}", least, most));
  }
  return value->get<int32_t>();
}

std::optional<double> Settings::number(const char* key, double least, double most) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!is_between(*value, least, most)) refuse(key, format_text("but it must be a number from {} to {}", least, most));
  return value->get<double>();
}

std::optional<std::string> Settings::text(const char* key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_string()) refuse(key, "but it must be a string");
  return value->get<std::string>();
}

std::optional<Settings> Settings::section(const char* key) const {
  if (!has(key)) return {};
  if (!find(key)->is_object()) refuse(key, "but it must be an object");
  Settings inner = *this;
  inner.object_ = {object_, find(key)};
  inner.key_prefix_ += std::string(key) + ".";
  return inner;
}

std::vector<int32_t> Settings::token_ids(const char* key) const {
  std::vector<int32_t> ids;
  if (!has(key)) return ids;
  // Iterating over a number visits it once.
  for (const Json& id : *find(key)) {
    if (find(key)->is_object() || !id.is_number_integer() || !is_between(id, 0, std::numeric_limits<int32_t>::max())) {
      refuse(key, "but it must be a token id or a list of them");
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::vector<std::vector<int32_t>> Settings::token_id_lists(const char* key) const {
  std::vector<std::vector<int32_t>> lists;
  if (!has(key)) return lists;
  const auto is_id = [](const Json& id) {
    return id.is_number_integer() && is_between(id, 0, std::numeric_limits<int32_t>::max());
  };
  for (const Json& list : *find(key)) {
    if (!find(key)->is_array() || !list.is_array() || list.empty() || !std::all_of(list.begin(), list.end(), is_id)) {
      refuse(key, "but it must be a list of lists of token ids");
    }
    lists.push_back(list.get<std::vector<int32_t>>());
  }
  return lists;
}

std::vector<std::string> Settings::texts(const char* key) const {
  std::vector<std::string> items;
  if (!has(key)) return items;
  for (const Json& item : *find(key)) {
    if (!find(key)->is_array() || !item.is_string()) refuse(key, "but it must be a list of strings");
    items.push_back(item.get<std::string>());
  }
  return items;
}

std::vector<std::string> Settings::nested_texts(const char* key) const {
  std::vector<std::string> items;
  if (!has(key)) return items;
  for (const Json& list : *find(key)) {
    for (const Json& item : list) {
      if (!list.is_array() || !item.is_string()) refuse(key, "but it must be a list of lists of strings");
      items.push_back(item.get<std::string>());
    }
  }
  return items;
}

std::vector<int32_t> Settings::integers(const char* key, int32_t least, int32_t most) const {
  std::vector<int32_t> items;
  if (!has(key)) return items;
  for (const Json& item : *find(key)) {
    if (!find(key)->is_array() || !item.is_number_integer() || !is_between(item, least, most)) {
      refuse(key, format_text("but it must be a list of whole numbers from {} to {}", least, most));
    }
    items.push_back(item.get<int32_t>());
  }
  return items;
}

std::vector<double> Settings::numbers(const char* key, double least, double most) const {
  std::vector<double> items;
  if (!has(key)) return items;
  for (const Json& item : *find(key)) {
    if (!find(key)->is_array() || !is_between(item, least, most)) {
      refuse(key, format_text("but it must be a list of numbers from {} to {}", least, most));
    }
    items.push_back(item.get<double>());
  }
  return items;
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> names;
  for (const auto& item : object_->items()) names.push_back(item.key());
  return names;
}

bool Settings::equals(const char* key, std::string_view json) const {
  const Json* value = find(key);
  return value != nullptr && *value == parse_json(json, key);
}

std::string Settings::describe(const char* key) const {
  constexpr size_t longest = 80;
  const std::string value = object_->at(key).dump(-1, ' ', /*ensure_ascii=*/true);
  return format_text("{}{} = {}{}", key_prefix_, key, value.substr(0, longest), value.size() > longest ? "..." : "");
}

void Settings::refuse(const char* key, std::string_view complaint) const {
  fail("{} has {}, {}", file_, mentions(key) ? describe(key) : "no " + key_prefix_ + key, complaint);
}

}  // namespace tessera
