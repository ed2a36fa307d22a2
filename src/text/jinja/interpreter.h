// Runs a syntax tree.
#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace tessera::jinja {

// `line` follows the work, so that it holds the place of any Error.
std::string interpret(const Block& program, const Dict& variables, int& line);

}  // namespace tessera::jinja
