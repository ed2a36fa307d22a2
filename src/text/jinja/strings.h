// Python's view of a string, as a sequence of code points, over valid UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/tokenizer/utf8.h"

namespace tessera::jinja {

bool is_utf8(std::string_view text);
std::string encode_code_point(char32_t code_point);

// Of a text that is not empty.
using utf8::first_character;
using utf8::last_character;
inline char32_t first_code_point(std::string_view text) { return utf8::take(text); }

size_t count_characters(std::string_view text);
// The byte at which character `index` starts; the size of the text if it has no such character.
size_t offset_of_character(std::string_view text, size_t index);

bool is_space(char32_t code_point);
bool is_printable(char32_t code_point);
// As repr() spells a character that it cannot print: \xe9, \u200b, \U000e0001.
std::string escape_code_point(char32_t code_point);

// In linear time, which std::string_view::find does not promise.
size_t find_text(std::string_view text, std::string_view needle, size_t from = 0);

enum class Side : uint8_t { left, right, both };
// Strips white space if there are no `characters`.
std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> characters = {});

// Cuts the first line off the text, as splitlines() does.
std::string_view take_line(std::string_view& text, bool keep_ending = false);

enum class Case : uint8_t { lower, upper, capitalized, title };
std::string change_case(std::string_view text, Case to);

}  // namespace tessera::jinja
