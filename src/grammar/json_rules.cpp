// Gives each shape its rules. Properties come in the schema's order, and white space is bounded.
#include "grammar/json_rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "base/format.h"
#include "grammar/pattern.h"
#include "grammar/shapes.h"

namespace tessera::grammar {
namespace {

using Kind = Shape::Kind;
using Presence = Property::Presence;

constexpr int64_t max_indentation = 32;
// A length that has to be counted by an automaton is cut to this, or to what fits.
constexpr int64_t max_counted_length = 256;

// A minimum length up to this gets a rule for each character. Above it xgrammar counts, which rules out escapes.
constexpr int64_t max_unrolled_length = 64;

constexpr std::string_view plain_character = R"([^"\\\u0000-\u001F])";
constexpr std::string_view parameter_start = "<parameter=";
constexpr std::string_view parameter_end = "\n</parameter>\n";

// Undeclared keys, and what their values must satisfy.
struct KeyGroup {
  Language keys;
  Terms terms;
};

// Around the members of an object.
struct Marks {
  Sequence before_first;
  Sequence before_next;
  Sequence close;
};

// Whether a text that has reached `length` characters may always end, wherever it stands.
bool may_end_after(const Language& texts, int64_t length) {
  for (int state = 0; std::cmp_less(state, texts.states.size()); ++state) {
    const bool accepts = texts.states[state].accepts;
    if (!accepts && --length < 0) return false;
    for (const Language::Edge& edge : texts.states[state].edges) {
      if (!texts.states[edge.target].accepts && (accepts || edge.target <= state)) return false;
    }
  }
  return true;
}

class SchemaWriter {
 public:
  SchemaWriter(JsonRules& json, std::string_view schema)
      : json_(json), rules_(json.rules), budget_(json.budget), schema_(schema, budget_), finder_(schema_) {}

  Item whole_value() { return finish(value({{&schema_.root()}})); }

  Item arguments(ToolCalls::Arguments syntax) {
    const Item rule = rules_.add();
    for (const Shape* shape : finder_.find({{&schema_.root()}})) {
      const bool is_xml = syntax == ToolCalls::Arguments::xml;
      if (shape->kind == Kind::object) rules_.extend(rule, is_xml ? parameters(*shape) : object(*shape));
      for (const Json* listed : shape->values) {
        if (listed->is_object()) rules_.extend(rule, {literal(is_xml ? listed_parameters(*listed) : listed->dump())});
      }
    }
    return finish(rule);
  }

 private:
  // The rule is written later, so that recursive and deep schemas need no recursion here.
  Item value(Terms terms) {
    // All the places that only refer to one definition share its rules.
    for (Term& term : terms) {
      const auto is_note = [](const auto& entry) {
        return entry.first == "$ref" || entry.first == "description" || entry.first == "title" ||
               entry.first == "default";
      };
      const Json* target = schema_.reference(*term.node);
      if (target != nullptr && std::ranges::all_of(term.node->get_ref<const Json::object_t&>(), is_note)) {
        term.node = target;
      }
    }
    const auto [entry, is_new] = values_.try_emplace(terms);
    if (is_new) {
      entry->second = rules_.add();
      unwritten_.push_back(std::move(terms));
    }
    return entry->second;
  }

  Item finish(const Item& root) {
    while (!unwritten_.empty()) {
      const Terms terms = std::move(unwritten_.back());
      unwritten_.pop_back();
      for (const Shape* shape : finder_.find(terms)) write(values_.at(terms), *shape);
    }
    if (!rules_.can_match(root)) fail("no value that can be generated satisfies it. Check its limits and `required`.");
    return root;
  }

  void write(const Item& rule, const Shape& shape) {
    switch (shape.kind) {
      case Kind::listed:
        for (const Json* listed : shape.values) rules_.extend(rule, {literal(listed->dump())});
        return;
      case Kind::number:
        return rules_.extend(rule, {number(shape)});
      case Kind::string:
        return rules_.extend(rule, string(shape));
      case Kind::array:
        return rules_.extend(rule, array(shape));
      case Kind::object:
        return rules_.extend(rule, object(shape));
    }
  }

