// Arithmetic, comparison, iteration and look-up, with Python's results and Python's refusals.
#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

// Integers stay well inside their type, so that negating or dividing one cannot overflow.
constexpr Integer max_integer = Integer{1} << 120;

Integer checked(Integer number, bool overflowed = false) {
  if (overflowed || number > max_integer || number < -max_integer) fail("integers beyond 2**120 are not supported");
  return number;
}

Integer product(Integer left, Integer right) {
  Integer result = 0;
  const bool overflowed = __builtin_mul_overflow(left, right, &result);
  return checked(result, overflowed);
}

Value real_arithmetic(Operator op, double left, double right) {
  if (op == Operator::add) return left + right;
  if (op == Operator::subtract) return left - right;
  if (op == Operator::multiply) return left * right;
  if (op == Operator::power) {
    const double power = std::pow(left, right);
    if (!std::isfinite(power)) fail("{} ** {} is not a finite real number", left, right);
    return power;
  }
  if (right == 0) fail("division by zero");
  if (op == Operator::divide) return left / right;
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  if (op == Operator::modulo) return std::copysign(remainder, right);
  return std::copysign(std::round((left - remainder) / right), left / right);
}

Value whole_arithmetic(Operator op, Integer left, Integer right) {
  if (op == Operator::add) return checked(left + right);
  if (op == Operator::subtract) return checked(left - right);
  if (op == Operator::multiply) return product(left, right);
  if (op == Operator::divide || (op == Operator::power && right < 0)) {
    return real_arithmetic(op, static_cast<double>(left), static_cast<double>(right));
  }
  if (op == Operator::power) {
    Integer power = 1;
    for (; right > 0; right /= 2) {
      if (right % 2 == 1) power = product(power, left);
      if (right > 1) left = product(left, left);
    }
    return power;
  }
  if (right == 0) fail("division by zero");
  Integer remainder = left % right;
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == Operator::modulo ? remainder : (left - remainder) / right;
}

bool is_list_or_tuple(const Value& value) {
  return value.list() != nullptr && (value.list()->kind == ListKind::list || value.list()->kind == ListKind::tuple);
}

bool are_alike_lists(const Value& left, const Value& right) {
  return is_list_or_tuple(left) && is_list_or_tuple(right) && left.list()->kind == right.list()->kind;
}

void append_items(std::vector<Value>& to, std::span<const Value> items, Budget& budget) {
  budget.spend_bytes(items.size_bytes());
  to.insert(to.end(), items.begin(), items.end());
}

Value repeat(const Value& sequence, Integer count, Budget& budget) {
  if (sequence.text() != nullptr) {
    Writer out(budget);
    for (Integer i = 0; i < count; ++i) out << sequence.as_string();
    return Text(out.take(), sequence.text()->is_markup());
  }
  if (!is_list_or_tuple(sequence)) sequence.refuse("a number, a string or a list to multiply");
  const std::vector<Value>& once = sequence.list()->items;
  // Paid for in advance, so that an absurd count allocates nothing.
  budget.spend_steps(static_cast<size_t>(std::clamp<Integer>(count, 0, max_steps + 1)) * (1 + once.size()));
  std::vector<Value> items;
  for (Integer i = 0; i < count; ++i) append_items(items, once, budget);
  return {std::move(items), sequence.list()->kind};
}

Value add_texts(const Value& left, const Value& right, Budget& budget) {
  if (!left.text()->is_markup() && !right.text()->is_markup()) {
    return left.text()->followed_by(right.as_string(), budget);
  }
  Writer out(budget);
  out << to_markup(left, budget).view() << to_markup(right, budget).view();
  return Text(out.take(), true);
}

