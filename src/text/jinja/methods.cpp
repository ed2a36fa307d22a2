// The methods of Python's strings, dicts and lists, and of a loop.
#include <algorithm>
#include <optional>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

constexpr size_t nowhere = std::string_view::npos;

// Every method that Python has, since `x.title` is defined whether or not it can be called here. Those that change a
// list or a dict are undefined in transformers' sandbox.
constexpr std::string_view string_methods =
    " capitalize casefold center count encode endswith expandtabs find format format_map index isalnum isalpha isascii"
    " isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower lstrip"
    " maketrans partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip split"
    " splitlines startswith strip swapcase title translate upper zfill ";
constexpr std::string_view dict_methods = " copy fromkeys get items keys values ";
constexpr std::string_view list_methods = " copy count index ";
constexpr std::string_view loop_methods = " changed cycle ";

bool is_listed(std::string_view name, std::string_view names) {
  if (name.empty() || name.size() > names.size() || name.find(' ') != nowhere) return false;
  for (size_t at = names.find(name); at != nowhere; at = names.find(name, at + 1)) {
    if (names[at - 1] == ' ' && names[at + name.size()] == ' ') return true;
  }
  return false;
}

// A count that Python treats as unlimited when it is negative.
Integer limit_of(const Value* count) {
  return count == nullptr || count->as_whole() < 0 ? Integer{max_text_bytes} + 1 : count->as_whole();
}

std::string reversed(std::string_view bytes) { return {bytes.rbegin(), bytes.rend()}; }

void add_piece(std::vector<Value>& pieces, std::string_view piece, Budget& budget) {
  budget.spend_bytes(2 * sizeof(Value));
  pieces.emplace_back(piece);
}

// Cuts the word at one end off a text that has no space at that end.
std::string_view take_word(std::string_view& text, Side side) {
  const std::string_view whole = text;
  if (side == Side::left) {
    while (!text.empty() && !is_space(first_code_point(text))) text.remove_prefix(first_character(text).size());
    return whole.substr(0, whole.size() - text.size());
  }
  while (!text.empty() && !is_space(first_code_point(last_character(text)))) {
    text.remove_suffix(last_character(text).size());
  }
  return whole.substr(text.size());
}

// The pieces in the order in which they are cut from `side`.
std::vector<Value> split_at_spaces(std::string_view text, Side side, Integer limit, Budget& budget) {
  std::vector<Value> pieces;
  for (; !(text = strip(text, side)).empty() && limit > 0; --limit) add_piece(pieces, take_word(text, side), budget);
  if (!text.empty()) add_piece(pieces, text, budget);
  return pieces;
}

std::vector<Value> split_at(std::string_view text, std::string_view separator, Side side, Integer limit,
                            Budget& budget) {
  if (separator.empty()) fail("cannot split at an empty separator");
  // Searching the reversed bytes keeps a search from the right linear.
  const std::string haystack = side == Side::left ? std::string(text) : reversed(text);
  const std::string needle = side == Side::left ? std::string(separator) : reversed(separator);
  std::vector<Value> pieces;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(limit-- > 0 ? find_text(haystack, needle, start) : nowhere, text.size());
    add_piece(pieces, text.substr(side == Side::left ? start : text.size() - end, end - start), budget);
    start = end + needle.size();
  }
  return pieces;
}

Value split(std::string_view text, Side side, const Call& call) {
  const auto [separator, limit] = call.bind(0, "sep", "maxsplit");
  std::vector<Value> pieces = is_given(separator)
                                  ? split_at(text, separator->as_string(), side, limit_of(limit), call.budget)
                                  : split_at_spaces(text, side, limit_of(limit), call.budget);
  if (side == Side::right) std::reverse(pieces.begin(), pieces.end());
  return pieces;
}

Value split_lines(std::string_view text, const Call& call) {
  const bool keep_endings = is_set(call.bind(0, "keepends")[0]);
  std::vector<Value> lines;
  while (!text.empty()) add_piece(lines, take_line(text, keep_endings), call.budget);
  return lines;
}

