// Python's spelling of values, and JSON as its json module writes it.
#include "text/jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

// fmt chooses the same digits as Python, and switches to an exponent at the same sizes.
std::string spell_number(const Value& number) {
  if (number.integer() != nullptr) return format_text("{}", *number.integer());
  if (std::isnan(*number.real())) return "nan";
  const std::string digits = format_text("{}", *number.real());
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

// Writes the text, with each character for which `escape` returns something replaced by that.
template <class Escape>
void write_escaped(Writer& out, std::string_view text, Escape escape) {
  size_t num_plain = 0;
  while (num_plain < text.size()) {
    const std::string_view character = first_character(text.substr(num_plain));
    const std::string escaped = escape(first_code_point(character));
    if (escaped.empty()) {
      num_plain += character.size();
      continue;
    }
    out << text.substr(0, num_plain) << escaped;
    text.remove_prefix(num_plain + character.size());
    num_plain = 0;
  }
  out << text;
}

// The escapes that Python and JSON share.
std::string backslash_escape(char32_t code_point, char quote) {
  if (code_point == '\\' || code_point == static_cast<char32_t>(quote)) return {'\\', static_cast<char>(code_point)};
  if (code_point == '\n') return "\\n";
  if (code_point == '\r') return "\\r";
  return code_point == '\t' ? "\\t" : "";
}

void write_string_repr(Writer& out, std::string_view text) {
  const bool use_double = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  const std::string_view quote = use_double ? "\"" : "'";
  out << quote;
  write_escaped(out, text, [&](char32_t code_point) {
    const std::string escaped = backslash_escape(code_point, quote[0]);
    return escaped.empty() && !is_printable(code_point) ? escape_code_point(code_point) : escaped;
  });
  out << quote;
}

void write_repr(Writer& out, const Value& value);

void write_list_repr(Writer& out, const Value& value) {
  const List& list = *value.list();
  std::pair<std::string_view, std::string_view> brackets;
  switch (list.kind) {
    case ListKind::list:
      brackets = {"[", "]"};
      break;
    case ListKind::tuple:
      brackets = {"(", list.items.size() == 1 ? ",)" : ")"};
      break;
    case ListKind::keys:
      brackets = {"dict_keys([", "])"};
      break;
    case ListKind::values:
      brackets = {"dict_values([", "])"};
      break;
    case ListKind::items:
      brackets = {"dict_items([", "])"};
      break;
    default:
      fail("printing {} is not supported", value.type_name());
  }
  out << brackets.first;
  for (const Value& item : list.items) {
    if (&item != list.items.data()) out << ", ";
    write_repr(out, item);
  }
  out << brackets.second;
}

void write_repr(Writer& out, const Value& value) {
  if (const Text* text = value.text()) {
    if (text->is_markup()) out << "Markup(";
    write_string_repr(out, text->view());
    if (text->is_markup()) out << ")";
  } else if (value.undefined() != nullptr) {
    out << "Undefined";
  } else if (value.none() != nullptr) {
    out << "None";
  } else if (value.boolean() != nullptr) {
    out << (*value.boolean() ? "True" : "False");
  } else if (value.is_number()) {
    out << spell_number(value);
  } else if (value.list() != nullptr) {
    write_list_repr(out, value);
  } else if (const Dict* dict = value.dict()) {
    out << "{";
    for (const Dict::Entry& entry : dict->entries()) {
      if (&entry != dict->entries().data()) out << ", ";
      write_repr(out, entry.first);
      write_repr(out << ": ", entry.second);
    }
    out << "}";
  } else {
    fail("printing {} is not supported", value.type_name());
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Budget& budget) : style_(style), budget_(budget), out_(budget) {}

  void write(const Value& value, int level) {
    const List* list = value.list();
    if (value.text() != nullptr) {
      write_string(value.as_string());
    } else if (list != nullptr && (list->kind == ListKind::list || list->kind == ListKind::tuple)) {
      write_members("[", list->items.size(), "]", level, [&](size_t i) { write(list->items[i], level + 1); });
    } else if (value.dict() != nullptr) {
      write_object(*value.dict(), level);
    } else {
      out_ << spell_scalar(value);
    }
  }

  std::string take() { return out_.take(); }

 private:
  static std::string spell_scalar(const Value& value) {
    if (value.none() != nullptr) return "null";
    if (value.boolean() != nullptr) return *value.boolean() ? "true" : "false";
    if (!value.is_number()) value.refuse("something that JSON can hold");
    if (std::isnan(value.as_real())) return "NaN";
    if (std::isinf(value.as_real())) return value.as_real() > 0 ? "Infinity" : "-Infinity";
    return spell_number(value);
  }

  void write_string(std::string_view text) {
    out_ << "\"";
    write_escaped(out_, text, [&](uint32_t code_point) -> std::string {
      if (code_point == '\b') return "\\b";
      if (code_point == '\f') return "\\f";
      std::string escaped = backslash_escape(code_point, '"');
      if (!escaped.empty() || (code_point >= ' ' && (code_point <= '~' || !style_.ascii_only))) return escaped;
      if (code_point < 0x10000) return format_text("\\u{:04x}", code_point);
      return format_text("\\u{:04x}\\u{:04x}", 0xd7c0 + (code_point >> 10), 0xdc00 + (code_point & 0x3ff));
    });
    out_ << "\"";
  }

  void write_object(const Dict& dict, int level) {
    std::vector<size_t> order(dict.entries().size());
    for (size_t i = 0; i < order.size(); ++i) order[i] = i;
    if (style_.sort_keys) order = sorted_order(keys_of(dict, budget_), false, budget_);
    write_members("{", order.size(), "}", level, [&](size_t i) {
      const auto& [key, member] = dict.entries()[order[i]];
      write_string(key.text() != nullptr ? std::string(key.as_string()) : spell_scalar(key));
      out_ << style_.key_separator;
      write(member, level + 1);
    });
  }

  template <class WriteMember>
  void write_members(std::string_view open, size_t count, std::string_view close, int level, WriteMember write_member) {
    out_ << open;
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_ << style_.item_separator;
      start_line(level + 1);
      write_member(i);
    }
    if (count > 0) start_line(level);
    out_ << close;
  }

  void start_line(int level) {
    if (!style_.indent) return;
    out_ << "\n";
    for (int i = 0; i < level; ++i) out_ << *style_.indent;
  }

  const JsonStyle& style_;
  Budget& budget_;
  Writer out_;
};

