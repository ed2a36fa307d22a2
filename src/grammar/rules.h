// Collects the rules of a grammar and prints them as xgrammar's EBNF.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/language.h"

namespace tessera::grammar {

inline constexpr size_t max_rules = 20'000;

// Every rule printed here has a name that starts so.
inline constexpr std::string_view rule_prefix = "tessera-";

// A terminal or a rule, repeated.
struct Item {
  std::string ebnf;
  int rule = -1;
  int64_t min = 1;
  int64_t max = 1;

  Item repeated(int64_t at_least, int64_t at_most) const { return {ebnf, rule, at_least, at_most}; }
};

using Sequence = std::vector<Item>;

Sequence operator+(Sequence front, const Sequence& back);

Item literal(std::string_view text);

enum class Spelling { plain, json_string };

class Rules {
 public:
  // A rule matches nothing until it is given alternatives.
  Item add(std::vector<Sequence> alternatives = {});
  void extend(const Item& rule, Sequence alternative);

  // The rule, cut off at the first place where it may end once it has taken `max_characters`.
  Item limited(const Item& rule, int64_t max_characters);

  // A text of the language, then `ending`. A rule that could end after any character would leave every token to be
  // tried at every step, so what follows a text belongs here.
  Item spell(const Language& language, Spelling spelling, const Sequence& ending);

  // Whether any text matches the rule.
  bool can_match(const Item& rule) const { return matchable()[rule.rule]; }

  // Leaves out each alternative that could never be completed, so that no reply is led into one.
  std::string print() const;

 private:
  struct Rule {
    std::vector<Sequence> alternatives;
    int64_t max_characters = unbounded;
  };

  std::vector<bool> matchable() const;
  Item escapes(const std::string& characters);

  std::vector<Rule> rules_;
  size_t num_bytes_ = 0;
  std::map<std::string, Item> escapes_;  // by the characters that they spell
};

}  // namespace tessera::grammar
