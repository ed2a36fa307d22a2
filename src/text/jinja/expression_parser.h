// Reads tokens one at a time, and expressions by Jinja2's grammar.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/syntax.h"

namespace tessera::jinja {

class ExpressionParser {
 public:
  // `line` follows the next token.
  ExpressionParser(std::span<const Token> tokens, int& line) : tokens_(tokens), line_(line) {}

  const Token& peek() const { return tokens_.front(); }
  const Token& take();
  // `word` is a name or a symbol.
  bool at(std::string_view word) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(TokenKind kind, std::string_view description);
  [[nodiscard]] DepthGuard descend() { return {depth_, max_nesting}; }

  Expression expression();
  // Expressions with commas between them make a tuple. Without `with_condition`, an `if` ends it.
  Expression tuple(bool with_condition = true);
  // A name, a namespace's attribute, or a tuple of targets.
  Expression target();
  Expression variable();
  // The filter that is named next, and those that follow it after `|`.
  Expression filters(Expression subject);

  Expression node(Expression::Kind kind, std::vector<Expression> operands = {}) const;
  Expression literal(Value value) const;

 private:
  using Rule = Expression (ExpressionParser::*)();
  using Symbols = std::initializer_list<std::pair<std::string_view, Operator>>;

  Expression comma_separated(Rule element);
  Expression single_target();
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression chain(Expression::Kind kind, Rule operand, Symbols symbols);
  std::optional<Operator> accept_operator(Symbols symbols);
  Expression filtered();
  Expression signed_operand();
  Expression primary();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closing);
  Expression postfix(Expression subject);
  Expression subscript(Expression object);
  Expression named_call(Expression::Kind kind, Expression subject);
  Expression test(Expression subject);
  void arguments(Expression& call);

  std::span<const Token> tokens_;
  int& line_;
  int depth_ = 0;
};

}  // namespace tessera::jinja
