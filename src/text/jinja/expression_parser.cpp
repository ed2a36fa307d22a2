// Recursive descent, from the loosest operator to the tightest.
#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace tessera::jinja {
namespace {

using Kind = Expression::Kind;

// Bounds the depth of the tree, which `a.b.c...` increases without any recursion here.
void add_operand(Expression& parent, Expression operand) {
  parent.depth = std::max(parent.depth, operand.depth + 1);
  if (parent.depth > max_nesting) fail("an expression is nested more than {} levels deep", max_nesting);
  parent.operands.push_back(std::move(operand));
}

// An initializer list would copy whole subtrees.
template <class... Operands>
std::vector<Expression> moved(Operands&&... operands) {
  std::vector<Expression> all;
  (all.push_back(std::forward<Operands>(operands)), ...);
  return all;
}

template <class Number>
Number number_of(std::string_view digits) {
  Number number{};
  if (std::from_chars(digits.begin(), digits.end(), number).ec != std::errc()) {
    fail("the number {:.40} is out of range", digits);
  }
  return number;
}

}  // namespace

const Token& ExpressionParser::take() {
  const Token& token = peek();
  if (token.kind != TokenKind::end) tokens_ = tokens_.subspan(1);
  line_ = token.line;
  return token;
}

bool ExpressionParser::at(std::string_view word) const {
  return (peek().kind == TokenKind::name || peek().kind == TokenKind::symbol) && peek().text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail("expected '{}', but found '{:.40}'", word, take().text);
}

const Token& ExpressionParser::expect(TokenKind kind, std::string_view description) {
  const Token& token = take();
  if (token.kind != kind) fail("expected {}, but found '{:.40}'", description, token.text);
  return token;
}

Expression ExpressionParser::node(Kind kind, std::vector<Expression> operands) const {
  Expression parent{.kind = kind, .line = line_};
  for (Expression& operand : operands) add_operand(parent, std::move(operand));
  return parent;
}

Expression ExpressionParser::literal(Value value) const { return {.line = line_, .literal = std::move(value)}; }

Expression ExpressionParser::variable() {
  const Token& name = expect(TokenKind::name, "a name");
  return {.kind = Kind::variable, .line = name.line, .name = Text(name.text)};
}

Expression ExpressionParser::comma_separated(Rule element) {
  Expression first = (this->*element)();
  if (!at(",")) return first;
  Expression all = node(Kind::tuple, moved(std::move(first)));
  while (accept(",") && !at(")") && !at("in") && peek().kind != TokenKind::print_end &&
         peek().kind != TokenKind::block_end) {
    add_operand(all, (this->*element)());
  }
  return all;
}

Expression ExpressionParser::tuple(bool with_condition) {
  return comma_separated(with_condition ? &ExpressionParser::expression : &ExpressionParser::disjunction);
}

Expression ExpressionParser::target() { return comma_separated(&ExpressionParser::single_target); }

Expression ExpressionParser::single_target() {
  const DepthGuard guard = descend();
  if (accept("(")) {
    Expression inner = target();
    expect(")");
    return inner;
  }
  Expression name = variable();
  if (!accept(".")) return name;
  Expression attribute = node(Kind::attribute, moved(std::move(name)));
  attribute.name = variable().name;
  return attribute;
}

Expression ExpressionParser::expression() {
  const DepthGuard guard = descend();
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    result = node(Kind::condition,
                  moved(std::move(result), std::move(condition), accept("else") ? expression() : literal({})));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or")) result = node(Kind::disjunction, moved(std::move(result), conjunction()));
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and")) result = node(Kind::conjunction, moved(std::move(result), negation()));
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const DepthGuard guard = descend();
  return node(Kind::negation, moved(negation()));
}

Expression ExpressionParser::comparison() {
  using enum Operator;
  return chain(Kind::comparison, &ExpressionParser::sum,
               {{"==", equal},
                {"!=", not_equal},
                {"<", less},
                {"<=", less_equal},
                {">", greater},
                {">=", greater_equal},
                {"in", in},
                {"not", not_in}});
}

Expression ExpressionParser::sum() {
  return chain(Kind::arithmetic, &ExpressionParser::concatenation, {{"+", Operator::add}, {"-", Operator::subtract}});
}

Expression ExpressionParser::concatenation() {
  return chain(Kind::arithmetic, &ExpressionParser::product, {{"~", Operator::concatenate}});
}

Expression ExpressionParser::product() {
  using enum Operator;
  return chain(Kind::arithmetic, &ExpressionParser::power,
               {{"*", multiply}, {"/", divide}, {"//", floor_divide}, {"%", modulo}});
}