Value arithmetic(Operator op, const Value& left, const Value& right, Budget& budget) {
  if (left.is_whole() && right.is_whole()) return whole_arithmetic(op, left.as_whole(), right.as_whole());
  if (left.is_number() && right.is_number()) return real_arithmetic(op, left.as_real(), right.as_real());
  if (op == Operator::add && left.text() != nullptr && right.text() != nullptr) return add_texts(left, right, budget);
  if (op == Operator::add && are_alike_lists(left, right)) {
    std::vector<Value> items = items_of(left, budget);
    append_items(items, right.list()->items, budget);
    return {std::move(items), left.list()->kind};
  }
  if (op == Operator::multiply && right.is_whole()) return repeat(left, right.as_whole(), budget);
  if (op == Operator::multiply && left.is_whole()) return repeat(right, left.as_whole(), budget);
  if (op == Operator::modulo && left.text() != nullptr) return format_percent(left, right, budget);
  left.require_defined();
  right.require_defined();
  constexpr std::array symbols = {"+", "-", "*", "/", "//", "%", "**"};
  fail("cannot apply {} to {} and {}", symbols[static_cast<size_t>(op)], left.type_name(), right.type_name());
}

bool contains(const Value& container, const Value& sought, Budget& budget) {
  if (container.text() != nullptr) {
    budget.spend_bytes(container.as_string().size() + sought.as_string().size());
    return find_text(container.as_string(), sought.as_string()) != std::string_view::npos;
  }
  if (container.dict() != nullptr) {
    if (sought.dict() != nullptr || (sought.list() != nullptr && sought.list()->kind == ListKind::list)) {
      sought.refuse("something that can be a key");
    }
    return container.dict()->find(sought) != nullptr;
  }
  const Value sequence = iterable(container, budget);
  const List& list = *sequence.list();
  for (size_t i = list.num_taken; i < list.items.size(); ++i) {
    list.take(1);
    if (are_equal(list.items[i], sought, budget)) return true;
  }
  return false;
}

bool is_less_or_equal(const Value& left, const Value& right, Budget& budget) {
  return is_less(left, right, budget) || are_equal(left, right, budget);
}

Value loop_attribute(const Value& object, std::string_view name) {
  Loop& loop = *object.loop();
  const Integer index = loop.index;
  if (name == "index0") return index;
  if (name == "index") return index + 1;
  if (name == "first") return index == 0;
  if (name == "last") return loop.item(loop.index + 1) == nullptr;
  if (name == "length") return Integer{loop.length()};
  if (name == "revindex") return loop.length() - index;
  if (name == "revindex0") return loop.length() - index - 1;
  if (name == "depth") return Integer{1};
  if (name == "depth0") return Integer{0};
  const Value* neighbour = nullptr;
  if (name == "previtem" && index > 0) neighbour = loop.item(loop.index - 1);
  if (name == "nextitem") neighbour = loop.item(loop.index + 1);
  return neighbour != nullptr ? *neighbour : find_method(object, name);
}

// Python's own attributes, as opposed to items.
Value own_attribute(const Value& object, const Text& name) {
  if (object.loop() != nullptr) return loop_attribute(object, name.view());
  if (object.space() == nullptr) return find_method(object, name.view());
  const Value* found = object.space()->attributes->find(name);
  return found != nullptr ? *found : Value();
}

bool is_sequence(const Value& value) {
  return value.text() != nullptr || (value.list() != nullptr && value.list()->is_sequence());
}

