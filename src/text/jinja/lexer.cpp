// One pass over a template's source.
#include "text/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/format.h"
#include "text/jinja/strings.h"

namespace tessera::jinja {
namespace {

constexpr size_t nowhere = std::string_view::npos;

// Every line ending becomes \n, inside string literals too, and one at the very end is dropped.
std::string normalize_line_endings(std::string_view source) {
  std::string normal;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) normal += source[i] == '\r' ? '\n' : source[i];
  }
  if (normal.ends_with('\n')) normal.pop_back();
  return normal;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool continues_name(std::string_view rest) {
  const char32_t c = first_code_point(rest);
  return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || is_digit(rest[0]) ||
         (c > 0x7f && !is_space(c));
}

// Removes `prefix` from the text if it is there.
bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// If the text starts with a block tag that holds only `word`, what follows the word and its spaces; else nothing.
std::string_view after_lone_word(std::string_view text, std::string_view word) {
  if (!consume(text, "{%")) return {};
  if (!consume(text, "-")) consume(text, "+");
  text = strip(text, Side::left);
  if (!consume(text, word)) return {};
  text = strip(text, Side::left);
  return text.starts_with("%}") || text.starts_with("-%}") || text.starts_with("+%}") ? text : std::string_view();
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t at = rest_.find('{');
      while (at != nowhere && rest_.substr(at + 1, 1).find_first_of("{%#") == nowhere) at = rest_.find('{', at + 1);
      read_data(std::min(at, rest_.size()));
      if (const std::string_view after = after_lone_word(rest_, "raw"); !after.empty()) {
        read_raw(after);
      } else if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (!rest_.empty()) {
        read_tag();
      }
    }
    add(TokenKind::end, "the end of the template");
    return std::move(tokens_);
  }

 private:
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view advance(size_t size) {
    const std::string_view passed = rest_.substr(0, size);
    line_ += static_cast<int>(std::count(passed.begin(), passed.end(), '\n'));
    rest_.remove_prefix(passed.size());
    return passed;
  }

  void skip_spaces() { advance(rest_.size() - strip(rest_, Side::left).size()); }

  // The `size` bytes before a tag or the end, less the white space that the tag takes.
  void read_data(size_t size) {
    std::string_view data = rest_.substr(0, size);
    const std::string_view tag = rest_.substr(size, 3);
    if (tag.size() == 3 && tag[2] == '-') {
      data = strip(data, Side::right);
    } else if (!tag.empty() && tag[1] != '{' && !tag.ends_with('+')) {
      const size_t line_start = data.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || data.data() == source_.data() || data.data()[-1] == '\n';
      if (starts_line && strip(data.substr(line_start), Side::left).empty()) data = data.substr(0, line_start);
    }
    if (!data.empty()) add(TokenKind::data, data);
    advance(size);
  }

  void skip_opening() {
    rest_.remove_prefix(2);
    if (!consume(rest_, "-")) consume(rest_, "+");
  }

  // Passes `closing`, if it is next, with its sign and the white space that it takes.
  bool skip_closing(std::string_view closing) {
    const bool trims_line_ending = closing != "}}";
    if (consume(rest_, closing)) {
      if (trims_line_ending && rest_.starts_with('\n')) advance(1);
      return true;
    }
    const bool strips = rest_.starts_with('-');
    if (!(strips || (trims_line_ending && rest_.starts_with('+'))) || rest_.substr(1, 2) != closing) return false;
    rest_.remove_prefix(3);
    if (strips) skip_spaces();
    return true;
  }

  void skip_comment() {
    skip_opening();
    if (rest_.find("#}") == nowhere) fail("a comment is never closed");
    while (!skip_closing("#}")) advance(1);
  }

  void read_raw(std::string_view after_word) {
    advance(rest_.size() - after_word.size());
    if (!consume(rest_, "%}")) skip_closing("%}");  // an opening raw tag keeps its line ending
    size_t at = rest_.find("{%");
    while (at != nowhere && after_lone_word(rest_.substr(at), "endraw").empty()) at = rest_.find("{%", at + 1);
    if (at == nowhere) fail("a raw block is never closed");
    read_data(at);
    advance(rest_.size() - after_lone_word(rest_, "endraw").size());
    skip_closing("%}");
  }

  void read_tag() {
    const bool is_block = rest_.starts_with("{%");
    const std::string_view closing = is_block ? "%}" : "}}";
    add(is_block ? TokenKind::block_begin : TokenKind::print_begin, rest_.substr(0, 2));
    skip_opening();
    int num_open_braces = 0;  // within which }} does not close the tag
    for (skip_spaces(); num_open_braces > 0 || !skip_closing(closing); skip_spaces()) {
      if (rest_.empty()) fail("a tag is never closed: expected '{}'", closing);
      num_open_braces += static_cast<int>(rest_[0] == '{') - static_cast<int>(rest_[0] == '}');
      if (rest_[0] == '"' || rest_[0] == '\'') {
        read_string();
      } else if (is_digit(rest_[0])) {
        read_number();
      } else if (continues_name(rest_)) {
        read_name();
      } else {
        read_symbol();
      }
    }
    add(is_block ? TokenKind::block_end : TokenKind::print_end, closing);
  }

  void read_name() {
    size_t size = 0;
    while (size < rest_.size() && continues_name(rest_.substr(size)))
      size += first_character(rest_.substr(size)).size();
    add(TokenKind::name, advance(size));
  }

  void read_symbol() {
    constexpr std::array<std::string_view, 6> pairs = {"//", "**", "==", "!=", "<=", ">="};
    const bool is_pair = std::find(pairs.begin(), pairs.end(), rest_.substr(0, 2)) != pairs.end();
    if (!is_pair && std::string_view("+-*/%~[](){}<>=.:|,").find(rest_[0]) == nowhere) {
      fail("unexpected character '{}'", rest_[0]);
    }
    add(TokenKind::symbol, advance(is_pair ? 2 : 1));
  }

  // Copies `prefix` and the digits after it, if both are next.
  bool read_digits(std::string_view prefix, std::string& number) {
    const auto digit_at = [&](size_t at) { return at < rest_.size() && is_digit(rest_[at]); };
    if (!rest_.starts_with(prefix) || !digit_at(prefix.size())) return false;
    number += advance(prefix.size());
    while (digit_at(0) || (digit_at(1) && consume(rest_, "_"))) number += advance(1);
    return true;
  }

  void read_number() {
    const bool follows_dot = rest_.data()[-1] == '.';  // as in messages.0.1
    std::string number;
    read_digits("", number);
    const size_t num_whole_digits = number.size();
    if (!follows_dot) {
      read_digits(".", number);
      for (const std::string_view exponent : {"e", "e+", "e-", "E", "E+", "E-"}) {
        if (read_digits(exponent, number)) break;
      }
    }
    add(number.size() == num_whole_digits ? TokenKind::integer : TokenKind::real, number);
  }

  void read_string() {
    const std::string_view quote = advance(1);
    const int first_line = line_;
    std::string text;
    while (!consume(rest_, quote)) {
      if (rest_.size() < 2) {
        line_ = first_line;
        fail("a string is never closed");
      }
      text += consume(rest_, "\\") ? read_escape() : std::string(advance(1));
    }
    add(TokenKind::string, text);
  }

  // What follows a backslash, by Python's rules.
  std::string read_escape() {
    constexpr std::string_view letters = "\\'\"abfnrtv";
    constexpr std::string_view meanings = "\\'\"\a\b\f\n\r\t\v";
    if (rest_[0] >= '0' && rest_[0] <= '7') return read_code_point(8, 1, 3);
    const std::string_view character = advance(first_character(rest_).size());
    if (const size_t at = letters.find(character); at != nowhere) return std::string(meanings.substr(at, 1));
    if (character == "\n") return "";
    if (character == "x") return read_code_point(16, 2, 2);
    if (character == "u") return read_code_point(16, 4, 4);
    if (character == "U") return read_code_point(16, 8, 8);
    if (character == "N") fail("the escape \\N is not supported");
    return character.size() > 1 ? escape_code_point(first_code_point(character)) : "\\" + std::string(character);
  }

  std::string read_code_point(int base, ptrdiff_t min_digits, size_t max_digits) {
    const std::string_view digits = rest_.substr(0, max_digits);
    uint32_t code_point = 0;
    const ptrdiff_t size = std::from_chars(digits.begin(), digits.end(), code_point, base).ptr - digits.begin();
    if (size < min_digits || code_point > 0x10ffff || (code_point >= 0xd800 && code_point <= 0xdfff)) {
      fail("a string has an escape that is not a character");
    }
    advance(size);
    return encode_code_point(code_point);
  }

  std::string_view source_;
  std::string_view rest_;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  return Lexer(normalize_line_endings(source), line).run();
}

}  // namespace tessera::jinja