const Value& field_argument(std::string_view field, size_t& num_automatic, const Call& call) {
  size_t index = field.empty() ? num_automatic++ : SIZE_MAX;
  if (std::from_chars(field.begin(), field.end(), index).ptr != field.end()) {
    for (const auto& [name, value] : call.named) {
      if (name == field) return value;
    }
    if (field.find_first_of(":!.[") != std::string_view::npos) fail("the format {{{:.40}}} is not supported", field);
  } else if (index < call.positional.size()) {
    return call.positional[index];
  }
  fail("format has no argument for {{{:.40}}}", field);
}

}  // namespace

Text to_text(const Value& value, Budget& budget) {
  if (value.text() != nullptr) return *value.text();
  if (value.undefined() != nullptr) return {};
  Writer out(budget);
  write_repr(out, value);
  return Text(out.take());
}

Text to_markup(const Value& value, Budget& budget) {
  Text text = to_text(value, budget);
  if (text.is_markup()) return text;
  Writer out(budget);
  write_escaped(out, text.view(), [](char32_t code_point) -> std::string {
    constexpr std::array escapes = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    const size_t index = std::u32string_view(U"&<>\"'").find(code_point);
    return index < escapes.size() ? escapes[index] : "";
  });
  return Text(out.take(), true);
}

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  JsonWriter writer(style, budget);
  writer.write(value, 0);
  return writer.take();
}

std::string format_percent(const Value& pattern, const Value& arguments, Budget& budget) {
  if (pattern.text()->is_markup()) fail("formatting a string marked safe is not supported");
  const bool is_tuple = arguments.list() != nullptr && arguments.list()->kind == ListKind::tuple;
  std::span<const Value> unused = is_tuple ? arguments.list()->take() : std::span(&arguments, 1);
  Writer out(budget);
  std::string_view rest = pattern.as_string();
  for (size_t at = 0; (at = rest.find('%')) != std::string_view::npos; rest.remove_prefix(at + 2)) {
    out << rest.substr(0, at);
    if (at + 1 == rest.size()) fail("the format string ends in a lone %");
    const std::string_view conversion = first_character(rest.substr(at + 1));
    if (conversion == "%") {
      out << "%";
      continue;
    }
    if (unused.empty()) fail("the format string needs more arguments");
    if (conversion == "s") {
      out << to_text(unused[0], budget).view();
    } else if (conversion == "r") {
      write_repr(out, unused[0]);
    } else if (conversion == "d") {
      out << spell_number(truncate(unused[0]));
    } else {
      fail("the format %{} is not supported", conversion);
    }
    unused = unused.subspan(1);
  }
  if (!unused.empty()) fail("the format string has too many arguments");
  return (out << rest).take();
}

std::string format_braces(std::string_view pattern, const Call& call) {
  Writer out(call.budget);
  size_t num_automatic = 0;
  for (size_t at = 0; (at = pattern.find_first_of("{}")) != std::string_view::npos;) {
    out << pattern.substr(0, at);
    pattern.remove_prefix(at);
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      out << pattern.substr(0, 1);
      pattern.remove_prefix(2);
      continue;
    }
    const size_t end = pattern.find('}');
    if (end == 0 || end == std::string_view::npos) fail("the format string has an unmatched brace");
    out << to_text(field_argument(pattern.substr(1, end - 1), num_automatic, call), call.budget).view();
    pattern.remove_prefix(end + 1);
  }
  return (out << pattern).take();
}

}  // namespace tessera::jinja