Value replace(std::string_view text, const Call& call) {
  const auto [old_text, new_text, count] = call.bind(2, "", "", "");
  const std::string_view needle = old_text->as_string();
  const std::string_view replacement = new_text->as_string();
  Writer out(call.budget);
  size_t from = 0;  // an empty needle matches before each character, and at the end
  for (Integer limit = limit_of(count); limit > 0; --limit) {
    const size_t at = find_text(text, needle, from);
    if (at == nowhere) break;
    out << text.substr(0, at) << replacement;
    text.remove_prefix(at + needle.size());
    if (text.empty()) break;
    if (needle.empty()) from = first_character(text).size();
  }
  return (out << text).take();
}

Value join(std::string_view separator, const Call& call) {
  Writer out(call.budget);
  std::string_view before;
  for (const Value& item : items_of(*call.bind(1, "")[0], call.budget)) {
    out << std::exchange(before, separator) << item.as_string();
  }
  return out.take();
}

bool has_affix(std::string_view text, Side side, const Call& call) {
  const Value& affixes = *call.bind(1, "")[0];
  const bool is_tuple = affixes.list() != nullptr && affixes.list()->kind == ListKind::tuple;
  for (const Value& affix : is_tuple ? affixes.list()->take() : std::span(&affixes, 1)) {
    call.budget.spend_bytes(affix.as_string().size());
    if (side == Side::left ? text.starts_with(affix.as_string()) : text.ends_with(affix.as_string())) return true;
  }
  return false;
}

// In characters; -1 if the text lacks it.
Integer find(std::string_view text, Side side, const Call& call) {
  const auto [sought, start] = call.bind(1, "", "");
  const std::string_view needle = sought->as_string();
  const Integer length = count_characters(text);
  Integer first = is_given(start) ? start->as_whole() : 0;
  if (first > length) return -1;
  if (first < 0) first = std::max<Integer>(0, first + length);
  text.remove_prefix(offset_of_character(text, first));
  const size_t at = side == Side::left ? find_text(text, needle) : find_text(reversed(text), reversed(needle));
  if (at == nowhere) return -1;
  return first + count_characters(text.substr(0, side == Side::left ? at : text.size() - at - needle.size()));
}

Integer count_matches(std::string_view text, std::string_view needle) {
  if (needle.empty()) return count_characters(text) + 1;
  Integer count = 0;
  for (size_t at = 0; (at = find_text(text, needle, at)) != nowhere; at += needle.size()) ++count;
  return count;
}

// The methods whose result is marked safe if their subject is.
std::optional<std::string> edit_string(std::string_view text, const Call& call) {
  const std::string_view name = call.name;
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    const Side side = name == "strip" ? Side::both : name == "lstrip" ? Side::left : Side::right;
    const Value* characters = call.bind(0, "")[0];
    return std::string(is_given(characters) ? strip(text, side, characters->as_string()) : strip(text, side));
  }
  if (name == "removeprefix" || name == "removesuffix") {
    const std::string_view affix = call.bind(1, "")[0]->as_string();
    if (name == "removeprefix" && text.starts_with(affix)) text.remove_prefix(affix.size());
    if (name == "removesuffix" && text.ends_with(affix)) text.remove_suffix(affix.size());
    return std::string(text);
  }
  constexpr std::array<std::string_view, 4> cases = {"lower", "upper", "capitalize", "title"};  // in Case's order
  const auto* found = std::find(cases.begin(), cases.end(), name);
  if (found == cases.end()) return {};
  call.bind(0);
  call.budget.spend_steps(text.size());
  return change_case(text, static_cast<Case>(found - cases.begin()));
}

