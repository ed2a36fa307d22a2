// Python's operators on values, and Jinja's rules for looking inside one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "text/jinja/value.h"

namespace tessera::jinja {

enum class Operator : uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply(Operator op, const Value& left, const Value& right, Budget& budget);

bool is_true(const Value& value);
bool are_equal(const Value& left, const Value& right, Budget& budget);
bool is_less(const Value& left, const Value& right, Budget& budget);
// The indices of `keys` in a stable sort.
std::vector<size_t> sorted_order(std::span<const Value> keys, bool descending, Budget& budget);
// A number rounded towards zero.
Integer truncate(const Value& number);
// How many numbers range(start, stop, step) holds. The step is not zero.
Integer count_range(Integer start, Integer stop, Integer step);

size_t length_of(const Value& value, Budget& budget);
std::vector<Value> keys_of(const Dict& dict, Budget& budget);
// A value whose list() holds what iterating over `value` yields.
Value iterable(const Value& value, Budget& budget);
// What iterating over `value` yields.
std::vector<Value> items_of(const Value& value, Budget& budget);

// `object.name` prefers a method to an item, and `object[key]` an item to a method.
Value get_attribute(const Value& object, const Text& name, Budget& budget);
Value get_item(const Value& object, const Value& key, Budget& budget);
// A bound that is left out is none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace tessera::jinja
