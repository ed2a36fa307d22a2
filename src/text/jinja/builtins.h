// The filters, tests, methods and global functions that templates call.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace tessera::jinja {

// The arguments of one call, without the subject of a filter, test or method.
struct Call {
  Budget& budget;
  std::string_view name;
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // The argument of each parameter, or null if it was left out. The first `num_required` cannot be.
  template <class... Names>
  std::array<const Value*, sizeof...(Names)> bind(size_t num_required, Names... parameters) const {
    std::array<const Value*, sizeof...(Names)> arguments{};
    bind_to(std::array<std::string_view, sizeof...(Names)>{parameters...}, num_required, arguments);
    return arguments;
  }

  void bind_to(std::span<const std::string_view> parameters, size_t num_required,
               std::span<const Value*> arguments) const;
};

// For an argument that Python defaults to None, and to False.
inline bool is_given(const Value* argument) { return argument != nullptr && argument->none() == nullptr; }
bool is_set(const Value* argument);

// The filter or test is the one that `call` names.
Value apply_filter(const Value& subject, const Call& call);
bool apply_test(const Value& subject, const Call& call);

// The method bound to `object`; undefined if Python has none of that name.
Value find_method(const Value& object, std::string_view name);
// Runs the method that `call` names.
Value call_method(const Value& object, const Call& call);

// Undefined if there is none of that name.
Value find_global(std::string_view name);
// What dict(...) builds.
Dict dict_of(const Call& call);

}  // namespace tessera::jinja
