// Checks a schema's keywords, reads them, and validates the values that it lists.
#include "grammar/schema.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/format.h"
#include "grammar/pattern.h"

namespace tessera::grammar {
namespace {

constexpr int max_descent = 512;
constexpr int64_t max_count = 1'000'000'000;  // more than any reply holds

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

bool is_whole(const Json& value) { return value.is_number() && std::floor(value.get<double>()) == value.get<double>(); }

bool is_names(const Json& value) {
  return value.is_array() && std::all_of(value.begin(), value.end(), [](const Json& name) { return name.is_string(); });
}

bool is_type(const Json& value) {
  return value.is_string() && is_among(value.get_ref<const std::string&>(),
                                       {"null", "boolean", "integer", "number", "string", "array", "object"});
}

// By address, which spares comparing each value of an enum with all the others.
bool is_element(const Json& value, const Json& array) {
  const auto& elements = array.get_ref<const Json::array_t&>();
  return std::less_equal()(elements.data(), &value) && std::less()(&value, elements.data() + elements.size());
}

// Unlike ==, it does not mind the order of keys.
bool are_equal(const Json& a, const Json& b, Budget& budget) {
  budget.spend(a.is_string() ? 1 + a.get_ref<const std::string&>().size() / 64 : 1);
  if (!a.is_structured() || a.type() != b.type()) return a == b;
  if (a.size() != b.size()) return false;
  if (a.is_object()) budget.spend(a.size() * a.size());
  for (auto item = a.begin(); item != a.end(); ++item) {
    const auto other = a.is_object() ? b.find(item.key()) : b.begin() + (item - a.begin());
    if (other == b.end() || !are_equal(*item, *other, budget)) return false;
  }
  return true;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = text[i];
    if (byte == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 2] + 1, byte, 16).ec == std::errc()) {
      i += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

}  // namespace

std::string_view type_of(const Json& value) { return is_whole(value) ? "integer" : value.type_name(); }

Schema::Schema(std::string_view text, Budget& budget)
    : root_(std::make_unique<Json>(parse_json(text, "it"))), budget_(budget) {
  if (!root_->is_object() && !root_->is_boolean()) fail("it must be an object, not {}.", root_->type_name());
  if (const Json* draft = find(*root_, "$schema"); draft != nullptr && draft->is_string()) {
    references_stand_alone_ = draft->get<std::string>().find("/draft-0") != std::string::npos;
  }
  std::vector<Place> pending{{root_.get(), "#"}};
  while (!pending.empty()) {
    const Place place = std::move(pending.back());
    pending.pop_back();
    if (pointers_.try_emplace(place.node, place.pointer).second) check(place, pending);
  }
}

Schema::~Schema() = default;

void Schema::refuse(const Json& node, std::string_view keyword, std::string_view reason) const {
  fail("`{}` at {:.200} cannot be enforced: {}", keyword, pointers_.at(&node), reason);
}

void Schema::check(const Place& place, std::vector<Place>& pending) {
  const Json& node = *place.node;
  if (node.is_boolean()) return;
  Place inside = place;
  for (const char* keyword : {"$id", "id"}) {
    const Json* id = find(node, keyword);
    inside.has_own_base |=
        &node != root_.get() && id != nullptr && id->is_string() && !id->get<std::string>().starts_with('#');
  }
  for (auto entry = node.begin(); entry != node.end(); ++entry) {
    if (find(node, entry.key()) != nullptr) check_keyword(inside, entry.key(), *entry, pending);
  }
}

void Schema::check_keyword(const Place& place, const std::string& keyword, const Json& value,
                           std::vector<Place>& pending) {
  const Json& node = *place.node;
  const auto expect = [&](bool holds, std::string_view what) {
    if (!holds) refuse(node, keyword, format_text("it must be {}.", what));
  };
  const auto add_schema = [&](const Json& child, const std::string& step) {
    expect(child.is_object() || child.is_boolean(), step.empty() ? "a schema" : "made of schemas");
    budget_.spend(place.pointer.size() + step.size());
    pending.push_back({&child, place.pointer + "/" + keyword + step, place.has_own_base});
  };

  if (is_among(keyword, {"contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}) ||
      (keyword == "uniqueItems" && value != false && sizes(node, "Items").second > 1)) {
    refuse(node, keyword, "it is not supported. Remove it.");
  } else if (is_among(keyword, {"allOf", "anyOf", "oneOf", "prefixItems"}) ||
             (keyword == "items" && value.is_array())) {
    expect(value.is_array(), "an array of schemas");
    for (size_t i = 0; i < value.size(); ++i) add_schema(value[i], format_text("/{}", i));
  } else if (is_among(keyword, {"items", "additionalItems", "additionalProperties", "propertyNames", "not", "if",
                                "then", "else"})) {
    add_schema(value, "");
  } else if (is_among(keyword,
                      {"properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"})) {
    expect(value.is_object(), "an object");
    for (auto entry = value.begin(); entry != value.end(); ++entry) {
      if (keyword == "patternProperties") add_pattern(node, keyword, entry.key());
      if (!keyword.starts_with("depend") || !is_names(*entry)) add_schema(*entry, "/" + entry.key());
    }
  } else if (keyword == "$ref") {
    expect(value.is_string(), "a string");
    pending.push_back(resolve(place, value.get<std::string>()));
    references_[&node] = pending.back().node;
  } else if (keyword == "type") {
    expect(is_type(value) || (value.is_array() && std::all_of(value.begin(), value.end(), is_type)),
           "null, boolean, integer, number, string, array or object, or an array of those");
  } else if (keyword == "enum") {
    expect(value.is_array(), "an array");
  } else if (keyword == "required") {
    expect(is_names(value), "an array of strings");
  } else if (is_among(keyword, {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"})) {
    expect(is_whole(value) && value.get<double>() >= 0, "a whole number that is not negative");
  } else if (is_among(keyword, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})) {
    expect(value.is_number() || (value.is_boolean() && keyword.starts_with("exclusive")), "a number");
  } else if (keyword == "multipleOf") {
    expect(is_whole(value) && value.get<double>() >= 1 && value.get<double>() <= max_multiple,
           format_text("a whole number from 1 to {}", max_multiple));
  } else if (keyword == "pattern") {
    expect(value.is_string(), "a string");
    add_pattern(node, keyword, value.get<std::string>());
  } else if (keyword == "format") {
    expect(value.is_string() && value != "regex", "a string other than \"regex\"");
    const std::string name = value.get<std::string>();
    if (formats_.contains(name)) return;
    if (const std::string text = format_pattern(name); !text.empty()) formats_[name] = texts_matching(text, budget_);
  }
}

Schema::Place Schema::resolve(const Place& place, const std::string& reference) const {
  if (place.has_own_base) refuse(*place.node, "$ref", "it is under an `$id` of its own. Remove that.");
  if (reference != "#" && !reference.starts_with("#/")) {
    refuse(*place.node, "$ref", "it must point into this schema, as \"#/$defs/name\" does.");
  }
  try {
    const Json& target = root_->at(Json::json_pointer(percent_decoded(reference.substr(1))));
    if (target.is_object() || target.is_boolean()) return {&target, reference};
  } catch (const Json::exception&) {
    refuse(*place.node, "$ref", "it points at nothing.");
  }
  refuse(*place.node, "$ref", "what it points at is not a schema.");
}

void Schema::add_pattern(const Json& node, std::string_view keyword, const std::string& text) {
  try {
    if (!patterns_.contains(text)) patterns_[text] = texts_containing(text, budget_);
  } catch (const Error& error) {
    refuse(node, keyword, error.what());
  }
}

const Json* Schema::find(const Json& node, std::string_view keyword) const {
  if (!node.is_object()) return nullptr;
  budget_.spend(1 + node.size() / 2);
  const Json* found = nullptr;
  for (const auto& [key, value] : node.get_ref<const Json::object_t&>()) {
    if (key == keyword) {
      found = &value;
    } else if (references_stand_alone_ && key == "$ref") {
      return nullptr;
    }
  }
  return found;
}

std::vector<const Json*> Schema::list(const Json& node, std::string_view keyword) const {
  std::vector<const Json*> elements;
  if (const Json* array = find(node, keyword); array != nullptr && array->is_array()) {
    budget_.spend(array->size());
    for (const Json& element : *array) elements.push_back(&element);
  }
  return elements;
}

const Json* Schema::reference(const Json& node) const {
  const auto entry = references_.find(&node);
  return entry == references_.end() ? nullptr : entry->second;
}

bool Schema::allows_type(const Json& node, std::string_view type) const {
  const Json* types = find(node, "type");
  if (types == nullptr) return true;
  budget_.spend(types->size());
  return std::any_of(types->begin(), types->end(), [&](const Json& allowed) {
    const auto& name = allowed.get_ref<const std::string&>();
    return name == type || (name == "number" && type == "integer");
  });
}

std::vector<Bound> Schema::bounds(const Json& node) const {
  std::vector<Bound> result;
  for (const bool is_upper : {false, true}) {
    const Json* inclusive = find(node, is_upper ? "maximum" : "minimum");
    const Json* exclusive = find(node, is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
    // In draft 4, the exclusive keyword is a flag on the other.
    const bool equal = exclusive == nullptr || *exclusive != true;
    if (inclusive != nullptr) result.push_back({inclusive->get<long double>(), is_upper, equal, !is_upper});
    if (exclusive != nullptr && exclusive->is_number()) {
      result.push_back({exclusive->get<long double>(), is_upper, false, !is_upper});
    }
  }
  return result;
}

std::pair<int64_t, int64_t> Schema::sizes(const Json& node, const std::string& what) const {
  const auto count = [&](const std::string& keyword, int64_t otherwise) {
    const Json* value = find(node, keyword);
    if (value == nullptr || !value->is_number()) return otherwise;
    return static_cast<int64_t>(std::clamp<double>(value->get<double>(), 0, max_count));
  };
  const int64_t max = count("max" + what, max_count);
  return {count("min" + what, 0), max == max_count ? unbounded : max};
}

std::vector<const Json*> Schema::leading_items(const Json& node) const {
  const Json* items = find(node, "items");
  return list(node, items != nullptr && items->is_array() ? "items" : "prefixItems");
}

const Json* Schema::other_items(const Json& node) const {
  const Json* items = find(node, "items");
  return items != nullptr && items->is_array() ? find(node, "additionalItems") : items;
}

std::vector<const Json*> Schema::property_schemas(const Json& node, const std::string& name) const {
  std::vector<const Json*> schemas;
  if (const Json* properties = find(node, "properties")) {
    budget_.spend(properties->size());
    if (const auto entry = properties->find(name); entry != properties->end()) schemas.push_back(&*entry);
  }
  if (const Json* patterns = find(node, "patternProperties")) {
    budget_.spend(patterns->size() * (8 + name.size()));
    for (auto entry = patterns->begin(); entry != patterns->end(); ++entry) {
      if (pattern(entry.key()).contains(name)) schemas.push_back(&*entry);
    }
  }
  const Json* additional = find(node, "additionalProperties");
  if (schemas.empty() && additional != nullptr) schemas.push_back(additional);
  return schemas;
}

std::vector<std::pair<std::string, const Json*>> Schema::dependencies(const Json& node) const {
  std::vector<std::pair<std::string, const Json*>> result;
  for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
    const Json* entries = find(node, keyword);
    if (entries == nullptr) continue;
    budget_.spend(8 * entries->size());
    for (auto entry = entries->begin(); entry != entries->end(); ++entry) result.emplace_back(entry.key(), &*entry);
  }
  return result;
}

const Language* Schema::format(const Json& node) const {
  const Json* name = find(node, "format");
  const auto entry = name == nullptr ? formats_.end() : formats_.find(name->get<std::string>());
  return entry == formats_.end() ? nullptr : &entry->second;
}

Schema::Descent::Descent(const Schema& schema, const Json& node) : depth_(schema.depth_) {
  if (depth_ == max_descent) schema.refuse(node, "$ref", "references go round in a circle, or too deep.");
  ++depth_;
}

bool Schema::validates(const Json& node, const Json& value) const {
  if (node.is_boolean()) return node.get<bool>();
  const Descent descent(*this, node);
  const auto holds = [&](const Json* child) { return child == nullptr || validates(*child, value); };
  const auto equals = [&](const Json* other) { return are_equal(*other, value, budget_); };
  if (!allows_type(node, type_of(value))) return false;
  if (const Json* constant = find(node, "const"); constant != nullptr && !equals(constant)) return false;
  if (const Json* options = find(node, "enum"); options != nullptr && !is_element(value, *options)) {
    if (std::ranges::none_of(list(node, "enum"), equals)) return false;
  }
  if (!holds(reference(node)) || !std::ranges::all_of(list(node, "allOf"), holds)) return false;
  if (find(node, "anyOf") != nullptr && std::ranges::none_of(list(node, "anyOf"), holds)) return false;
  if (find(node, "oneOf") != nullptr && std::ranges::count_if(list(node, "oneOf"), holds) != 1) return false;
  if (const Json* negated = find(node, "not"); negated != nullptr && holds(negated)) return false;
  if (const Json* test = find(node, "if"); test != nullptr && !holds(find(node, holds(test) ? "then" : "else"))) {
    return false;
  }
  return validates_own_keywords(node, value);
}

bool Schema::validates_own_keywords(const Json& node, const Json& value) const {
  const auto fits = [&](const std::string& what, int64_t size) {
    const auto [min, max] = sizes(node, what);
    return size >= min && size <= max;
  };
  if (value.is_number()) {
    const auto number = value.get<long double>();
    const Json* multiple = find(node, "multipleOf");
    return std::ranges::all_of(bounds(node), [&](const Bound& bound) { return bound.allows(number); }) &&
           (multiple == nullptr || std::fmod(number, multiple->get<long double>()) == 0);
  }
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    budget_.spend(text.size());
    const Json* wanted = find(node, "pattern");
    if (!fits("Length", std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; })) ||
        (wanted != nullptr && !pattern(wanted->get<std::string>()).contains(text))) {
      return false;
    }
    // Only the usual strings of a format are known, so another may be in it or not.
    if (const Language* usual = format(node); usual != nullptr && !usual->contains(text)) {
      refuse(node, "format", "a string that the schema lists may not be in that format. Remove one or the other.");
    }
  }
  if (value.is_array()) {
    const std::vector<const Json*> leading = leading_items(node);
    for (size_t i = 0; i < value.size(); ++i) {
      const Json* item = i < leading.size() ? leading[i] : other_items(node);
      if (item != nullptr && !validates(*item, value[i])) return false;
    }
    return fits("Items", value.size());
  }
  return !value.is_object() || (fits("Properties", value.size()) && validates_object(node, value));
}

bool Schema::validates_object(const Json& node, const Json& value) const {
  const auto has_all = [&](const Json& names) {
    budget_.spend(names.size() * value.size());
    return std::all_of(names.begin(), names.end(),
                       [&](const Json& name) { return value.contains(name.get<std::string>()); });
  };
  if (const Json* required = find(node, "required"); required != nullptr && !has_all(*required)) return false;
  for (const auto& [name, asked] : dependencies(node)) {
    budget_.spend(value.size());
    if (value.contains(name) && !(asked->is_array() ? has_all(*asked) : validates(*asked, value))) return false;
  }
  for (auto entry = value.begin(); entry != value.end(); ++entry) {
    if (const Json* names = find(node, "propertyNames"); names != nullptr && !validates(*names, entry.key()))
      return false;
    for (const Json* child : property_schemas(node, entry.key())) {
      if (!validates(*child, *entry)) return false;
    }
  }
  return true;
}

}  // namespace tessera::grammar
