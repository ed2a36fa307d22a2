// Constructs values, and keeps their invariants.
#include "text/jinja/value.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

// None, then numbers, then strings, then everything that cannot be a key.
int rank_of(const Value& key) {
  if (key.text() != nullptr) return 2;
  if (key.is_number()) return 1;
  return key.none() != nullptr ? 0 : 3;
}

bool key_precedes(const Value& left, const Value& right) {
  const int rank = rank_of(left);
  if (rank != rank_of(right)) return rank < rank_of(right);
  if (rank == 2) return left.as_string() < right.as_string();
  if (left.is_whole() && right.is_whole()) return left.as_whole() < right.as_whole();
  return rank == 1 && left.as_real() < right.as_real();
}

Value checked_text(const std::string& text) {
  if (!is_utf8(text)) fail("the conversation holds text that is not valid UTF-8. Convert it to UTF-8");
  return text;
}

}  // namespace

Text::Text(std::string text, bool is_markup) : size_(text.size()), is_markup_(is_markup) {
  check_text_size(text.size());
  buffer_ = std::make_shared<std::string>(std::move(text));
}

Text Text::followed_by(std::string_view suffix, Budget& budget) const {
  const size_t size = size_ + suffix.size();
  check_text_size(size);
  budget.spend_bytes(suffix.size());
  Text longer = *this;
  // A buffer never moves, since views of it may be in use.
  if (!may_grow_ || buffer_->size() != size_ || buffer_->capacity() < size) {
    budget.spend_bytes(size_);
    longer.buffer_ = std::make_shared<std::string>();
    longer.buffer_->reserve(size + size / 2);
    longer.buffer_->append(view());
  }
  longer.buffer_->append(suffix);
  longer.size_ = size;
  longer.is_markup_ = false;
  longer.may_grow_ = true;
  return longer;
}

Value::Value() = default;
Value::Value(Undefined undefined) : data_(std::move(undefined)) {}
Value::Value(None none) : data_(none) {}
Value::Value(Integer number) : data_(number) {}
Value::Value(Text text) : data_(std::move(text)) {}
Value::Value(std::string text) : Value(Text(std::move(text))) {}
Value::Value(std::string_view text) : Value(std::string(text)) {}
Value::Value(Namespace space) : data_(space) {}
Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) { check_depth(); }
Value::Value(std::shared_ptr<Loop> loop) : data_(std::move(loop)) { check_depth(); }
Value::Value(Function function) : data_(std::make_shared<const Function>(std::move(function))) { check_depth(); }

Value::Value(std::vector<Value> items, ListKind kind) {
  int deepest = 0;
  for (const Value& item : items) deepest = std::max(deepest, item.depth());
  data_ = std::make_shared<const List>(List{.items = std::move(items), .kind = kind, .depth = deepest + 1});
  check_depth();
}

Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value Value::from_json(const Json& json) {
  if (json.is_string()) return checked_text(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_array()) {
    std::vector<Value> items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(from_json(item));
    return items;
  }
  if (json.is_object()) {
    Dict dict;
    for (const auto& [key, member] : json.get_ref<const Json::object_t&>()) {
      dict.set(checked_text(key), from_json(member));
    }
    return dict;
  }
  return None{};
}

Integer Value::as_whole() const {
  if (!is_whole()) refuse("an integer");
  return integer() != nullptr ? *integer() : Integer{*boolean()};
}

double Value::as_real() const {
  if (!is_number()) refuse("a number");
  return real() != nullptr ? *real() : static_cast<double>(as_whole());
}

std::string_view Value::as_string() const {
  if (text() == nullptr) refuse("a string");
  return text()->view();
}

const Dict& Value::as_dict() const {
  if (dict() == nullptr) refuse("a mapping");
  return *dict();
}

void Value::refuse(std::string_view wanted) const {
  require_defined();
  fail("expected {}, but found {}", wanted, type_name());
}

void Value::require_defined() const {
  if (undefined() == nullptr) return;
  const std::string_view name = undefined()->name.view();
  if (name.empty()) fail("a value is undefined");
  fail("'{:.100}' is undefined", name);
}

std::string_view Value::type_name() const {
  if (list() != nullptr) {
    constexpr std::array names = {
        "a list", "a tuple", "a range", "a mapping's keys", "a mapping's values", "a mapping's items", "a generator"};
    return names[static_cast<size_t>(list()->kind)];
  }
  constexpr std::array names = {"an undefined value", "none", "a boolean", "an integer", "a float",   "a string",
                                "a namespace",        "",     "a mapping", "a loop",     "a function"};
  static_assert(names.size() == std::variant_size_v<decltype(data_)>);
  return names[data_.index()];
}

int Value::depth() const {
  if (list() != nullptr) return list()->depth;
  if (dict() != nullptr) return dict()->depth();
  if (loop() != nullptr) return loop()->depth();
  return function() != nullptr ? function()->depth + 1 : 0;
}

void Value::check_depth() const {
  if (depth() > max_nesting) fail("a value is nested more than {} levels deep", max_nesting);
}

std::span<const Value> List::take(size_t limit) const {
  const auto taken = std::span(items).subspan(num_taken, std::min(limit, items.size() - num_taken));
  if (kind == ListKind::generator) num_taken += taken.size();
  return taken;
}

std::vector<uint32_t>::const_iterator Dict::lower_bound(const Value& key) const {
  return std::lower_bound(sorted_.begin(), sorted_.end(), key, [this](uint32_t index, const Value& sought) {
    return key_precedes(entries_[index].first, sought);
  });
}

const Value* Dict::find(const Value& key) const {
  const auto place = lower_bound(key);
  if (place == sorted_.end() || key_precedes(key, entries_[*place].first)) return nullptr;
  return &entries_[*place].second;
}

void Dict::set(Value key, Value value) {
  if (rank_of(key) == 3) key.refuse("a string, a number or none as a key");
  depth_ = std::max(depth_, value.depth() + 1);
  const auto place = lower_bound(key);
  if (place != sorted_.end() && !key_precedes(key, entries_[*place].first)) {
    entries_[*place].second = std::move(value);
    return;
  }
  sorted_.insert(place, entries_.size());
  entries_.emplace_back(std::move(key), std::move(value));
}

const Value* Loop::item(size_t position) {
  while (accepted_.size() <= position && !candidates_.empty()) {
    const Value& candidate = candidates_.front();
    candidates_ = candidates_.subspan(1);
    if (!condition || condition(candidate)) accepted_.push_back(&candidate);
  }
  return position < accepted_.size() ? accepted_[position] : nullptr;
}

size_t Loop::length() {
  if (condition) item(SIZE_MAX);
  return accepted_.size() + candidates_.size();
}

}  // namespace tessera::jinja
