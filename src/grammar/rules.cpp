// Writes automata and rules as EBNF.
#include "grammar/rules.h"

#include <algorithm>
#include <utility>

#include "base/format.h"

namespace tessera::grammar {
namespace {

constexpr size_t max_alternatives = 5000;
constexpr size_t max_ebnf_bytes = 4'000'000;

Item character_class(const Characters& characters) {
  std::string ebnf = "[";
  for (const auto [first, last] : characters) {
    ebnf += format_text("\\U{:08X}", uint32_t{first});
    if (last != first) ebnf += format_text("-\\U{:08X}", uint32_t{last});
  }
  return {ebnf + "]"};
}

// Removes from `characters` those that a JSON string must escape, and returns them.
std::string take_escaped(Characters& characters) {
  std::string escaped;
  Characters plain;
  for (auto [first, last] : characters) {
    for (char32_t character = first; character <= std::min<char32_t>(last, '\\'); ++character) {
      if (character >= ' ' && character != '"' && character != '\\') continue;
      escaped += static_cast<char>(character);
      if (character > first) plain.push_back({first, character - 1});
      first = character + 1;
    }
    if (first <= last) plain.push_back({first, last});
  }
  characters = std::move(plain);
  return escaped;
}

std::string printed(const Item& item) {
  if (item.min == 1 && item.max == 1) return item.ebnf;
  if (item.max != unbounded) return format_text("{}{{{},{}}}", item.ebnf, item.min, item.max);
  return item.min == 0 ? item.ebnf + "*" : format_text("{}{{{},}}", item.ebnf, item.min);
}

}  // namespace

Sequence operator+(Sequence front, const Sequence& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Item literal(std::string_view text) {
  std::string ebnf = "\"";
  for (const char byte : text) {
    const bool plain = static_cast<unsigned char>(byte) >= ' ' && byte != '"' && byte != '\\';
    ebnf += plain ? std::string(1, byte) : format_text("\\u{:04X}", int{byte});
  }
  return {ebnf + '"'};
}

Item Rules::add(std::vector<Sequence> alternatives) {
  if (rules_.size() == max_rules) fail("it needs more than {} rules. Simplify it.", max_rules);
  Item rule{format_text("{}{}", rule_prefix, rules_.size()), static_cast<int>(rules_.size())};
  rules_.emplace_back();
  for (Sequence& alternative : alternatives) extend(rule, std::move(alternative));
  return rule;
}

void Rules::extend(const Item& rule, Sequence alternative) {
  for (const Item& item : alternative) num_bytes_ += item.ebnf.size();
  if (num_bytes_ > max_ebnf_bytes) fail("it needs more than {} of rules. Simplify it.", format_bytes(max_ebnf_bytes));
  if (rules_[rule.rule].alternatives.size() == max_alternatives) {
    fail("it has more than {} options in one choice or `enum`. Shorten that.", max_alternatives);
  }
  rules_[rule.rule].alternatives.push_back(std::move(alternative));
}

Item Rules::limited(const Item& rule, int64_t max_characters) {
  Item whole = add({{rule}});
  rules_.back().max_characters = max_characters;
  return whole;
}

Item Rules::spell(const Language& language, Spelling spelling, const Sequence& ending) {
  if (language.empty()) return add();
  std::vector<Item> rules(language.states.size());
  for (Item& rule : rules) rule = add();
  for (size_t state = 0; state < rules.size(); ++state) {
    if (language.states[state].accepts) extend(rules[state], ending);
    std::map<int, Characters> by_target;
    for (const Language::Edge& edge : language.states[state].edges) by_target[edge.target].push_back(edge.range);
    for (auto& [target, characters] : by_target) {
      const std::string escaped = spelling == Spelling::json_string ? take_escaped(characters) : "";
      if (!characters.empty()) extend(rules[state], {character_class(characters), rules[target]});
      if (!escaped.empty()) extend(rules[state], {literal("\\"), escapes(escaped), rules[target]});
    }
  }
  return rules[0];
}

// What follows the backslash. Each character has one spelling, so that a key cannot be repeated in disguise.
Item Rules::escapes(const std::string& characters) {
  const auto [entry, is_new] = escapes_.try_emplace(characters);
  if (is_new) {
    entry->second = add();
    for (const char character : characters) {
      const size_t at = std::string_view("\"\\\b\f\n\r\t").find(character);
      extend(entry->second, {literal(at == std::string_view::npos ? format_text("u{:04x}", int{character})
                                                                  : std::string(1, "\"\\bfnrt"[at]))});
    }
  }
  return entry->second;
}

std::vector<bool> Rules::matchable() const {
  struct Alternative {
    int rule;
    int num_unproven = 0;
  };
  std::vector<Alternative> alternatives;
  std::vector<std::vector<size_t>> needed_by(rules_.size());
  std::vector<int> proven;
  for (int rule = 0; std::cmp_less(rule, rules_.size()); ++rule) {
    for (const Sequence& sequence : rules_[rule].alternatives) {
      alternatives.push_back({rule});
      for (const Item& item : sequence) {
        if (item.rule < 0 || item.min == 0) continue;
        needed_by[item.rule].push_back(alternatives.size() - 1);
        ++alternatives.back().num_unproven;
      }
      if (alternatives.back().num_unproven == 0) proven.push_back(rule);
    }
  }
  std::vector<bool> result(rules_.size());
  while (!proven.empty()) {
    const int rule = proven.back();
    proven.pop_back();
    if (result[rule]) continue;
    result[rule] = true;
    for (const size_t user : needed_by[rule]) {
      if (--alternatives[user].num_unproven == 0) proven.push_back(alternatives[user].rule);
    }
  }
  return result;
}

std::string Rules::print() const {
  const std::vector<bool> can_match = matchable();
  const auto is_dead = [&](const Item& item) { return item.rule >= 0 && !can_match[item.rule]; };
  std::string ebnf;
  for (size_t rule = 0; rule < rules_.size(); ++rule) {
    if (!can_match[rule]) continue;
    ebnf += format_text("{}{}", rule_prefix, rule);
    if (rules_[rule].max_characters != unbounded) ebnf += format_text("[max_chars={}]", rules_[rule].max_characters);
    ebnf += " ::=";
    std::string_view separator;
    for (const Sequence& sequence : rules_[rule].alternatives) {
      if (std::any_of(sequence.begin(), sequence.end(),
                      [&](const Item& item) { return item.min > 0 && is_dead(item); })) {
        continue;
      }
      std::string items;
      for (const Item& item : sequence) {
        if (item.max > 0 && !is_dead(item)) items += ' ' + printed(item);
      }
      ebnf += std::exchange(separator, " |");
      ebnf += items.empty() ? " \"\"" : items;
    }
    ebnf += '\n';
  }
  return ebnf;
}

}  // namespace tessera::grammar
