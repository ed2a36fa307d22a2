// Regular expressions as ECMAScript reads them. Whatever an automaton cannot do, such as look behind, is an Error.
#pragma once

#include <string>
#include <string_view>

#include "grammar/language.h"

namespace tessera::grammar {

Language texts_matching(std::string_view pattern, Budget& budget);

// Those with a match anywhere in them, which is what a schema's pattern asks for.
Language texts_containing(std::string_view pattern, Budget& budget);

// The pattern that matches just this text.
std::string escape_pattern(std::string_view text);

}  // namespace tessera::grammar
