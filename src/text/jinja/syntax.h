// A template's syntax tree, and the parser that builds it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace tessera::jinja {

struct Expression {
  // Each comment lists the operands.
  enum class Kind : uint8_t {
    literal,
    variable,
    captured,  // the text of the block that is being filtered or assigned
    list,
    tuple,
    dict,         // key, value, key, value...
    attribute,    // object
    item,         // object, key
    slice,        // object, start, stop, step
    call,         // function, arguments...
    filter,       // subject, arguments...
    test,         // subject, arguments...
    negation,     // of truth
    minus,        // number
    plus,         // number
    conjunction,  // left, right
    disjunction,  // left, right
    condition,    // then, if, else
    arithmetic,   // one more than there are operators, applied from the left
    comparison,   // likewise, chained as in a < b < c
  };

  Kind kind = Kind::literal;
  int line = 0;
  int depth = 1;
  Value literal;
  Text name;  // of a variable, attribute, filter or test
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  std::vector<std::string> keywords;  // the names of the last arguments
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  // Each comment lists the expressions; then the blocks.
  enum class Kind : uint8_t {
    print,       // value; a captured body, if any
    assignment,  // target, value; a captured body, if any
    branch,      // conditions; a body for each, then the else
    loop,        // target, items, the condition if any; body, else
    loop_break,
    loop_continue,
    with,   // target, value, target, value...; body
    macro,  // name, then each parameter and its default; body
  };

  Kind kind = Kind::print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
};

// `line` follows the work, so that it holds the place of any Error.
Block parse(std::span<const Token> tokens, int& line);

}  // namespace tessera::jinja
