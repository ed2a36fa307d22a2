// The values that templates compute with. They are Python's, and cheap to copy.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/json.h"
#include "text/jinja/limits.h"

namespace tessera::jinja {

// Holds JSON's signed and unsigned 64-bit numbers alike.
using Integer = __int128;

// An immutable string of valid UTF-8.
class Text {
 public:
  Text() = default;
  // `is_markup` is the mark of the `safe` filter: what `+` joins to such a text is escaped as HTML.
  explicit Text(std::string text, bool is_markup = false);

  std::string_view view() const { return buffer_ ? std::string_view(buffer_->data(), size_) : ""; }
  bool is_markup() const { return is_markup_; }

  // Takes amortised time linear in `suffix`, so that a template may grow a string in a loop.
  Text followed_by(std::string_view suffix, Budget& budget) const;

 private:
  std::shared_ptr<std::string> buffer_;  // this text is a prefix of it
  uint32_t size_ = 0;
  bool is_markup_ = false;
  bool may_grow_ = false;  // one rendering made the buffer, so no other thread sees it
};

struct Undefined {
  Text name;  // of what was looked for
};
struct None {};
struct List;
class Dict;
class Loop;
struct Function;
struct Call;

// The interpreter owns its attributes, so that values never form cycles.
struct Namespace {
  Dict* attributes;
};

enum class ListKind : uint8_t { list, tuple, range, keys, values, items, generator };

class Value {
 public:
  Value();  // undefined
  Value(Undefined undefined);
  Value(None none);
  Value(std::same_as<bool> auto flag) : data_(flag) {}
  Value(Integer number);
  Value(std::same_as<double> auto number) : data_(number) {}
  Value(Text text);
  Value(std::string text);
  Value(std::string_view text);
  Value(std::vector<Value> items, ListKind kind = ListKind::list);
  Value(Dict dict);
  Value(Namespace space);
  Value(std::shared_ptr<Loop> loop);
  Value(Function function);

  // Out of line, because they are long and used everywhere.
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  static Value from_json(const Json& json);

  // Each is null if the value is of another type.
  const Undefined* undefined() const { return std::get_if<Undefined>(&data_); }
  const None* none() const { return std::get_if<None>(&data_); }
  const bool* boolean() const { return std::get_if<bool>(&data_); }
  const Integer* integer() const { return std::get_if<Integer>(&data_); }
  const double* real() const { return std::get_if<double>(&data_); }
  const Text* text() const { return std::get_if<Text>(&data_); }
  const Namespace* space() const { return std::get_if<Namespace>(&data_); }
  const List* list() const { return shared<const List>(); }
  const Dict* dict() const { return shared<const Dict>(); }
  Loop* loop() const { return shared<Loop>(); }
  const Function* function() const { return shared<const Function>(); }

  // As in Python, a bool counts as a whole number.
  bool is_whole() const { return integer() != nullptr || boolean() != nullptr; }
  bool is_number() const { return is_whole() || real() != nullptr; }

  // Each fails if the value is of another type.
  Integer as_whole() const;
  double as_real() const;  // of any number
  std::string_view as_string() const;
  const Dict& as_dict() const;

  // Fails, saying that `wanted` was needed where this value was found.
  [[noreturn]] void refuse(std::string_view wanted) const;
  void require_defined() const;

  std::string_view type_name() const;
  // How many levels of values this one owns. It is at most max_nesting, so recursion over a value is safe.
  int depth() const;

 private:
  template <class T>
  T* shared() const {
    const auto* pointer = std::get_if<std::shared_ptr<T>>(&data_);
    return pointer == nullptr ? nullptr : pointer->get();
  }

  void check_depth() const;

  std::variant<Undefined, None, bool, Integer, double, Text, Namespace, std::shared_ptr<const List>,
               std::shared_ptr<const Dict>, std::shared_ptr<Loop>, std::shared_ptr<const Function>>
      data_;
};

inline Value undefined_value(std::string_view name) { return Undefined{Text(std::string(name))}; }

struct List {
  std::vector<Value> items;
  ListKind kind = ListKind::list;
  int depth = 0;
  mutable size_t num_taken = 0;  // a generator yields each item once

  bool is_sequence() const { return kind == ListKind::list || kind == ListKind::tuple || kind == ListKind::range; }

  // What an iteration sees. It uses a generator up, unless it stops after `limit` items.
  std::span<const Value> take(size_t limit = SIZE_MAX) const;
};

// Keeps its entries in order of insertion. Keys are strings, numbers or none.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  const std::vector<Entry>& entries() const { return entries_; }
  const Value* find(const Value& key) const;
  void set(Value key, Value value);
  int depth() const { return depth_; }

 private:
  std::vector<uint32_t>::const_iterator lower_bound(const Value& key) const;

  std::vector<Entry> entries_;
  std::vector<uint32_t> sorted_;  // indices of entries_, in order of key
  int depth_ = 1;
};

// The `loop` of a for statement. Its condition sees an item only once that item is needed, as in Jinja2.
class Loop {
 public:
  explicit Loop(Value list) : list_(std::move(list)), candidates_(list_.list()->take()) {}

  // Null past the end.
  const Value* item(size_t position);
  size_t length();
  int depth() const { return list_.depth() + 1; }

  size_t index = 0;
  std::function<bool(const Value&)> condition;  // may be empty

 private:
  Value list_;
  std::span<const Value> candidates_;
  std::vector<const Value*> accepted_;
};

struct Function {
  std::function<Value(const Call&)> run;
  int depth = 0;  // of the values that it captures
};

}  // namespace tessera::jinja