  // Runs `build`, and lays an automaton that grows too large at the door of a keyword.
  template <class Build>
  auto blaming(const Shape& shape, std::initializer_list<std::string_view> keywords, Build build) {
    try {
      return build();
    } catch (const Error& error) {
      for (const std::string_view keyword : keywords) {
        for (const Json* node : shape.nodes) {
          if (node->contains(keyword)) schema_.refuse(*node, keyword, error.what());
        }
      }
      throw;
    }
  }

  Item number(const Shape& shape) {
    const Numbers& numbers = shape.numbers;
    std::string description = format_text("{} {} {}", numbers.integers, numbers.fractions, numbers.multiple);
    for (const Bound& bound : numbers.bounds) {
      description += format_text(" {:a} {} {} {}", bound.value, bound.below, bound.equal, bound.above);
    }
    const auto [entry, is_new] = json_.scalars.try_emplace(description);
    if (is_new) {
      const Language language = blaming(shape, {"multipleOf"}, [&] { return spellings(numbers, budget_); });
      entry->second = rules_.spell(language, Spelling::plain, {});
    }
    return entry->second;
  }

  // The strings of a shape, of any length. None if that is every string.
  std::optional<Language> content(const Shape& shape) {
    std::optional<Language> texts;
    const auto keep = [&](const Language& some) { texts = texts ? intersect(*texts, some, budget_) : some; };
    for (const Json* node : shape.nodes) {
      if (const Json* pattern = schema_.find(*node, "pattern")) keep(schema_.pattern(pattern->get<std::string>()));
      if (const Language* format = schema_.format(*node)) keep(*format);
    }
    for (const Language* shunned : shape.shunned_patterns) keep(subtract(Language::any(), *shunned, budget_));
    if (!shape.shunned_strings.empty())
      keep(subtract(Language::any(), Language::of_texts(shape.shunned_strings), budget_));
    return texts;
  }

  Language within_lengths(const Language& texts, const Shape& shape) {
    if (shape.max_size == unbounded) return intersect(texts, Language::of_lengths(shape.min_size, unbounded), budget_);
    for (int64_t max = std::min(shape.max_size, shape.min_size + max_counted_length);;
         max = (max + shape.min_size) / 2) {
      try {
        return intersect(texts, Language::of_lengths(shape.min_size, max), budget_);
      } catch (const Error&) {
        if (max - shape.min_size < max_counted_length / 2) throw;
      }
    }
  }

  Language strings(const Shape& shape, const Language& among) {
    return blaming(shape, {"maxLength", "minLength", "pattern", "format"}, [&] {
      return within_lengths(intersect(content(shape).value_or(Language::any()), among, budget_), shape);
    });
  }

  Sequence string(const Shape& shape) {
    const Item quote = literal("\"");
    if (!shape.shunned_patterns.empty() || !shape.shunned_strings.empty()) return {quote, rest_of_string(shape)};
    // One format within lengths can take thousands of rules, so strings with the same conditions share them.
    std::string description = format_text("string {} {}", shape.min_size, shape.max_size);
    for (const Json* node : shape.nodes) {
      for (const char* keyword : {"pattern", "format"}) {
        if (const Json* text = schema_.find(*node, keyword)) description += keyword + text->dump();
      }
    }
    budget_.spend(description.size());
    const auto [entry, is_new] = json_.scalars.try_emplace(description);
    if (is_new) entry->second = rest_of_string(shape);
    return {quote, entry->second};
  }

  // What follows the opening quote.
  Item rest_of_string(const Shape& shape) {
    if (!blaming(shape, {"pattern", "format"}, [&] { return content(shape); })) {
      return counted_string(shape.min_size, shape.max_size);
    }
    const Item quote = literal("\"");
    // Where xgrammar can do the counting, the maximum takes no states and need not be lowered.
    if (shape.max_size != unbounded && shape.max_size - shape.min_size > max_unrolled_length) {
      Shape endless = shape;
      endless.max_size = unbounded;
      if (const Language texts = strings(endless, Language::any()); may_end_after(texts, shape.max_size)) {
        return rules_.add({{rules_.limited(rules_.spell(texts, Spelling::json_string, {}), shape.max_size), quote}});
      }
    }
    return rules_.spell(strings(shape, Language::any()), Spelling::json_string, {quote});
  }

