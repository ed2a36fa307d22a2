// Argument binding, the global functions, and the tests that follow `is`.
#include <algorithm>
#include <cstdlib>
#include <ctime>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

Value range(const Call& call) {
  const auto [first, second, third] = call.bind(1, "", "", "");
  const Integer start = second != nullptr ? first->as_whole() : 0;
  const Integer step = third != nullptr ? third->as_whole() : 1;
  if (step == 0) fail("range's step cannot be zero");
  const Integer count = count_range(start, (second != nullptr ? second : first)->as_whole(), step);
  if (count > max_range_items) fail("a range holds at most {} numbers", max_range_items);
  call.budget.spend_bytes(count * sizeof(Value));
  std::vector<Value> numbers;
  numbers.reserve(count);
  for (Integer i = 0; i < count; ++i) numbers.emplace_back(start + i * step);
  return {std::move(numbers), ListKind::range};
}

Value raise_exception(const Call& call) {
  fail("the template refuses this conversation: {:.1000}", to_text(*call.bind(1, "message")[0], call.budget).view());
}

Value strftime_now(const Call& call) {
  std::string_view pattern = call.bind(1, "format")[0]->as_string();
  timespec now{};
  timespec_get(&now, TIME_UTC);
  std::tm local{};
  localtime_r(&now.tv_sec, &local);
  Writer out(call.budget);
  for (size_t at = 0; (at = pattern.find('%')) != std::string_view::npos;) {
    const size_t size = pattern.substr(at).starts_with("%-") ? 3 : 2;
    const std::string directive(pattern.substr(at, size));
    if (directive.size() < size || !is_utf8(directive)) fail("strftime_now's format has an unfinished directive");
    out << pattern.substr(0, at);
    // Python adds microseconds, and its "now" has no time zone.
    if (directive == "%f") {
      out << format_text("{:06}", now.tv_nsec / 1000);
    } else if (directive != "%z" && directive != "%Z") {
      std::array<char, 64> field{};
      out << std::string_view(field.data(), std::strftime(field.data(), field.size(), directive.c_str(), &local));
    }
    pattern.remove_prefix(at + size);
  }
  return (out << pattern).take();
}

Value dict(const Call& call) { return dict_of(call); }

Value unsupported_global(const Call& call) { fail("the function '{}' is not supported", call.name); }

bool has_remainder(const Value& subject, const Value& divisor, Integer remainder, Budget& budget) {
  return are_equal(apply(Operator::modulo, subject, divisor, budget), remainder, budget);
}

// Whether the subject has cased characters, and all are of this case.
bool has_case(const Value& subject, Case wanted, Budget& budget) {
  const Text text = to_text(subject, budget);
  budget.spend_steps(text.view().size());
  return change_case(text.view(), wanted) == text.view() &&
         change_case(text.view(), wanted == Case::lower ? Case::upper : Case::lower) != text.view();
}

bool are_same(const Value& left, const Value& right, Budget& budget) {
  if (left.list() != nullptr || left.dict() != nullptr)
    return left.list() == right.list() && left.dict() == right.dict();
  return left.undefined() == nullptr && left.type_name() == right.type_name() && are_equal(left, right, budget);
}

bool apply_unary_test(const Value& subject, const Call& call) {
  const std::string_view name = call.name;
  // An undefined value can be measured, iterated over and called.
  const bool is_undefined = subject.undefined() != nullptr;
  const bool is_sized = is_undefined || subject.text() != nullptr || subject.dict() != nullptr;
  if (name == "defined") return !is_undefined;
  if (name == "undefined") return is_undefined;
  if (name == "none") return subject.none() != nullptr;
  if (name == "string") return subject.text() != nullptr;
  if (name == "mapping") return subject.dict() != nullptr;
  if (name == "iterable") return is_sized || subject.list() != nullptr || subject.loop() != nullptr;
  if (name == "sequence") return is_sized || (subject.list() != nullptr && subject.list()->is_sequence());
  if (name == "callable") return is_undefined || subject.function() != nullptr || subject.loop() != nullptr;
  if (name == "boolean") return subject.boolean() != nullptr;
  if (name == "true") return subject.boolean() != nullptr && *subject.boolean();
  if (name == "false") return subject.boolean() != nullptr && !*subject.boolean();
  if (name == "number") return subject.is_number();
  if (name == "integer") return subject.integer() != nullptr;
  if (name == "float") return subject.real() != nullptr;
  if (name == "even") return has_remainder(subject, Integer{2}, 0, call.budget);
  if (name == "odd") return has_remainder(subject, Integer{2}, 1, call.budget);
  if (name == "lower") return has_case(subject, Case::lower, call.budget);
  if (name == "upper") return has_case(subject, Case::upper, call.budget);
  fail("the test '{:.100}' is not supported", name);
}

}  // namespace

void Call::bind_to(std::span<const std::string_view> parameters, size_t num_required,
                   std::span<const Value*> arguments) const {
  if (positional.size() > parameters.size()) fail("'{}' takes at most {} arguments", name, parameters.size());
  for (size_t i = 0; i < positional.size(); ++i) arguments[i] = &positional[i];
  for (const auto& [keyword, value] : named) {
    budget.spend_steps(parameters.size());
    const size_t i = std::find(parameters.begin(), parameters.end(), keyword) - parameters.begin();
    if (i == parameters.size()) fail("'{}' takes no argument named '{}'", name, keyword);
    if (arguments[i] != nullptr) fail("'{}' is given '{}' twice", name, keyword);
    arguments[i] = &value;
  }
  for (size_t i = 0; i < num_required; ++i) {
    if (arguments[i] == nullptr) fail("'{}' lacks its argument number {}", name, i + 1);
  }
}

bool is_set(const Value* argument) { return argument != nullptr && is_true(*argument); }

bool apply_test(const Value& subject, const Call& call) {
  using enum Operator;
  constexpr std::array<std::pair<std::string_view, Operator>, 16> comparisons = {{
      {"equalto", equal},
      {"eq", equal},
      {"==", equal},
      {"ne", not_equal},
      {"!=", not_equal},
      {"in", in},
      {"lessthan", less},
      {"lt", less},
      {"<", less},
      {"le", less_equal},
      {"<=", less_equal},
      {"greaterthan", greater},
      {"gt", greater},
      {">", greater},
      {"ge", greater_equal},
      {">=", greater_equal},
  }};
  for (const auto& [name, op] : comparisons) {
    if (name == call.name) return is_true(apply(op, subject, *call.bind(1, "other")[0], call.budget));
  }
  if (call.name == "divisibleby") return has_remainder(subject, *call.bind(1, "num")[0], 0, call.budget);
  if (call.name == "sameas") return are_same(subject, *call.bind(1, "other")[0], call.budget);
  const bool result = apply_unary_test(subject, call);
  call.bind(0);
  return result;
}

Value find_global(std::string_view name) {
  if (name == "range") return Function{range};
  if (name == "raise_exception") return Function{raise_exception};
  if (name == "strftime_now") return Function{strftime_now};
  if (name == "dict") return Function{dict};
  if (name == "cycler" || name == "joiner" || name == "lipsum") return Function{unsupported_global};
  return {};
}

Dict dict_of(const Call& call) {
  if (call.positional.size() > 1) fail("'{}' takes at most 1 argument without a name", call.name);
  Dict built = call.positional.empty() ? Dict() : call.positional[0].as_dict();
  for (const auto& [name, value] : call.named) built.set(name, value);
  call.budget.spend_bytes(sizeof(Dict) + built.entries().size() * 2 * sizeof(Dict::Entry));
  return built;
}

}  // namespace tessera::jinja
