// The filters that follow `|`: Jinja2's, with transformers' own tojson.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

Value call_on(const Value& object, std::string_view method, std::vector<Value> arguments, Budget& budget) {
  return call_method(object, {budget, method, std::move(arguments)});
}

// Strings.

Value string(const Value& subject, const Call& call) {
  call.bind(0);
  return to_text(subject, call.budget);
}

Value marked(const Value& subject, bool is_markup, Budget& budget) {
  return Text((Writer(budget) << to_text(subject, budget).view()).take(), is_markup);
}

Value safe(const Value& subject, const Call& call) { return marked(string(subject, call), true, call.budget); }

Value escape(const Value& subject, const Call& call) { return to_markup(string(subject, call), call.budget); }

Value like_method(const Value& subject, const Call& call) { return call_method(to_text(subject, call.budget), call); }

Value trim(const Value& subject, const Call& call) {
  const Value* characters = call.bind(0, "chars")[0];
  return call_on(to_text(subject, call.budget), "strip", {characters != nullptr ? *characters : None{}}, call.budget);
}

// Unlike the method, it starts a word only after a space, a hyphen or an opening bracket.
Value title(const Value& subject, const Call& call) {
  const Value text = string(subject, call);
  const auto parts_words = [](std::string_view rest) {
    return is_space(first_code_point(rest)) || std::string_view("-({[<").find(rest[0]) != std::string_view::npos;
  };
  call.budget.spend_steps(text.as_string().size());
  Writer out(call.budget);
  for (std::string_view rest = text.as_string(); !rest.empty();) {
    const std::string_view head = first_character(rest);
    size_t end = head.size();
    while (end < rest.size() && !parts_words(head) && !parts_words(rest.substr(end))) {
      end += first_character(rest.substr(end)).size();
    }
    out << change_case(head, Case::upper) << change_case(rest.substr(head.size(), end - head.size()), Case::lower);
    rest.remove_prefix(end);
  }
  return out.take();
}

Value replace(const Value& subject, const Call& call) {
  const auto [old_text, new_text, count] = call.bind(2, "old", "new", "count");
  Budget& budget = call.budget;
  return call_on(marked(subject, false, budget), "replace",
                 {to_text(*old_text, budget), to_text(*new_text, budget), is_given(count) ? *count : Integer{-1}},
                 budget);
}

// A string, or a number of spaces.
std::string indentation(const Value& width, Budget& budget) {
  const Value text = width.text() != nullptr ? width : apply(Operator::multiply, std::string(" "), width, budget);
  return std::string(text.as_string());
}

Value indent(const Value& subject, const Call& call) {
  const auto [width, first, blank] = call.bind(0, "width", "first", "blank");
  const std::string prefix = width != nullptr ? indentation(*width, call.budget) : "    ";
  const std::string lines = std::string(subject.as_string()) + "\n";
  std::string_view rest = lines;
  Writer out(call.budget);
  out << (is_set(first) ? prefix : "") << take_line(rest);
  while (!rest.empty()) {
    const std::string_view line = take_line(rest);
    out << "\n" << (is_set(blank) || !line.empty() ? prefix : "") << line;
  }
  return Text(out.take(), subject.text()->is_markup());
}

Value format(const Value& subject, const Call& call) {
  if (!call.named.empty()) fail("the filter 'format' with named arguments is not supported");
  return format_percent(to_text(subject, call.budget), {call.positional, ListKind::tuple}, call.budget);
}