  // Towards the maximum, an escape counts as the characters that spell it.
  Item counted_string(int64_t min, int64_t max) {
    const Item quote = literal("\"");
    const Item plain{std::string(plain_character)};
    if (min > max_unrolled_length) return rules_.add({{plain.repeated(min, max), quote}});
    Item rest = max == unbounded ? json_.string : json_.characters;
    for (int64_t i = 0; i < min; ++i) rest = rules_.add({{plain, rest}, {literal("\\"), json_.escape, rest}});
    return max == unbounded ? rest : rules_.add({{rules_.limited(rest, max), quote}});
  }

  // From `min` to `max` more of something, each after a comma.
  Item more(const Item& item, int64_t min, int64_t max) {
    return rules_.add({{literal(","), json_.line, item}}).repeated(std::max<int64_t>(min, 0), max);
  }

  static int64_t less(int64_t max, int64_t count) { return max == unbounded ? max : max - count; }

  Sequence array(const Shape& shape) {
    int64_t num_leading = std::max<int64_t>(1, shape.leading_items.size());
    for (const Json* node : shape.nodes)
      num_leading = std::max<int64_t>(num_leading, schema_.leading_items(*node).size());
    num_leading = std::min(num_leading, shape.max_size);

    // Built from the end: `rest` is what may follow `count` items.
    const Sequence close{json_.line, literal("]")};
    Sequence rest = close;
    if (num_leading < shape.max_size) {
      const Item item = value(finder_.item_terms(shape, num_leading));
      rest = Sequence{more(item, shape.min_size - num_leading, less(shape.max_size, num_leading))} + close;
    }
    for (int64_t count = num_leading - 1; count >= 0; --count) {
      const Sequence item{json_.line, value(finder_.item_terms(shape, count))};
      const Item rule = rules_.add({(count == 0 ? item : Sequence{literal(",")} + item) + rest});
      if (count >= shape.min_size) rules_.extend(rule, close);
      rest = {rule};
    }
    return Sequence{literal("[")} + rest;
  }

  // False if the property cannot be there.
  bool may_appear(const Shape& shape, const Property& property) const {
    return property.presence != Presence::absent && std::ranges::all_of(shape.nodes, [&](const Json* node) {
             const Json* names = schema_.find(*node, "propertyNames");
             return names == nullptr || schema_.validates(*names, property.name);
           });
  }

  // Members in their order, each present as its property allows, then any number of `extra`, within the shape's sizes.
  // All share what comes before them, so that the matcher follows one path up to the first letter of a key.
  Item in_order(const Shape& shape, const std::vector<Item>& members, const Item& extra, const Marks& marks) {
    size_t num_needed = 0;  // up to the last that is required
    for (size_t i = 0; i < members.size(); ++i) {
      if (shape.properties[i].presence == Presence::required) num_needed = i + 1;
    }
    // A place is how many members are passed, how many of them appeared, and whether the next has been opened.
    // Counts that no limit tells apart are merged.
    const int64_t max_told = shape.max_size != unbounded ? shape.max_size : std::max<int64_t>(shape.min_size, 1);
    std::map<std::tuple<size_t, int64_t, bool>, Item> places;
    const auto at = [&](size_t index, int64_t count, bool is_open) {
      const auto [entry, is_new] = places.try_emplace({index, std::min(count, max_told), is_open});
      if (is_new) entry->second = rules_.add();
      return entry->second;
    };
    Item first = at(0, 0, false);
    // Each place adds only later ones, which this loop then reaches.
    for (const auto& [place, rule] : places) {
      const auto [index, count, is_open] = place;
      if (!is_open) {
        if (index >= num_needed && count >= shape.min_size) rules_.extend(rule, marks.close);
        if (count == shape.max_size) continue;
        rules_.extend(rule, (count == 0 ? marks.before_first : marks.before_next) + Sequence{at(index, count, true)});
      } else if (index < members.size()) {
        rules_.extend(rule, {members[index], at(index + 1, count + 1, false)});
        if (shape.properties[index].presence != Presence::required) rules_.extend(rule, {at(index + 1, count, true)});
      } else if (count + 1 >= shape.min_size) {
        // Undeclared keys may repeat one another, so together they count as one towards the minimum.
        const Item next = rules_.add({marks.before_next + Sequence{extra}});
        rules_.extend(rule, Sequence{extra, next.repeated(0, less(shape.max_size, count + 1))} + marks.close);
      }
    }
    return first;
  }

