// Writes numbers and formats as patterns.
#include "grammar/scalars.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/format.h"
#include "grammar/pattern.h"

namespace tessera::grammar {
namespace {

// More digits than any number is spelled with, on either side of the point.
constexpr size_t max_digits = 20;

struct Digits {
  std::string whole;
  std::string fraction;  // no trailing zero
};

// Those that the schema's author wrote, cut where no spelled number could tell the difference.
Digits digits_of(long double magnitude) {
  std::array<char, 400> buffer{};
  magnitude = std::min(magnitude, 1e20L);
  char* const end = magnitude == std::floor(magnitude)
                        ? std::to_chars(buffer.begin(), buffer.end(), magnitude, std::chars_format::fixed).ptr
                        : std::to_chars(buffer.begin(), buffer.end(), double(magnitude), std::chars_format::fixed).ptr;
  char* const point = std::find(buffer.data(), end, '.');
  Digits digits{{buffer.data(), point}, {std::min(point + 1, end), end}};
  if (digits.fraction.size() > max_digits) digits.fraction = digits.fraction.substr(0, max_digits) + '1';
  return digits;
}

std::string equal_pattern(const Digits& digits) {
  return digits.whole + (digits.fraction.empty() ? R"((\.0+)?)" : R"(\.)" + digits.fraction + "0*");
}

// A larger magnitude has more whole digits, or the same digits up to a larger one.
std::string larger_pattern(const Digits& digits) {
  const auto& [whole, fraction] = digits;
  std::string pattern = format_text(R"(\d{{{},}}(\.\d+)?|{}\.{}0*[1-9]\d*)", whole.size() + 1, whole, fraction);
  for (size_t i = 0; i < whole.size(); ++i) {
    if (whole[i] == '9') continue;
    pattern +=
        format_text(R"(|{}[{}-9]\d{{{}}}(\.\d+)?)", whole.substr(0, i), whole[i] - '0' + 1, whole.size() - i - 1);
  }
  for (size_t i = 0; i < fraction.size(); ++i) {
    if (fraction[i] == '9') continue;
    pattern += format_text(R"(|{}\.{}[{}-9]\d*)", whole, fraction.substr(0, i), fraction[i] - '0' + 1);
  }
  return pattern;
}

Language within(Language numbers, const Bound& bound, Budget& budget) {
  const bool negative = bound.value < 0;
  const std::string sign = negative ? "-" : "";
  const Digits digits = digits_of(std::abs(bound.value));
  const Language equal = texts_matching(sign + equal_pattern(digits), budget);
  const Language beyond = texts_matching(sign + "(" + larger_pattern(digits) + ")", budget);
  if (!(negative ? bound.above : bound.below)) numbers = intersect(numbers, unite(equal, beyond, budget), budget);
  if (!(negative ? bound.below : bound.above)) numbers = subtract(numbers, beyond, budget);
  return bound.equal ? numbers : subtract(numbers, equal, budget);
}

// Each state is a remainder.
Language multiples_of(int multiple) {
  Language language;
  for (int remainder = 0; remainder < multiple; ++remainder) {
    language.add_state();
    language.add_edge(remainder, {'-', '-'}, remainder);
    for (char32_t digit = 0; digit < 10; ++digit) {
      language.add_edge(remainder, {'0' + digit, '0' + digit}, (remainder * 10 + digit) % multiple);
    }
  }
  language.states[0].accepts = true;
  return language;
}

}  // namespace

Language spellings(const Numbers& numbers, Budget& budget) {
  // Digits are few so that a small model finishes. Multiples cannot afford the states that count them.
  const std::string whole = numbers.multiple == 1 ? R"([1-9]\d{0,18})" : R"([1-9]\d*)";
  if (numbers.integers && numbers.fractions && numbers.bounds.empty()) {
    return texts_matching("-?(0|" + whole + R"()(\.\d{1,20})?([eE][+-]?\d\d?)?)", budget);
  }
  Language language = numbers.integers ? texts_matching("0|-?" + whole, budget) : Language();
  if (numbers.fractions) {
    // A double keeps 15 digits, so none of these is rounded onto a bound when it is read.
    Language decimals =
        intersect(texts_matching(R"(-?(0|[1-9]\d*)\.\d+)", budget), texts_matching(R"(-?[\d.]{1,16})", budget), budget);
    decimals = subtract(decimals, texts_matching(numbers.integers ? R"(-0\.0+)" : R"(.*\.0+)", budget), budget);
    language = unite(language, decimals, budget);
  }
  for (const Bound& bound : numbers.bounds) language = within(std::move(language), bound, budget);
  return numbers.multiple == 1 ? language : intersect(language, multiples_of(numbers.multiple), budget);
}

std::string format_pattern(std::string_view format) {
  const std::string leap_year = R"(([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00))";
  std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" + leap_year +
      "-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
  const std::string label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string path_character = R"(([\w.~!$&'()*+,;=:@-]|%)" + hex + "{2})";
  const std::string path = "(/" + path_character + "*)*";
  const std::string tail = R"((\?()" + path_character + "|[/?])*)?(#(" + path_character + "|[/?])*)?";
  std::string uri = R"([a-zA-Z][a-zA-Z0-9+.-]*:(//[\w.~-]*(:\d{1,5})?|)" + path_character + "+)" + path + tail;
  std::string pointer = "(/([^/~]|~[01])*)*";

  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "duration") {
    const std::string hours = R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
    const std::string days = R"((\d{1,6}Y(\d{1,6}M(\d{1,6}D)?)?|\d{1,6}M(\d{1,6}D)?|\d{1,6}D))";
    return R"(P(\d{1,6}W|)" + hours + "|" + days + "(" + hours + ")?)";
  }
  if (format == "email" || format == "idn-email") return R"([\w+-]+(\.[\w+-]+)*@)" + label + R"((\.)" + label + ")+";
  if (format == "hostname" || format == "idn-hostname") {
    return R"(([a-z0-9](-?[a-z0-9]){0,19}\.){0,4}[a-z](-?[a-z0-9]){0,19})";
  }
  if (format == "ipv4") return octet + R"((\.)" + octet + "){3}";
  if (format == "ipv6") {
    const std::string group = hex + "{1,4}";
    std::string pattern = format_text("{0}(:{0}){{7}}|::({0}(:{0}){{0,6}})?|{0}(:{0}){{6}}::", group);
    for (int i = 0; i < 6; ++i) pattern += format_text("|{0}(:{0}){{{1}}}::({0}(:{0}){{0,{2}}})?", group, i, 5 - i);
    return pattern;
  }
  if (format == "uuid") return hex + "{8}(-" + hex + "{4}){3}-" + hex + "{12}";
  if (format == "uri" || format == "iri") return uri;
  if (format == "uri-reference" || format == "iri-reference") {
    return uri + R"(|(/?[\w.~-]+)" + path + "|/)?" + tail;
  }
  if (format == "uri-template") return R"(([\w.~:/?#@&=+-]|\{[+#./;?&]?[A-Za-z_]\w*\})*)";
  if (format == "json-pointer") return pointer;
  if (format == "relative-json-pointer") return "[0-9](#|" + pointer + ")";
  return {};
}

}  // namespace tessera::grammar