Value tojson(const Value& subject, const Call& call) {
  const auto [ascii_only, width, separators, sort_keys] =
      call.bind(0, "ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ascii_only = is_set(ascii_only), .sort_keys = is_set(sort_keys)};
  if (is_given(width)) {
    style.indent = indentation(*width, call.budget);
    style.item_separator = ",";
  }
  if (is_given(separators)) {
    const std::vector<Value> pair = items_of(*separators, call.budget);
    if (pair.size() != 2) fail("tojson needs two separators");
    style.item_separator = pair[0].as_string();
    style.key_separator = pair[1].as_string();
  }
  return to_json(subject, style, call.budget);
}

// Numbers.

template <class Number>
std::optional<Number> parse_number(const Value& subject, Budget& budget) {
  budget.spend_bytes(subject.as_string().size());
  std::string_view text = strip(subject.as_string(), Side::both);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> real_of(const Value& subject, Budget& budget) {
  subject.require_defined();
  if (subject.is_number()) return subject.as_real();
  return subject.text() != nullptr ? parse_number<double>(subject, budget) : std::nullopt;
}

Value to_float(const Value& subject, const Call& call) {
  const Value* otherwise = call.bind(0, "default")[0];
  if (const auto real = real_of(subject, call.budget)) return *real;
  return otherwise != nullptr ? *otherwise : 0.0;
}

Value to_int(const Value& subject, const Call& call) {
  const Value* otherwise = call.bind(0, "default")[0];
  if (subject.is_whole()) return subject.as_whole();
  if (subject.text() != nullptr) {
    if (const auto whole = parse_number<int64_t>(subject, call.budget)) return Integer{*whole};
  }
  if (const auto real = real_of(subject, call.budget); real && std::isfinite(*real)) return truncate(*real);
  return otherwise != nullptr ? *otherwise : Integer{0};
}

Value absolute(const Value& subject, const Call& call) {
  call.bind(0);
  if (!subject.is_whole()) return std::abs(subject.as_real());
  return std::max(subject.as_whole(), -subject.as_whole());
}

// Sequences.

// Follows a path such as "function.name" or "0"; with no path, gives the item itself.
Value attribute_of(Value item, const Value* path, Budget& budget, const Value* otherwise = nullptr) {
  if (!is_given(path)) return item;
  const Value parts =
      path->text() != nullptr ? call_on(*path, "split", {std::string(".")}, budget) : std::vector{*path};
  for (const Value& part : parts.list()->items) {
    const auto index = part.text() != nullptr ? parse_number<uint32_t>(part, budget) : std::nullopt;
    item = get_item(item, index ? Integer{*index} : part, budget);
    if (item.undefined() != nullptr && is_given(otherwise)) item = *otherwise;
  }
  return item;
}

// What the items are sorted or told apart by.
std::vector<Value> keys_for(std::span<const Value> items, const Value* path, const Value* case_sensitive,
                            Budget& budget) {
  std::vector<Value> keys;
  for (const Value& item : items) {
    const Value key = attribute_of(item, path, budget);
    keys.push_back(key.text() != nullptr && !is_set(case_sensitive) ? call_on(key, "lower", {}, budget) : key);
  }
  return keys;
}

Value sorted_by(std::span<const Value> items, std::span<const Value> keys, const Value* descending, Budget& budget) {
  std::vector<Value> sorted;
  for (const size_t index : sorted_order(keys, is_set(descending), budget)) sorted.push_back(items[index]);
  return sorted;
}

Value sort(const Value& subject, const Call& call) {
  const auto [descending, case_sensitive, path] = call.bind(0, "reverse", "case_sensitive", "attribute");
  if (is_given(path) && to_text(*path, call.budget).view().find(',') != std::string_view::npos) {
    fail("sorting by several attributes is not supported");
  }
  const std::vector<Value> items = items_of(subject, call.budget);
  std::vector<Value> keys = keys_for(items, path, case_sensitive, call.budget);
  for (Value& key : keys) key = std::vector{key};  // as in Jinja2, where equal keys therefore need no order
  return sorted_by(items, keys, descending, call.budget);
}

std::vector<Value> pairs_of(const Value& mapping, Budget& budget) {
  mapping.as_dict();
  return items_of(call_on(mapping, "items", {}, budget), budget);
}

Value dictsort(const Value& subject, const Call& call) {
  const auto [case_sensitive, by, descending] = call.bind(0, "case_sensitive", "by", "reverse");
  const std::string_view part = by != nullptr ? by->as_string() : "key";
  if (part != "key" && part != "value") fail("dictsort sorts by \"key\" or \"value\"");
  const Value index = Integer{part == "key" ? 0 : 1};
  const std::vector<Value> pairs = pairs_of(subject, call.budget);
  return sorted_by(pairs, keys_for(pairs, &index, case_sensitive, call.budget), descending, call.budget);
}

Value items(const Value& subject, const Call& call) {
  call.bind(0);
  return {subject.undefined() != nullptr ? std::vector<Value>() : pairs_of(subject, call.budget), ListKind::generator};
}

Value unique(const Value& subject, const Call& call) {
  const auto [case_sensitive, path] = call.bind(0, "case_sensitive", "attribute");
  const std::vector<Value> all = items_of(subject, call.budget);
  const std::vector<Value> keys = keys_for(all, path, case_sensitive, call.budget);
  Dict seen;
  std::vector<Value> kept;
  for (size_t i = 0; i < all.size(); ++i) {
    if (seen.find(keys[i]) != nullptr) continue;
    call.budget.spend_bytes(kept.size());
    seen.set(keys[i], None{});
    kept.push_back(all[i]);
  }
  return {std::move(kept), ListKind::generator};
}

Value extreme(const Value& subject, const Call& call) {
  const auto [case_sensitive, path] = call.bind(0, "case_sensitive", "attribute");
  const std::vector<Value> all = items_of(subject, call.budget);
  if (all.empty()) return {};
  return all[sorted_order(keys_for(all, path, case_sensitive, call.budget), call.name == "max", call.budget)[0]];
}

Value sum(const Value& subject, const Call& call) {
  const auto [path, start] = call.bind(0, "attribute", "start");
  Value total = start != nullptr ? *start : Integer{0};
  for (const Value& item : items_of(subject, call.budget)) {
    total = apply(Operator::add, total, attribute_of(item, path, call.budget), call.budget);
  }
  return total;
}

Value join(const Value& subject, const Call& call) {
  const auto [separator, path] = call.bind(0, "d", "attribute");
  std::vector<Value> pieces = items_of(subject, call.budget);
  for (Value& piece : pieces) piece = to_text(attribute_of(piece, path, call.budget), call.budget);
  return call_on(marked(separator != nullptr ? *separator : Value(), false, call.budget), "join",
                 {Value(std::move(pieces))}, call.budget);
}

Value list(const Value& subject, const Call& call) {
  call.bind(0);
  return items_of(subject, call.budget);
}

Value length(const Value& subject, const Call& call) {
  call.bind(0);
  return Integer{length_of(subject, call.budget)};
}

Value first(const Value& subject, const Call& call) {
  call.bind(0);
  const Value sequence = iterable(subject, call.budget);
  const auto taken = sequence.list()->take(1);
  return taken.empty() ? Value() : taken[0];
}

Value last(const Value& subject, const Call& call) {
  call.bind(0);
  const Value sequence = iterable(subject, call.budget);
  return length_of(sequence, call.budget) == 0 ? Value() : sequence.list()->items.back();
}

Value reverse(const Value& subject, const Call& call) {
  call.bind(0);
  if (subject.text() != nullptr) return get_slice(subject, None{}, None{}, Integer{-1}, call.budget);
  std::vector<Value> all = items_of(subject, call.budget);
  std::reverse(all.begin(), all.end());
  const bool was_generator = subject.list() != nullptr && subject.list()->kind == ListKind::generator;
  return {std::move(all), was_generator ? ListKind::list : ListKind::generator};
}

// The call of the filter or test that argument `index` names, with the arguments after it.
Call forwarded(const Call& call, size_t index) {
  const std::string_view name = call.positional[index].as_string();
  return {call.budget, name, {call.positional.begin() + index + 1, call.positional.end()}, call.named};
}

Value map(const Value& subject, const Call& call) {
  std::vector<Value> all = is_true(subject) ? items_of(subject, call.budget) : std::vector<Value>();
  if (call.positional.empty()) {
    const auto [path, otherwise] = call.bind(1, "attribute", "default");
    for (Value& item : all) item = attribute_of(item, path, call.budget, otherwise);
  } else {
    if (call.positional.size() > max_nesting) fail("'map' takes at most {} arguments", max_nesting);
    const Call filter = forwarded(call, 0);
    for (Value& item : all) item = apply_filter(item, filter);
  }
  return {std::move(all), ListKind::generator};
}

// select, reject, selectattr and rejectattr.
Value select(const Value& subject, const Call& call) {
  const size_t num_paths = call.name.ends_with("attr") ? 1 : 0;
  if (call.positional.size() < num_paths) fail("'{}' needs the name of an attribute", call.name);
  const std::optional<Call> test =
      call.positional.size() > num_paths ? std::optional(forwarded(call, num_paths)) : std::nullopt;
  std::vector<Value> kept;
  for (const Value& item : is_true(subject) ? items_of(subject, call.budget) : std::vector<Value>()) {
    const Value tested = attribute_of(item, num_paths == 1 ? call.positional.data() : nullptr, call.budget);
    if ((test ? apply_test(tested, *test) : is_true(tested)) == call.name.starts_with("select")) kept.push_back(item);
  }
  return {std::move(kept), ListKind::generator};
}

Value or_default(const Value& subject, const Call& call) {
  const auto [otherwise, if_false] = call.bind(0, "default_value", "boolean");
  if (subject.undefined() == nullptr && (!is_set(if_false) || is_true(subject))) return subject;
  return otherwise != nullptr ? *otherwise : Text();
}

struct Filter {
  std::string_view name;
  Value (*run)(const Value& subject, const Call& call);
};

constexpr auto filters = std::to_array<Filter>({
    {"abs", absolute},       {"capitalize", like_method},
    {"count", length},       {"d", or_default},
    {"default", or_default}, {"dictsort", dictsort},
    {"e", escape},           {"escape", escape},
    {"first", first},        {"float", to_float},
    {"format", format},      {"indent", indent},
    {"int", to_int},         {"items", items},
    {"join", join},          {"last", last},
    {"length", length},      {"list", list},
    {"lower", like_method},  {"map", map},
    {"max", extreme},        {"min", extreme},
    {"reject", select},      {"rejectattr", select},
    {"replace", replace},    {"reverse", reverse},
    {"safe", safe},          {"select", select},
    {"selectattr", select},  {"sort", sort},
    {"string", string},      {"sum", sum},
    {"title", title},        {"tojson", tojson},
    {"trim", trim},          {"unique", unique},
    {"upper", like_method},
});

}  // namespace

Value apply_filter(const Value& subject, const Call& call) {
  for (const Filter& filter : filters) {
    if (filter.name == call.name) return filter.run(subject, call);
  }
  fail("the filter '{:.100}' is not supported", call.name);
}

}  // namespace tessera::jinja