  // A member starts after its key's opening quote.
  Sequence object(const Shape& shape) {
    if (shape.min_size > std::ssize(shape.properties) + 1) {
      blaming(shape, {"minProperties"}, [] { fail("a grammar cannot keep undeclared keys distinct. Declare them."); });
    }
    std::vector<Item> members;
    for (const Property& property : shape.properties) {
      members.push_back(rules_.add());
      if (!may_appear(shape, property)) continue;
      rules_.extend(members.back(), {literal(Json(property.name).dump().substr(1) + ":"), json_.space,
                                     value(finder_.property_terms(shape, property))});
    }
    const Marks marks{.before_first = {json_.line, literal("\"")},
                      .before_next = {literal(","), json_.line, literal("\"")},
                      .close = {json_.line, literal("}")}};
    return {literal("{"), in_order(shape, members, undeclared_member(shape), marks)};
  }

  Item undeclared_member(const Shape& shape) {
    const Item rule = rules_.add();
    // A schema that lists its properties gets no others unless it speaks of them.
    const bool lists_properties =
        shape.min_size <= std::ssize(shape.properties) && std::ranges::any_of(shape.nodes, [&](const Json* node) {
          return schema_.find(*node, "properties") != nullptr;
        });
    const Item quote = literal("\"");
    for (KeyGroup& group : key_groups(shape)) {
      if (group.terms.empty() ? lists_properties : finder_.find(group.terms).empty()) continue;
      const Language keys = allowed_keys(shape, std::move(group.keys));
      const bool is_any = keys.states.size() == 1 && subtract(Language::any(), keys, budget_).empty();
      const Item key = is_any ? json_.string : rules_.spell(keys, Spelling::json_string, {quote});
      rules_.extend(rule, {key, literal(":"), json_.space, value(group.terms)});
    }
    return rule;
  }

  // Splits all keys by which patterns they match.
  std::vector<KeyGroup> key_groups(const Shape& shape) {
    std::vector<KeyGroup> groups{{Language::any()}};
    for (const Json* node : shape.nodes) {
      std::vector<KeyGroup> matched;  // by a pattern of this node; `groups` keeps the rest
      if (const Json* patterns = schema_.find(*node, "patternProperties")) {
        for (auto entry = patterns->begin(); entry != patterns->end(); ++entry) {
          std::vector<KeyGroup> inside;
          blaming(shape, {"patternProperties"}, [&] {
            split(matched, schema_.pattern(entry.key()), *entry, inside);
            split(groups, schema_.pattern(entry.key()), *entry, inside);
          });
          std::ranges::move(inside, std::back_inserter(matched));
        }
      }
      for (KeyGroup& group : groups) add_term(group.terms, {schema_.find(*node, "additionalProperties")});
      std::ranges::move(matched, std::back_inserter(groups));
    }
    return groups;
  }

  // Moves the keys that match from `groups` to `inside`, where `node` holds for their values too.
  void split(std::vector<KeyGroup>& groups, const Language& pattern, const Json& node, std::vector<KeyGroup>& inside) {
    for (KeyGroup& group : groups) {
      budget_.spend(1024);
      KeyGroup part{intersect(group.keys, pattern, budget_), group.terms};
      if (part.keys.empty()) continue;
      add_term(part.terms, {&node});
      inside.push_back(std::move(part));
      group.keys = subtract(group.keys, pattern, budget_);
    }
    std::erase_if(groups, [](const KeyGroup& group) { return group.keys.empty(); });
  }

  Language allowed_keys(const Shape& shape, Language keys) {
    for (const Json* node : shape.nodes) {
      const Json* names = schema_.find(*node, "propertyNames");
      if (names == nullptr) continue;
      Language named;
      for (const Shape* name : finder_.find({{names}})) {
        std::vector<std::string_view> listed;
        for (const Json* text : name->values) {
          if (text->is_string()) listed.emplace_back(text->get_ref<const std::string&>());
        }
        const Language some = name->kind == Kind::string ? strings(*name, keys) : Language();
        blaming(shape, {"propertyNames"}, [&] {
          named = unite(unite(named, some, budget_), intersect(keys, Language::of_texts(listed), budget_), budget_);
        });
      }
      keys = std::move(named);
    }
    std::vector<std::string_view> declared;
    declared.reserve(shape.properties.size());
    for (const Property& property : shape.properties) declared.push_back(property.name);
    return blaming(shape, {"patternProperties", "additionalProperties", "required"},
                   [&] { return subtract(keys, Language::of_texts(declared), budget_); });
  }