// `count` items or characters from `first` on, `step` apart.
Value pick(const Value& sequence, Integer first, Integer count, Integer step, Budget& budget) {
  if (const List* list = sequence.list()) {
    budget.spend_bytes(count * sizeof(Value));
    std::vector<Value> items;
    items.reserve(count);
    for (Integer i = 0; i < count; ++i) items.push_back(list->items[first + i * step]);
    return {std::move(items), list->kind};
  }
  const std::string_view text = sequence.as_string();
  std::string picked;
  size_t offset = count > 0 ? offset_of_character(text, first) : 0;
  for (Integer i = 0; i < count; ++i) {
    if (i > 0 && step > 0) offset += offset_of_character(text.substr(offset), step);
    for (Integer back = 0; i > 0 && back > step; --back) offset -= last_character(text.substr(0, offset)).size();
    picked += first_character(text.substr(offset));
  }
  return Text(std::move(picked), sequence.text()->is_markup());
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right, Budget& budget) {
  switch (op) {
    case Operator::concatenate:
      return to_text(left, budget).followed_by(to_text(right, budget).view(), budget);
    case Operator::equal:
      return are_equal(left, right, budget);
    case Operator::not_equal:
      return !are_equal(left, right, budget);
    case Operator::less:
      return is_less(left, right, budget);
    case Operator::less_equal:
      return is_less_or_equal(left, right, budget);
    case Operator::greater:
      return is_less(right, left, budget);
    case Operator::greater_equal:
      return is_less_or_equal(right, left, budget);
    case Operator::in:
      return contains(right, left, budget);
    case Operator::not_in:
      return !contains(right, left, budget);
    default:
      return arithmetic(op, left, right, budget);
  }
}

bool is_true(const Value& value) {
  if (value.is_number()) return value.as_real() != 0;
  if (value.text() != nullptr) return !value.as_string().empty();
  if (value.list() != nullptr) return value.list()->kind == ListKind::generator || !value.list()->items.empty();
  if (value.dict() != nullptr) return !value.dict()->entries().empty();
  return value.undefined() == nullptr && value.none() == nullptr;
}

bool are_equal(const Value& left, const Value& right, Budget& budget) {
  budget.spend_steps(1);
  if (left.text() != nullptr && right.text() != nullptr) {
    if (left.as_string().size() == right.as_string().size()) budget.spend_bytes(left.as_string().size());
    return left.as_string() == right.as_string();
  }
  if (left.is_whole() && right.is_whole()) return left.as_whole() == right.as_whole();
  if (left.is_number() && right.is_number()) return left.as_real() == right.as_real();
  if (left.type_name() != right.type_name()) return false;
  if (const List* list = left.list()) {
    if (list == right.list()) return true;
    if (!list->is_sequence()) fail("comparing {} is not supported", left.type_name());
    return std::equal(list->items.begin(), list->items.end(), right.list()->items.begin(), right.list()->items.end(),
                      [&](const Value& a, const Value& b) { return are_equal(a, b, budget); });
  }
  if (const Dict* dict = left.dict()) {
    return dict->entries().size() == right.dict()->entries().size() &&
           std::all_of(dict->entries().begin(), dict->entries().end(), [&](const Dict::Entry& entry) {
             const Value* other = right.dict()->find(entry.first);
             return other != nullptr && are_equal(entry.second, *other, budget);
           });
  }
  if (left.space() != nullptr) return left.space()->attributes == right.space()->attributes;
  return left.loop() == right.loop() && left.function() == right.function();
}

bool is_less(const Value& left, const Value& right, Budget& budget) {
  budget.spend_steps(1);
  if (left.is_whole() && right.is_whole()) return left.as_whole() < right.as_whole();
  if (left.is_number() && right.is_number()) return left.as_real() < right.as_real();
  if (left.text() != nullptr && right.text() != nullptr) {
    budget.spend_bytes(std::min(left.as_string().size(), right.as_string().size()));
    return left.as_string() < right.as_string();  // UTF-8 sorts as its code points do
  }
  if (are_alike_lists(left, right)) {
    const std::vector<Value>& a = left.list()->items;
    const std::vector<Value>& b = right.list()->items;
    for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
      if (!are_equal(a[i], b[i], budget)) return is_less(a[i], b[i], budget);
    }
    return a.size() < b.size();
  }
  left.require_defined();
  right.require_defined();
  fail("cannot order {} and {}", left.type_name(), right.type_name());
}

std::vector<size_t> sorted_order(std::span<const Value> keys, bool descending, Budget& budget) {
  std::vector<size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return descending ? is_less(keys[b], keys[a], budget) : is_less(keys[a], keys[b], budget);
  });
  return order;
}