Expression ExpressionParser::power() {
  return chain(Kind::arithmetic, &ExpressionParser::filtered, {{"**", Operator::power}});
}

Expression ExpressionParser::chain(Kind kind, Rule operand, Symbols symbols) {
  Expression first = (this->*operand)();
  std::optional<Operator> op = accept_operator(symbols);
  if (!op) return first;
  Expression all = node(kind, moved(std::move(first)));
  for (; op; op = accept_operator(symbols)) {
    all.operators.push_back(*op);
    add_operand(all, (this->*operand)());
  }
  return all;
}

std::optional<Operator> ExpressionParser::accept_operator(Symbols symbols) {
  for (const auto& [symbol, op] : symbols) {
    if (!accept(symbol)) continue;
    if (op == Operator::not_in) expect("in");
    return op;
  }
  return {};
}

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (at("|") || at("is")) {
    result = take().text == "|" ? filters(std::move(result)) : test(std::move(result));
  }
  return result;
}

Expression ExpressionParser::signed_operand() {
  if (!at("-") && !at("+")) return postfix(primary());
  const DepthGuard guard = descend();
  const Kind kind = take().text == "-" ? Kind::minus : Kind::plus;
  return node(kind, moved(signed_operand()));
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal(None{});
  if (peek().kind == TokenKind::name) return variable();
  if (peek().kind == TokenKind::integer || peek().kind == TokenKind::real) return number();
  if (accept("[")) return collection(Kind::list, "]");
  if (accept("{")) return collection(Kind::dict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? node(Kind::tuple) : tuple();
    expect(")");
    return inner;
  }
  std::string text = expect(TokenKind::string, "an expression").text;
  while (peek().kind == TokenKind::string) text += take().text;
  return literal(std::move(text));
}

Expression ExpressionParser::number() {
  const Token& token = take();
  if (token.kind == TokenKind::real) return literal(number_of<double>(token.text));
  return literal(Integer{number_of<uint64_t>(token.text)});
}

Expression ExpressionParser::collection(Kind kind, std::string_view closing) {
  Expression all = node(kind);
  while (!at(closing)) {
    add_operand(all, expression());
    if (kind == Kind::dict) {
      expect(":");
      add_operand(all, expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return all;
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (accept("[")) {
      subject = subscript(std::move(subject));
    } else if (at("(")) {
      subject = node(Kind::call, moved(std::move(subject)));
      arguments(subject);
    } else if (!accept(".")) {
      return subject;
    } else if (peek().kind == TokenKind::integer) {
      subject = node(Kind::item, moved(std::move(subject), number()));
    } else {
      subject = node(Kind::attribute, moved(std::move(subject)));
      subject.name = variable().name;
    }
  }
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [this] { return at(":") || at("]") ? literal(None{}) : expression(); };
  Expression result = node(Kind::item, moved(std::move(object), at(":") ? bound() : expression()));
  if (accept(":")) {
    result.kind = Kind::slice;
    add_operand(result, bound());
    add_operand(result, accept(":") ? bound() : literal(None{}));
  }
  expect("]");
  return result;
}

Expression ExpressionParser::named_call(Kind kind, Expression subject) {
  Text name = variable().name;
  Expression call = node(kind, moved(std::move(subject)));
  call.name = std::move(name);
  return call;
}

Expression ExpressionParser::filters(Expression subject) {
  do {
    subject = named_call(Kind::filter, std::move(subject));
    if (at("(")) arguments(subject);
  } while (accept("|"));
  return subject;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  Expression call = named_call(Kind::test, std::move(subject));
  // One argument needs no brackets: `n is divisibleby 3`.
  const TokenKind next = peek().kind;
  const bool is_name = next == TokenKind::name && !at("else") && !at("or") && !at("and");
  if (at("(")) {
    arguments(call);
  } else if (is_name || next == TokenKind::string || next == TokenKind::integer || next == TokenKind::real || at("[") ||
             at("{")) {
    add_operand(call, postfix(primary()));
  }
  if (negated) return node(Kind::negation, moved(std::move(call)));
  return call;
}

void ExpressionParser::arguments(Expression& call) {
  expect("(");
  while (!at(")")) {
    if (at("*") || at("**")) fail("unpacking arguments with '{}' is not supported", take().text);
    if (peek().kind == TokenKind::name && tokens_[1].kind == TokenKind::symbol && tokens_[1].text == "=") {
      call.keywords.push_back(take().text);
      take();
    } else if (!call.keywords.empty()) {
      fail("an argument without a name follows one with a name");
    }
    add_operand(call, expression());
    if (!accept(",")) break;
  }
  expect(")");
}

}  // namespace tessera::jinja
