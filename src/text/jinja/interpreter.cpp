// Walks the syntax tree, with Jinja2's scoping: a loop's pass, a macro and a captured block each have their own names.
#include "text/jinja/interpreter.h"

#include <deque>
#include <memory>

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"

namespace tessera::jinja {
namespace {

struct Scope;
using ScopePointer = std::shared_ptr<Scope>;

struct Scope {
  ScopePointer parent;
  Dict names;
  bool is_macro_call = false;
};

// How a block was left.
enum class Flow : uint8_t { onward, loop_break, loop_continue };

class Interpreter {
 public:
  explicit Interpreter(int& line) : line_(line) {}

  std::string render(const Block& program, const Dict& variables) {
    const auto make_namespace = [this](const Call& call) {
      return Namespace{&namespaces_.emplace_back(dict_of(call))};
    };
    const ScopePointer globals = scope_within(nullptr);
    globals->names.set(std::string("namespace"), Function{make_namespace});
    return capture(program, std::make_shared<Scope>(Scope{globals, variables}));
  }

 private:
  static ScopePointer scope_within(const ScopePointer& parent) { return std::make_shared<Scope>(Scope{parent}); }

  std::string capture(const Block& block, const ScopePointer& scope) {
    Writer out(budget_);
    run(block, scope, out);
    return out.take();
  }

  Flow run(const Block& block, const ScopePointer& scope, Writer& out) {
    const DepthGuard guard(depth_, max_recursion);
    budget_.spend_steps(1 + block.size());
    for (const Statement& statement : block) {
      line_ = statement.line;
      if (const Flow flow = run(statement, scope, out); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  Flow run(const Statement& statement, const ScopePointer& scope, Writer& out) {
    using enum Statement::Kind;
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
      case print:
        out << to_text(value_of(statement, scope), budget_).view();
        break;
      case assignment:
        assign(expressions[0], value_of(statement, scope), scope);
        break;
      case branch: {
        size_t taken = 0;
        while (taken < expressions.size() && !is_true(evaluate(expressions[taken], scope))) ++taken;
        return run(statement.blocks[taken], scope, out);
      }
      case loop:
        return run_loop(statement, scope, out);
      case loop_break:
        return Flow::loop_break;
      case loop_continue:
        return Flow::loop_continue;
      case with: {
        const ScopePointer inner = scope_within(scope);
        for (size_t i = 0; i < expressions.size(); i += 2)
          assign(expressions[i], evaluate(expressions[i + 1], scope), inner);
        return run(statement.blocks[0], inner, out);
      }
      case macro:
        define_macro(statement, scope);
        break;
    }
    return Flow::onward;
  }

  // What a statement prints or assigns.
  Value value_of(const Statement& statement, const ScopePointer& scope) {
    if (!statement.blocks.empty()) captured_ = capture(statement.blocks[0], scope_within(scope));
    return evaluate(statement.expressions.back(), scope);
  }

  Flow run_loop(const Statement& statement, const ScopePointer& scope, Writer& out) {
    const Expression& target = statement.expressions[0];
    const auto loop = std::make_shared<Loop>(iterable(evaluate(statement.expressions[1], scope), budget_));
    if (statement.expressions.size() == 3) {
      closed_over_.push_back(scope);
      budget_.spend_bytes(scope_bytes(*scope));
      loop->condition = [this, &statement, index = closed_over_.size() - 1](const Value& item) {
        const ScopePointer inner = scope_within(closed_over_[index]);
        assign(statement.expressions[0], item, inner);
        return is_true(evaluate(statement.expressions[2], inner));
      };
    }
    // Jinja2 runs the else unless some pass reaches the end of the body.
    bool completed_a_pass = false;
    for (size_t index = 0; const Value* item = loop->item(index); ++index) {
      loop->index = index;
      const ScopePointer inner = scope_within(scope);
      inner->names.set(loop_name_, loop);
      assign(target, *item, inner);
      const Flow flow = run(statement.blocks[0], inner, out);
      if (flow == Flow::loop_break) break;
      completed_a_pass |= flow == Flow::onward;
    }
    return completed_a_pass ? Flow::onward : run(statement.blocks[1], scope_within(scope), out);
  }

  static size_t scope_bytes(const Scope& scope) {
    return sizeof(Scope) + (scope.names.entries().size() + 1) * sizeof(Dict::Entry);
  }

  void define_macro(const Statement& macro, const ScopePointer& scope) {
    closed_over_.push_back(scope);
    budget_.spend_bytes(scope_bytes(*scope));
    const auto call = [this, &macro, index = closed_over_.size() - 1](const Call& arguments) {
      return call_macro(macro, scope_within(closed_over_[index]), arguments);
    };
    assign(macro.expressions[0], Function{call}, scope);
  }

  Value call_macro(const Statement& macro, const ScopePointer& scope, const Call& call) {
    const std::span<const Expression> signature = std::span(macro.expressions).subspan(1);
    std::vector<std::string_view> parameters;
    for (size_t i = 0; i < signature.size(); i += 2) parameters.push_back(signature[i].name.view());
    std::vector<const Value*> arguments(parameters.size());
    call.bind_to(parameters, 0, arguments);
    scope->is_macro_call = true;
    for (size_t i = 0; i < arguments.size(); ++i) {
      assign(signature[2 * i], arguments[i] != nullptr ? *arguments[i] : evaluate(signature[2 * i + 1], scope), scope);
    }
    return capture(macro.blocks[0], scope);
  }

  void assign(const Expression& target, const Value& value, const ScopePointer& scope) {
    budget_.spend_bytes(sizeof(Value) + target.name.view().size());
    if (target.kind == Expression::Kind::variable) return scope->names.set(target.name, value);
    if (target.kind == Expression::Kind::attribute) {
      const Value object = evaluate(target.operands[0], scope);
      if (object.space() == nullptr) object.refuse("a namespace to assign to");
      return object.space()->attributes->set(target.name, value);
    }
    const std::vector<Value> items = items_of(value, budget_);
    if (items.size() != target.operands.size()) {
      fail("cannot unpack {} values into {} names", items.size(), target.operands.size());
    }
    for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
  }

  Value look_up(const Text& name, const Scope* scope) {
    const Value key = name;
    for (; scope != nullptr; scope = scope->parent.get()) {
      budget_.spend_bytes(name.view().size());
      if (const Value* found = scope->names.find(key)) return *found;
      if (scope->is_macro_call && (name.view() == "varargs" || name.view() == "kwargs")) {
        fail("a macro's '{}' is not supported", name.view());
      }
    }
    Value global = find_global(name.view());
    return global.undefined() == nullptr ? global : Undefined{name};
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    using enum Expression::Kind;
    const DepthGuard guard(depth_, max_recursion);
    budget_.spend_steps(1);
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case literal:
        return expression.literal;
      case variable:
        return look_up(expression.name, scope.get());
      case captured:
        return captured_;
      case negation:
        return !is_true(evaluate(operands[0], scope));
      case conjunction:
      case disjunction: {
        Value left = evaluate(operands[0], scope);
        return is_true(left) == (expression.kind == conjunction) ? evaluate(operands[1], scope) : left;
      }
      case condition:
        return evaluate(operands[is_true(evaluate(operands[1], scope)) ? 0 : 2], scope);
      case arithmetic:
      case comparison:
        return evaluate_chain(expression, scope);
      default:
        break;
    }
    std::vector<Value> values;
    values.reserve(operands.size());
    for (const Expression& operand : operands) values.push_back(evaluate(operand, scope));
    line_ = expression.line;
    return combine(expression, std::move(values));
  }

  Value evaluate_chain(const Expression& chain, const ScopePointer& scope) {
    const bool compares = chain.kind == Expression::Kind::comparison;
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.operators.size(); ++i) {
      Value right = evaluate(chain.operands[i + 1], scope);
      line_ = chain.operands[i + 1].line;
      Value result = apply(chain.operators[i], left, right, budget_);
      if (compares && !is_true(result)) return false;
      left = std::move(compares ? right : result);
    }
    return compares ? Value(true) : left;
  }

