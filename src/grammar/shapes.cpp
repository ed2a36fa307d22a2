// Starts from every kind of value and narrows by one node at a time. Logic splits a shape into several.
#include "grammar/shapes.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "base/format.h"

namespace tessera::grammar {
namespace {

using Kind = Shape::Kind;
using Presence = Property::Presence;

constexpr size_t max_shapes = 1024;

bool is_of_kind(const Json& value, Kind kind) {
  return (kind == Kind::number && value.is_number()) || (kind == Kind::string && value.is_string()) ||
         (kind == Kind::array && value.is_array()) || (kind == Kind::object && value.is_object());
}

// As in minLength, minItems and minProperties.
std::string size_word(Kind kind) {
  return kind == Kind::string ? "Length" : kind == Kind::array ? "Items" : "Properties";
}

size_t steps_to_copy(const Shape& shape) {
  return 64 + shape.nodes.size() + shape.values.size() + shape.numbers.bounds.size() + shape.shunned_patterns.size() +
         shape.shunned_strings.size() + 8 * (shape.leading_items.size() + shape.properties.size());
}

Shape in_doubt(Shape shape, const Term& term) {
  shape.doubt = term;
  return shape;
}

bool is_doubted(const Shape& shape) { return shape.doubt.has_value(); }

// The keyword to blame when a node makes too many shapes.
std::string_view splitting_keyword(const Json& node) {
  for (const char* keyword :
       {"oneOf", "if", "not", "dependencies", "dependentRequired", "dependentSchemas", "allOf", "$ref"}) {
    if (node.contains(keyword)) return keyword;
  }
  return "anyOf";
}

std::vector<const Json*> listed_values(const Schema& schema, const Json& node) {
  const Json* constant = schema.find(node, "const");
  return constant != nullptr ? std::vector{constant} : schema.list(node, "enum");
}

}  // namespace

void add_term(Terms& terms, const Term& term) {
  if (term.node != nullptr && std::ranges::find(terms, term) == terms.end()) terms.push_back(term);
}

ShapeFinder::ShapeFinder(const Schema& schema)
    : schema_(schema), constants_(std::make_unique<Json>(Json::array({nullptr, true, false}))) {}

ShapeFinder::~ShapeFinder() = default;

std::vector<const Shape*> ShapeFinder::find(const Terms& terms) {
  std::vector<const Shape*> likely;
  std::vector<const Shape*> unlikely;
  const Shape* doubted = nullptr;
  const Shape* missed = nullptr;
  for (const Shape& shape : *expand(terms)) {
    const bool is_likely = shape.is_asked_for || !shape.is_unlikely;
    if (!shape.doubt) {
      (is_likely ? likely : unlikely).push_back(&shape);
    } else if (is_likely) {
      (shape.is_missed ? missed : doubted) = &shape;
    }
  }
  if (missed == nullptr && likely.empty()) missed = doubted;
  if (missed != nullptr) {
    schema_.refuse(*missed->doubt->owner, missed->doubt->keyword,
                   "no grammar rules out exactly the values that match there. Use `anyOf`, or a distinct `const`.");
  }
  return likely.empty() ? unlikely : likely;
}

Terms ShapeFinder::item_terms(const Shape& array, size_t index) const {
  Terms terms;
  for (const Json* node : array.nodes) {
    const std::vector<const Json*> leading = schema_.leading_items(*node);
    add_term(terms, {index < leading.size() ? leading[index] : schema_.other_items(*node)});
  }
  if (index < array.leading_items.size()) {
    for (const Term& term : array.leading_items[index]) add_term(terms, term);
  }
  return terms;
}

Terms ShapeFinder::property_terms(const Shape& object, const Property& property) const {
  Terms terms;
  for (const Json* node : object.nodes) {
    for (const Json* child : schema_.property_schemas(*node, property.name)) add_term(terms, {child});
  }
  for (const Term& term : property.terms) add_term(terms, term);
  return terms;
}

// Null while a recursive schema asks about itself.
const Shapes* ShapeFinder::expand(const Terms& terms) {
  schema_.budget().spend(terms.size() * terms.size());
  const auto [entry, is_new] = expanded_.try_emplace(terms);
  if (!is_new) return entry->second ? &*entry->second : nullptr;
  const Schema::Descent descent(schema_, terms.empty() ? schema_.root() : *terms[0].node);

  Shapes shapes{{Kind::listed}, {Kind::number}, {Kind::string}, {Kind::array}, {Kind::object}};
  for (const Json& constant : *constants_) shapes[0].values.push_back(&constant);
  for (const bool negated : {false, true}) {
    for (const Term& term : terms) {
      if (term.negated == negated) shapes = apply(std::move(shapes), term);
    }
  }
  // Listed values pass through the steps above almost unchecked, since they can be validated outright.
  for (Shape& shape : shapes) {
    std::erase_if(shape.values, [&](const Json* value) {
      return std::ranges::any_of(
          terms, [&](const Term& term) { return schema_.validates(*term.node, *value) == term.negated; });
    });
  }
  std::erase_if(shapes, [&](const Shape& shape) { return is_empty(shape); });
  return &entry->second.emplace(std::move(shapes));
}

bool ShapeFinder::is_empty(const Terms& terms) {
  const Shapes* shapes = expand(terms);
  return shapes != nullptr && shapes->empty();
}

// False when it is not plain to see.
bool ShapeFinder::is_empty(const Shape& shape) {
  if (shape.kind == Kind::listed) return shape.values.empty();
  if (shape.min_size > shape.max_size || (!shape.numbers.integers && !shape.numbers.fractions)) return true;
  schema_.budget().spend(shape.numbers.bounds.size() * shape.numbers.bounds.size());
  for (const Bound& low : shape.numbers.bounds) {
    for (const Bound& high : shape.numbers.bounds) {
      if (!low.below && !high.above && !(low.allows(high.value) && high.allows(low.value))) return true;
    }
  }
  if (shape.kind == Kind::array && shape.min_size > 0 && is_empty(item_terms(shape, 0))) return true;
  return std::ranges::any_of(shape.properties, [&](const Property& property) {
    return property.presence == Presence::required && is_empty(property_terms(shape, property));
  });
}

void ShapeFinder::append(Shapes& shapes, Shapes more, const Json& node, std::string_view keyword) const {
  if (shapes.size() + more.size() > max_shapes) {
    schema_.refuse(node, keyword, format_text("it makes more than {} alternatives. Simplify it.", max_shapes));
  }
  std::ranges::move(more, std::back_inserter(shapes));
}

// False if the shape says the opposite.
bool ShapeFinder::set_presence(Shape& shape, const std::string& name, Presence presence) const {
  schema_.budget().spend(shape.properties.size() + name.size());
  const auto known = std::ranges::find(shape.properties, name, &Property::name);
  if (known == shape.properties.end()) {
    shape.properties.push_back({name, presence});
  } else if (known->presence == Presence::optional) {
    known->presence = presence;
  } else {
    return presence == Presence::optional || presence == known->presence;
  }
  return true;
}

Shapes ShapeFinder::apply(Shapes shapes, const Term& term) {
  if (term.node == nullptr) return term.negated ? Shapes() : std::move(shapes);
  if (term.node->is_boolean()) return term.node->get<bool>() == term.negated ? Shapes() : std::move(shapes);
  const Schema::Descent descent(schema_, *term.node);
  Shapes result;
  for (Shape& shape : shapes) {
    schema_.budget().spend(steps_to_copy(shape));
    if (term.negated) {
      append(result, reject(shape, term), *term.owner, term.keyword);
    } else {
      append(result, require(std::move(shape), *term.node), *term.node, splitting_keyword(*term.node));
    }
  }
  return result;
}

Shapes ShapeFinder::require(Shape shape, const Json& node) {
  if (!require_own_keywords(shape, node)) return {};
  const Kind kind = shape.kind;
  Shapes shapes = apply({std::move(shape)}, {schema_.reference(node)});
  for (const Json* part : schema_.list(node, "allOf")) shapes = apply(std::move(shapes), {part});
  if (schema_.find(node, "anyOf") != nullptr) {
    Shapes any;
    for (const Json* option : schema_.list(node, "anyOf")) append(any, apply(shapes, {option}), node, "anyOf");
    shapes = std::move(any);
  }
  if (schema_.find(node, "oneOf") != nullptr) shapes = require_one_of(shapes, node);
  if (kind == Kind::listed) return shapes;

  if (const Json* test = schema_.find(node, "if")) {
    Shapes either = apply(apply(shapes, {test}), {schema_.find(node, "then")});
    append(either, apply(apply(std::move(shapes), {test, true, &node, "if"}), {schema_.find(node, "else")}), node,
           "if");
    std::erase_if(either, [&](const Shape& way) { return is_empty(way); });
    shapes = std::move(either);
  }
  if (kind == Kind::object) {
    for (const auto& [name, asked] : schema_.dependencies(node)) {
      shapes = require_dependency(shapes, node, name, *asked);
      append(shapes, {}, node, splitting_keyword(node));
    }
  }
  const Json* negated = schema_.find(node, "not");
  return negated == nullptr ? std::move(shapes) : apply(std::move(shapes), {negated, true, &node, "not"});
}

// False if nothing is left.
bool ShapeFinder::require_own_keywords(Shape& shape, const Json& node) const {
  const auto has = [&](std::string_view keyword) { return schema_.find(node, keyword) != nullptr; };
  if (has("const") || has("enum")) {
    Shape listed{.kind = Kind::listed, .values = listed_values(schema_, node), .is_asked_for = true};
    std::erase_if(listed.values, [&](const Json* value) { return !is_of_kind(*value, shape.kind); });
    if (shape.kind == Kind::listed) {
      std::ranges::copy_if(shape.values, std::back_inserter(listed.values),
                           [&](const Json* value) { return schema_.validates(node, *value); });
    }
    shape = std::move(listed);
  }
  shape.is_asked_for |= has("type");
  shape.is_unlikely |= has("properties") ? shape.kind != Kind::object : has("items") && shape.kind != Kind::array;
  if (shape.kind == Kind::listed) {
    std::erase_if(shape.values, [&](const Json* value) { return !schema_.allows_type(node, type_of(*value)); });
    return !shape.values.empty();
  }
  shape.nodes.push_back(&node);

  if (shape.kind == Kind::number) {
    Numbers& numbers = shape.numbers;
    numbers.integers &= schema_.allows_type(node, "integer");
    numbers.fractions &= schema_.allows_type(node, "number") && !has("multipleOf");
    for (const Bound& bound : schema_.bounds(node)) numbers.bounds.push_back(bound);
    if (const Json* multiple = schema_.find(node, "multipleOf")) {
      numbers.multiple = std::lcm(numbers.multiple, multiple->get<int64_t>());
      if (numbers.multiple > max_multiple) schema_.refuse(node, "multipleOf", "with the others, it is too large.");
    }
    return numbers.integers || numbers.fractions;
  }

  const auto [min, max] = schema_.sizes(node, size_word(shape.kind));
  shape.min_size = std::max(shape.min_size, min);
  shape.max_size = std::min(shape.max_size, max);
  if (shape.kind != Kind::object) return schema_.allows_type(node, shape.kind == Kind::string ? "string" : "array");

  if (!schema_.allows_type(node, "object")) return false;
  if (const Json* properties = schema_.find(node, "properties")) {
    for (auto entry = properties->begin(); entry != properties->end(); ++entry) {
      set_presence(shape, entry.key(), Presence::optional);
    }
  }
  return std::ranges::all_of(schema_.list(node, "required"), [&](const Json* name) {
    return set_presence(shape, name->get<std::string>(), Presence::required);
  });
}

Shapes ShapeFinder::require_one_of(const Shapes& shapes, const Json& node) {
  const std::vector<const Json*> options = schema_.list(node, "oneOf");
  Shapes result;
  for (const Json* option : options) {
    Shapes only = apply(shapes, {option});
    for (const Json* other : options) {
      if (std::ranges::all_of(only, [](const Shape& shape) { return shape.kind == Kind::listed; })) break;
      if (other != option) only = apply(std::move(only), {other, true, &node, "oneOf"});
    }
    if (std::ranges::all_of(only, is_doubted)) {
      for (Shape& shape : only) shape.is_missed = true;
    }
    append(result, std::move(only), node, "oneOf");
  }
  return result;
}

Shapes ShapeFinder::require_dependency(const Shapes& shapes, const Json& node, const std::string& name,
                                       const Json& asked) {
  const auto is_met = [&](const Shape& shape) {
    if (!asked.is_array()) return apply({shape}, {&asked, true, &node, splitting_keyword(node)}).empty();
    return std::none_of(asked.begin(), asked.end(), [&](const Json& other) {
      Shape without = shape;
      schema_.budget().spend(steps_to_copy(shape));
      return set_presence(without, other.get<std::string>(), Presence::absent);
    });
  };
  Shapes result;
  for (const Shape& shape : shapes) {
    schema_.budget().spend(2 * steps_to_copy(shape));
    // Shapes that open alike are followed side by side, so none is split without need.
    if (shape.kind == Kind::listed || is_met(shape)) {
      result.push_back(shape);
      continue;
    }
    if (Shape without = shape; set_presence(without, name, Presence::absent)) result.push_back(std::move(without));
    Shape with = shape;
    if (!set_presence(with, name, Presence::required)) continue;
    if (!asked.is_array()) {
      std::ranges::move(apply({std::move(with)}, {&asked}), std::back_inserter(result));
    } else if (std::all_of(asked.begin(), asked.end(), [&](const Json& other) {
                 return set_presence(with, other.get<std::string>(), Presence::required);
               })) {
      result.push_back(std::move(with));
    }
  }
  return result;
}

// A value fails a node by breaking any one of its keywords.
Shapes ShapeFinder::reject(const Shape& shape, const Term& term) {
  if (shape.kind == Kind::listed || shape.doubt) return {shape};
  const Json& node = *term.node;
  if (std::ranges::all_of(require(shape, node), [&](const Shape& both) { return is_empty(both); })) return {shape};

  // Leaving out a name that the shape never declares costs nothing, and saves splitting it.
  if (shape.kind == Kind::object) {
    for (const Json* required : schema_.list(node, "required")) {
      Shape without = shape;
      schema_.budget().spend(steps_to_copy(shape));
      set_presence(without, required->get<std::string>(), Presence::absent);
      if (without.properties.size() > shape.properties.size()) return {std::move(without), in_doubt(shape, term)};
    }
  }
  Shapes broken = break_own_keywords(shape, term);
  append(broken, break_logic(shape, term), *term.owner, term.keyword);
  const size_t num_doubted = std::erase_if(broken, is_doubted);
  std::erase_if(broken, [&](const Shape& way) { return is_empty(way); });
  if (num_doubted > 0) broken.push_back(in_doubt(shape, term));
  return broken;
}

Shapes ShapeFinder::break_own_keywords(const Shape& shape, const Term& term) const {
  const Json& node = *term.node;
  const auto has = [&](std::string_view keyword) { return schema_.find(node, keyword) != nullptr; };
  Shapes ways;
  const auto add_way = [&]() -> Shape& {
    schema_.budget().spend(steps_to_copy(shape));
    return ways.emplace_back(shape);
  };

  if (has("const") || has("enum")) {
    Shape& other = add_way();
    if (has("const") && has("enum")) other.doubt = term;
    for (const Json* value : listed_values(schema_, node)) {
      if (!is_of_kind(*value, shape.kind)) continue;
      if (value->is_number()) other.numbers.bounds.push_back({value->get<long double>(), true, false, true});
      if (value->is_string()) other.shunned_strings.emplace_back(value->get_ref<const std::string&>());
      if (value->is_structured()) other.doubt = term;
    }
  }
  if (shape.kind == Kind::number) {
    if (!schema_.allows_type(node, "number") || has("multipleOf")) add_way().numbers.integers = false;
    for (const Bound& bound : schema_.bounds(node)) add_way().numbers.bounds.push_back(bound.opposite());
    if (has("multipleOf")) add_way().doubt = term;
    return ways;
  }

  const auto [min, max] = schema_.sizes(node, size_word(shape.kind));
  if (min > shape.min_size) add_way().max_size = std::min(shape.max_size, min - 1);
  if (max < shape.max_size) add_way().min_size = std::max(shape.min_size, max + 1);
  if (shape.kind == Kind::string) {
    if (const Json* pattern = schema_.find(node, "pattern")) {
      add_way().shunned_patterns.push_back(&schema_.pattern(pattern->get<std::string>()));
    }
    if (schema_.format(node) != nullptr) add_way().doubt = term;
  } else if (shape.kind == Kind::array) {
    const std::vector<const Json*> leading = schema_.leading_items(node);
    if (const Json* first = leading.empty() ? schema_.other_items(node) : leading[0]) {
      Shape& way = add_way();
      way.min_size = std::max<int64_t>(way.min_size, 1);
      way.leading_items.resize(1);
      add_term(way.leading_items[0], {first, true, term.owner, term.keyword});
      add_way().doubt = term;
    }
  } else {
    for (const Json* name : schema_.list(node, "required")) {
      if (!set_presence(add_way(), name->get<std::string>(), Presence::absent)) ways.pop_back();
    }
    for (size_t i = 0; i < shape.properties.size(); ++i) {
      if (shape.properties[i].presence == Presence::absent) continue;
      for (const Json* child : schema_.property_schemas(node, shape.properties[i].name)) {
        Property& property = add_way().properties[i];
        property.presence = Presence::required;
        add_term(property.terms, {child, true, term.owner, term.keyword});
      }
    }
    if (has("properties") || has("patternProperties") || has("additionalProperties") || has("propertyNames") ||
        !schema_.dependencies(node).empty()) {
      add_way().doubt = term;
    }
  }
  return ways;
}

Shapes ShapeFinder::break_logic(const Shape& shape, const Term& term) {
  const Json& node = *term.node;
  const auto negation = [&](const Json* child) { return Term{child, true, term.owner, term.keyword}; };
  Shapes ways = apply({shape}, negation(schema_.reference(node)));
  const auto add_ways = [&](Shapes more) { append(ways, std::move(more), *term.owner, term.keyword); };
  for (const Json* part : schema_.list(node, "allOf")) add_ways(apply({shape}, negation(part)));
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (schema_.find(node, keyword) == nullptr) continue;
    Shapes none{shape};
    for (const Json* option : schema_.list(node, keyword)) none = apply(std::move(none), negation(option));
    add_ways(std::move(none));
  }
  // Matching two options breaks it too.
  if (schema_.find(node, "oneOf") != nullptr) add_ways({in_doubt(shape, term)});
  if (const Json* negated = schema_.find(node, "not")) add_ways(apply({shape}, {negated}));
  if (const Json* test = schema_.find(node, "if")) {
    add_ways(apply(apply({shape}, {test}), negation(schema_.find(node, "then"))));
    add_ways(apply(apply({shape}, negation(test)), negation(schema_.find(node, "else"))));
  }
  return ways;
}

}  // namespace tessera::grammar