  static std::string parameter_name(const std::string& name) {
    if (name.find('>') != std::string::npos) fail("the name of a parameter holds '>', which this model cannot write.");
    return name + ">\n";
  }

  static std::string bare(const Json& listed) {
    return (listed.is_string() ? listed.get<std::string>() : listed.dump()) + std::string(parameter_end);
  }

  static std::string listed_parameters(const Json& listed) {
    std::string text;
    for (auto entry = listed.begin(); entry != listed.end(); ++entry)
      text += std::string(parameter_start) + parameter_name(entry.key()) + bare(*entry);
    return text;
  }

  Sequence parameters(const Shape& shape) {
    std::vector<Item> members;
    for (const Property& property : shape.properties) {
      members.push_back(rules_.add());
      if (!may_appear(shape, property)) continue;
      rules_.extend(members.back(),
                    {literal(parameter_name(property.name)), parameter_value(finder_.property_terms(shape, property))});
    }
    const Sequence start{literal(parameter_start)};
    return {in_order(shape, members, rules_.add(), {.before_first = start, .before_next = start})};
  }

  Item parameter_value(const Terms& terms) {
    const std::vector<const Shape*> shapes = finder_.find(terms);
    const Item rule = rules_.add();
    const Item json = rules_.add();
    rules_.extend(rule, {json, literal(parameter_end)});
    // A bare string must not end early, nor be read as a value of another kind.
    std::string mistaken = "</parameter>";
    for (const Shape* shape : shapes) {
      if (shape->kind == Kind::number) mistaken += R"(|^\s*-?\d[\d.eE+-]*\s*$)";
      if (shape->kind == Kind::array || shape->kind == Kind::object) mistaken += R"(|^\s*[\[{])";
      for (const Json* listed : shape->values) rules_.extend(rule, {literal(bare(*listed))});
      if (shape->kind != Kind::string && shape->kind != Kind::listed) write(json, *shape);
    }
    for (const Shape* shape : shapes) {
      if (shape->kind != Kind::string) continue;
      const bool is_free = shape->min_size == 0 && shape->max_size == unbounded && !content(*shape);
      Item own;
      Item& text = is_free ? json_.scalars[mistaken] : own;
      if (text.rule < 0) {
        const Language clear = subtract(Language::any(), texts_containing(mistaken, budget_), budget_);
        text = rules_.spell(strings(*shape, clear), Spelling::plain, {literal(parameter_end)});
      }
      rules_.extend(rule, {text});
    }
    return rule;
  }

  JsonRules& json_;
  Rules& rules_;
  Budget& budget_;
  Schema schema_;
  ShapeFinder finder_;
  std::map<Terms, Item> values_;
  std::vector<Terms> unwritten_;
};

}  // namespace

JsonRules::JsonRules(Rules& all_rules, Budget& shared_budget) : rules(all_rules), budget(shared_budget) {
  space = rules.add({{}, {literal(" ")}});
  line = rules.add({{}, {literal(" ")}, {literal("\n"), Item{R"([ \t])"}.repeated(0, max_indentation)}});

  // Surrogates are escaped only in pairs, which count as one character.
  const Item hex{"[0-9a-fA-F]"};
  const Item d{"[dD]"};
  escape = rules.add({{{R"(["\\/bfnrt])"}},
                      {literal("u"), {"[0-9a-cA-CefEF]"}, hex, hex, hex},
                      {literal("u"), d, {"[0-7]"}, hex, hex},
                      {literal("u"), d, {"[89abAB]"}, hex, hex, literal("\\u"), d, {"[c-fC-F]"}, hex, hex}});
  characters = rules.add({Sequence()});
  string = rules.add({{literal("\"")}});
  for (const Item& rule : {characters, string}) {
    rules.extend(rule, {{std::string(plain_character)}, rule});
    rules.extend(rule, {literal("\\"), escape, rule});
  }
}

Item JsonRules::value(std::string_view schema) { return SchemaWriter(*this, schema).whole_value(); }

Item JsonRules::arguments(std::string_view schema, ToolCalls::Arguments syntax) {
  return SchemaWriter(*this, schema).arguments(syntax);
}

}  // namespace tessera::grammar