  // The expressions that need all of their operands.
  Value combine(const Expression& expression, std::vector<Value> values) {
    using enum Expression::Kind;
    switch (expression.kind) {
      case list:
      case tuple:
        budget_.spend_bytes(sizeof(List) + values.size() * sizeof(Value));
        return {std::move(values), expression.kind == list ? ListKind::list : ListKind::tuple};
      case dict: {
        budget_.spend_bytes(sizeof(Dict) + values.size() * sizeof(Value));
        Dict built;
        for (size_t i = 0; i < values.size(); i += 2) built.set(values[i], values[i + 1]);
        return built;
      }
      case attribute:
        return get_attribute(values[0], expression.name, budget_);
      case item:
        return get_item(values[0], values[1], budget_);
      case slice:
        return get_slice(values[0], values[1], values[2], values[3], budget_);
      case minus:
      case plus:
        if (!values[0].is_number()) values[0].refuse("a number");
        return apply(Operator::multiply, values[0], Integer{expression.kind == minus ? -1 : 1}, budget_);
      default:
        return invoke(expression, std::move(values));
    }
  }

  // A call, a filter or a test.
  Value invoke(const Expression& expression, std::vector<Value> values) {
    const Value subject = values[0];
    const bool is_call = expression.kind == Expression::Kind::call;
    Call call{budget_, (is_call ? expression.operands[0] : expression).name.view()};
    const size_t first_named = values.size() - expression.keywords.size();
    for (size_t i = first_named; i < values.size(); ++i) {
      call.named.emplace_back(expression.keywords[i - first_named], std::move(values[i]));
    }
    values.resize(first_named);
    values.erase(values.begin());
    call.positional = std::move(values);
    if (expression.kind == Expression::Kind::filter) return apply_filter(subject, call);
    if (expression.kind == Expression::Kind::test) return apply_test(subject, call);
    if (subject.function() == nullptr) subject.refuse("a function");
    return subject.function()->run(call);
  }

  int& line_;
  int depth_ = 0;
  Budget budget_;
  const Value loop_name_ = std::string("loop");
  Value captured_;
  // Values only point into these two, so that none owns itself.
  std::deque<Dict> namespaces_;
  std::vector<ScopePointer> closed_over_;
};

}  // namespace

std::string interpret(const Block& program, const Dict& variables, int& line) {
  return Interpreter(line).render(program, variables);
}

}  // namespace tessera::jinja