Value call_string_method(const Text& subject, const Call& call) {
  const std::string_view text = subject.view();
  const std::string_view name = call.name;
  if (name == "startswith") return has_affix(text, Side::left, call);
  if (name == "endswith") return has_affix(text, Side::right, call);
  // The rest read the subject and their arguments a few times over.
  call.budget.spend_bytes(text.size());
  for (const Value& argument : call.positional) {
    if (argument.text() != nullptr) call.budget.spend_bytes(argument.as_string().size());
  }
  if (auto edited = edit_string(text, call)) return Text(std::move(*edited), subject.is_markup());
  if (name == "count") return count_matches(text, call.bind(1, "")[0]->as_string());
  if (name == "find" || name == "rfind" || name == "index" || name == "rindex") {
    const Integer index = find(text, name.starts_with('r') ? Side::right : Side::left, call);
    if (index < 0 && name.ends_with("index")) fail("'{}' did not find its substring", name);
    return index;
  }
  if (subject.is_markup()) fail("the method '{}' of a string marked safe is not supported", name);
  if (name == "split") return split(text, Side::left, call);
  if (name == "rsplit") return split(text, Side::right, call);
  if (name == "splitlines") return split_lines(text, call);
  if (name == "replace") return replace(text, call);
  if (name == "join") return join(text, call);
  if (name == "format") return format_braces(text, call);
  return {};
}

Value dict_view(const Dict& dict, ListKind kind, const Call& call) {
  call.bind(0);
  call.budget.spend_bytes(dict.entries().size() * 4 * sizeof(Value));
  std::vector<Value> items;
  for (const auto& [key, value] : dict.entries()) {
    items.push_back(kind == ListKind::keys     ? key
                    : kind == ListKind::values ? value
                                               : Value({key, value}, ListKind::tuple));
  }
  return {std::move(items), kind};
}

Value call_list_method(const List& list, const Call& call) {
  const Value& sought = *call.bind(1, "")[0];
  const auto matches = [&](const Value& item) { return are_equal(item, sought, call.budget); };
  if (call.name == "count") return Integer{std::count_if(list.items.begin(), list.items.end(), matches)};
  const auto found = std::find_if(list.items.begin(), list.items.end(), matches);
  if (found == list.items.end()) fail("'index' did not find its item");
  return Integer{found - list.items.begin()};
}

}  // namespace

Value find_method(const Value& object, std::string_view name) {
  std::string_view names;
  if (object.text() != nullptr) names = string_methods;
  if (object.dict() != nullptr) names = dict_methods;
  if (object.list() != nullptr && object.list()->is_sequence()) names = list_methods;
  if (object.loop() != nullptr) names = loop_methods;
  if (!is_listed(name, names)) return {};
  const auto run = [object, method = std::string(name)](const Call& call) {
    return call_method(object, {call.budget, method, call.positional, call.named});
  };
  return Function{run, object.depth()};
}

Value call_method(const Value& object, const Call& call) {
  const std::string_view name = call.name;
  if (object.text() != nullptr) {
    Value result = call_string_method(*object.text(), call);
    if (result.undefined() == nullptr) return result;
  } else if (name == "copy") {
    call.bind(0);
    return object;
  } else if (const Dict* dict = object.dict()) {
    if (name == "items") return dict_view(*dict, ListKind::items, call);
    if (name == "keys") return dict_view(*dict, ListKind::keys, call);
    if (name == "values") return dict_view(*dict, ListKind::values, call);
    if (name == "get") {
      const auto [key, otherwise] = call.bind(1, "", "");
      if (is_true(apply(Operator::in, *key, object, call.budget))) return *dict->find(*key);
      return otherwise != nullptr ? *otherwise : None{};
    }
  } else if (object.list() != nullptr) {
    return call_list_method(*object.list(), call);
  } else if (name == "cycle") {
    if (call.positional.empty()) fail("'cycle' needs at least one argument");
    return call.positional[object.loop()->index % call.positional.size()];
  }
  fail("the method '{}' of {} is not supported", name, object.type_name());
}

}  // namespace tessera::jinja