Integer truncate(const Value& number) {
  if (number.is_whole()) return number.as_whole();
  const double real = number.as_real();
  const bool fits = std::abs(real) <= static_cast<double>(max_integer);
  return checked(fits ? static_cast<Integer>(real) : 0, !fits);
}

size_t length_of(const Value& value, Budget& budget) {
  if (value.text() != nullptr) {
    budget.spend_bytes(value.as_string().size());
    return count_characters(value.as_string());
  }
  if (value.list() != nullptr && value.list()->kind != ListKind::generator) return value.list()->items.size();
  if (value.dict() != nullptr) return value.dict()->entries().size();
  if (value.undefined() != nullptr) return 0;
  value.refuse("something with a length");
}

std::vector<Value> keys_of(const Dict& dict, Budget& budget) {
  budget.spend_bytes(dict.entries().size() * sizeof(Value));
  std::vector<Value> keys;
  keys.reserve(dict.entries().size());
  for (const Dict::Entry& entry : dict.entries()) keys.push_back(entry.first);
  return keys;
}

Value iterable(const Value& value, Budget& budget) {
  if (value.list() != nullptr) return value;
  if (value.dict() != nullptr) return keys_of(*value.dict(), budget);
  std::vector<Value> characters;
  if (value.undefined() != nullptr) return characters;
  if (value.text() == nullptr) value.refuse("something to iterate over");
  budget.spend_bytes(length_of(value, budget) * 2 * sizeof(Value));
  for (std::string_view rest = value.as_string(); !rest.empty(); rest.remove_prefix(first_character(rest).size())) {
    characters.emplace_back(first_character(rest));
  }
  return characters;
}

std::vector<Value> items_of(const Value& value, Budget& budget) {
  std::vector<Value> items;
  append_items(items, iterable(value, budget).list()->take(), budget);
  return items;
}

Value get_attribute(const Value& object, const Text& name, Budget& budget) {
  Value own = own_attribute(object, name);
  return own.undefined() == nullptr ? own : get_item(object, name, budget);
}

Value get_item(const Value& object, const Value& key, Budget& budget) {
  object.require_defined();
  if (key.text() != nullptr) budget.spend_bytes(key.as_string().size());
  if (const Value* found = object.dict() != nullptr ? object.dict()->find(key) : nullptr) return *found;
  if (key.is_whole() && is_sequence(object)) {
    const Integer length = length_of(object, budget);
    const Integer index = key.as_whole() + (key.as_whole() < 0 ? length : 0);
    if (index < 0 || index >= length) return undefined_value(format_text("[{}]", key.as_whole()));
    return object.list() != nullptr ? object.list()->items[index] : pick(object, index, 1, 1, budget);
  }
  if (key.text() == nullptr) return {};
  Value own = own_attribute(object, *key.text());
  return own.undefined() == nullptr ? own : Undefined{*key.text()};
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget) {
  if (!is_sequence(object)) object.refuse("a string or a list to slice");
  const Integer length = length_of(object, budget);
  const Integer stride = step.none() != nullptr ? 1 : step.as_whole();
  if (stride == 0) fail("a slice's step cannot be zero");
  const Integer lowest = stride > 0 ? 0 : -1;
  const Integer highest = lowest + length;
  const auto position = [&](const Value& bound, Integer otherwise) {
    if (bound.none() != nullptr) return otherwise;
    return std::clamp(bound.as_whole() + (bound.as_whole() < 0 ? length : 0), lowest, highest);
  };
  const Integer first = position(start, stride > 0 ? lowest : highest);
  const Integer end = position(stop, stride > 0 ? highest : lowest);
  return pick(object, first, count_range(first, end, stride), stride, budget);
}

Integer count_range(Integer start, Integer stop, Integer step) {
  return std::max<Integer>(0, (stop - start + step + (step > 0 ? -1 : 1)) / step);
}

}  // namespace tessera::jinja
