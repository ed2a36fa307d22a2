// Writes the rules that spell a schema's values.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "grammar/grammar.h"
#include "grammar/rules.h"

namespace tessera::grammar {

// What all the schemas of one grammar share.
struct JsonRules {
  JsonRules(Rules& all_rules, Budget& shared_budget);

  // A schema that cannot be enforced, or that no value satisfies, is an Error.
  Item value(std::string_view schema);
  // Only the schema's objects, spelled as a tool's arguments.
  Item arguments(std::string_view schema, ToolCalls::Arguments syntax);

  Rules& rules;
  Budget& budget;
  Item space;                           // what may follow a colon
  Item line;                            // what may come between other marks: that, or a line break and its indentation
  Item escape;                          // what follows a backslash
  Item characters;                      // the inside of any string
  Item string;                          // that and the closing quote
  std::map<std::string, Item> scalars;  // by a description of their conditions
};

}  // namespace tessera::grammar
