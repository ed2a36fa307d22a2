// Writes any grammar as the EBNF that xgrammar compiles.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "grammar/grammar.h"

namespace tessera::grammar {

struct SpecialToken {
  std::string text;
  int32_t id;
};

struct EbnfText {
  std::string rules;
  std::string root;
};

// A grammar that is wrong, too large or not enforceable is an Error that says why.
EbnfText write_ebnf(const Grammar& grammar, const std::vector<SpecialToken>& special_tokens);

}  // namespace tessera::grammar
