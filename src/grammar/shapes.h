// Reduces schemas, with their references and logic, to a list of plain shapes that a grammar can spell.
#pragma once

#include <compare>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "grammar/schema.h"

namespace tessera::grammar {

// That a value satisfies a node, or that it does not.
struct Term {
  const Json* node;
  bool negated = false;
  // What asks for the negation.
  const Json* owner = nullptr;
  std::string_view keyword;

  auto operator<=>(const Term&) const = default;
};

// All of them hold.
using Terms = std::vector<Term>;

void add_term(Terms& terms, const Term& term);

struct Property {
  enum class Presence { optional, required, absent };

  std::string name;
  Presence presence = Presence::optional;
  Terms terms;  // beyond those of the shape's nodes
};

// Values of one kind, under conditions that have no logic left at this level.
struct Shape {
  enum class Kind { listed, number, string, array, object };

  Kind kind;
  std::vector<const Json*> nodes;  // whose keywords for this kind hold
  int64_t min_size = 0;
  int64_t max_size = unbounded;

  std::vector<const Json*> values;  // when listed
  Numbers numbers;
  std::vector<const Language*> shunned_patterns;
  std::vector<std::string_view> shunned_strings;
  std::vector<Terms> leading_items;  // beyond those of the nodes
  std::vector<Property> properties;

  bool is_asked_for = false;  // by `type`, `enum` or `const`
  bool is_unlikely = false;   // as a string is for a node that has `properties` and no `type`

  // Set where a negation has no exact shape. Only some of this shape's values are then valid, so it is never spelled:
  // it is kept so that an empty list of shapes always means that there is no valid value.
  std::optional<Term> doubt;
  bool is_missed = false;  // it is all that is left of an alternative, so the schema is refused
};

using Shapes = std::vector<Shape>;

class ShapeFinder {
 public:
  explicit ShapeFinder(const Schema& schema);
  ~ShapeFinder();

  // The shapes to spell, each of whose values satisfies the terms.
  std::vector<const Shape*> find(const Terms& terms);

  Terms item_terms(const Shape& array, size_t index) const;
  Terms property_terms(const Shape& object, const Property& property) const;

 private:
  const Shapes* expand(const Terms& terms);
  bool is_empty(const Terms& terms);
  bool is_empty(const Shape& shape);

  // Each gives what is left of the shapes.
  Shapes apply(Shapes shapes, const Term& term);
  Shapes require(Shape shape, const Json& node);
  bool require_own_keywords(Shape& shape, const Json& node) const;
  Shapes require_one_of(const Shapes& shapes, const Json& node);
  Shapes require_dependency(const Shapes& shapes, const Json& node, const std::string& name, const Json& asked);
  Shapes reject(const Shape& shape, const Term& term);
  Shapes break_own_keywords(const Shape& shape, const Term& term) const;
  Shapes break_logic(const Shape& shape, const Term& term);

  void append(Shapes& shapes, Shapes more, const Json& node, std::string_view keyword) const;
  bool set_presence(Shape& shape, const std::string& name, Property::Presence presence) const;

  const Schema& schema_;
  std::unique_ptr<const Json> constants_;            // null, true and false
  std::map<Terms, std::optional<Shapes>> expanded_;  // no value while it is being expanded
};

}  // namespace tessera::grammar
