// Runs patterns on PCRE2's JIT compiler, after translating them from Oniguruma's syntax.
#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <new>
#include <vector>

#include "base/format.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

template <class T>
Owned<T> own(T* resource, void (*release)(T*)) {
  if (resource == nullptr) throw std::bad_alloc();
  return {resource, release};
}

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data()); }

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Null, with `error` set, if the pattern is malformed.
Owned<pcre2_code> compile(std::string_view pattern, uint32_t options, int& error) {
  const auto context = own(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  PCRE2_SIZE offset = 0;
  return {pcre2_compile(units(pattern), pattern.size(), options | PCRE2_UTF, &error, &offset, context.get()),
          pcre2_code_free};
}

// Rewrites a regular expression from Oniguruma's syntax to PCRE2's.
class Translator {
 public:
  explicit Translator(std::string_view source) : source_(source), rest_(source) {}

  std::string translate() {
    std::vector<size_t> open_groups;
    size_t atom = 0;  // where in out_ the operand of a following quantifier begins
    while (!rest_.empty()) {
      if (skip("{")) {
        interval(atom);
      } else if (rest_[0] == ')' && !open_groups.empty()) {
        atom = open_groups.back();
        open_groups.pop_back();
        out_ += take_character();
      } else {
        atom = out_.size();
        if (skip("(")) {
          open_groups.push_back(atom);
          open_group();
        } else if (skip("[")) {
          character_class();
        } else if (skip("\\")) {
          out_ += escape(false);
        } else {
          out_ += take_character();
        }
      }
    }
    return out_;
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    fail("the regular expression {} uses {}, which is not supported", source_, what);
  }

  bool skip(std::string_view prefix) {
    const bool found = rest_.starts_with(prefix);
    if (found) rest_.remove_prefix(prefix.size());
    return found;
  }

  std::string_view take_character() {
    if (rest_.empty()) fail("the regular expression {} ends too early", source_);
    const std::string_view character = utf8::first_character(rest_);
    rest_.remove_prefix(character.size());
    return character;
  }

  std::string take_until(std::string_view end) {
    std::string taken;
    while (!skip(end)) taken += take_character();
    return taken;
  }

  void open_group() {
    out_ += '(';
    if (!rest_.starts_with('?') && !rest_.starts_with('*')) return;
    for (const std::string_view kind : {"?:", "?i:", "?-i:", "?=", "?!", "?<=", "?<!", "?>"}) {
      if (skip(kind)) {
        out_ += kind;
        return;
      }
    }
    // Elsewhere the two libraries give an option without a group different reach.
    if (out_.size() > 1 || !rest_.starts_with("?i)")) refuse("a group other than (?: (?i: (?> or a look-around");
  }

  void interval(size_t atom) {
    const std::string bounds(rest_.substr(0, rest_.find_first_not_of("0123456789,")));
    if (bounds.empty() || bounds == "," || !skip(bounds + "}")) {
      out_ += "\\{";
      return;
    }
    out_ += (bounds[0] == ',' ? "{0" : "{") + bounds + "}";
    // To Oniguruma {n,m}+ and {n}? are two quantifiers, not a possessive and a lazy one.
    if (rest_.starts_with('+') || (rest_.starts_with('?') && bounds.find(',') == std::string::npos)) {
      out_.insert(atom, "(?:");
      out_ += ')';
    }
  }

  // A class inside a class is a union, so its brackets are dropped.
  void character_class() {
    out_ += skip("^") ? "[^" : "[";
    if (skip("]")) out_ += "\\]";
    for (int depth = 1; depth > 0;) {
      if (skip("&&")) refuse("the intersection &&");
      if (skip("[^")) refuse("a negated class inside a class");
      if (skip("[:")) refuse("a POSIX class");
      if (skip("[")) {
        ++depth;
        if (skip("-")) out_ += "\\-";
      } else if (skip("-]")) {
        --depth;
        out_ += "\\-";
      } else if (skip("]")) {
        --depth;
      } else if (skip("\\")) {
        out_ += escape(true);
      } else {
        out_ += take_character();
      }
    }
    out_ += ']';
  }

  std::string escape(bool in_class) {
    const std::string word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    // Outside a class, Oniguruma also counts Latin-1's superscripts and fractions.
    const std::string bare_word = word + R"(\xb2\xb3\xb9\xbc-\xbe)";
    const std::string name(take_character());
    if (name == "s") return R"(\p{White_Space})";
    if (name == "S") return R"(\P{White_Space})";
    if (name == "v") return R"(\x0b)";
    if (name == "w") return in_class ? word : "[" + bare_word + "]";
    if (name == "W" && !in_class) return "[^" + bare_word + "]";
    if (name == "b" && !in_class) return format_text("(?:(?<=[{0}])(?![{0}])|(?<![{0}])(?=[{0}]))", bare_word);
    if (name == "x" && skip("{")) return "\\x{" + take_until("}") + "}";
    if (name == "u") {
      std::string digits;
      for (int i = 0; i < 4; ++i) digits += take_character();
      return "\\x{" + digits + "}";
    }
    if ((name == "p" || name == "P") && skip("{")) {
      const std::string opening = "\\" + name + (skip("^") ? "{^" : "{");
      const std::string property = take_until("}") + "}";
      // To PCRE2, a script's bare name takes in the characters that it shares with others.
      int error = 0;
      return opening + (compile("\\p{sc:" + property, 0, error) ? "sc:" : "") + property;
    }
    const bool means_the_same = std::isalnum(static_cast<unsigned char>(name[0])) == 0 ||
                                std::string_view("dDtnrfaeAzZ").find(name) != std::string_view::npos ||
                                (name == "x" && !rest_.empty() && rest_[0] >= '0' && rest_[0] < '8');
    if (!means_the_same) refuse("\\" + name + (in_class ? " in a class" : ""));
    return "\\" + name;
  }

  std::string_view source_;
  std::string_view rest_;
  std::string out_;
};

// Repeats a search that outgrew PCRE2's default stack or step limit, as a very long run of one character can.
int search_with_more_room(const pcre2_code* code, std::string_view text, size_t from, pcre2_match_data* match) {
  constexpr size_t max_stack_bytes = size_t{1} << 30;  // address space, touched only as needed
  const auto stack = own(pcre2_jit_stack_create(1 << 20, max_stack_bytes, nullptr), pcre2_jit_stack_free);
  const auto context = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  pcre2_set_match_limit(context.get(), std::min<size_t>(10'000'000 + 32 * text.size(), UINT32_MAX));
  return pcre2_match(code, units(text), text.size(), from, PCRE2_NO_UTF_CHECK, match, context.get());
}

}  // namespace

Pattern Pattern::literal(std::string_view text) { return {text, true}; }

Pattern Pattern::regex(std::string_view source) { return {source, false}; }

Pattern::Pattern(std::string_view source, bool is_literal) {
  int error = 0;
  code_ = is_literal ? compile(source, PCRE2_LITERAL, error)
                     : compile(Translator(source).translate(), PCRE2_UCP | PCRE2_MULTILINE, error);
  if (!code_) fail("the regular expression {} does not compile: {}", source, describe(error));
  // Where the system forbids generated code, this fails and pcre2_match interprets the pattern.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

void Pattern::for_each_match(std::string_view text, const std::function<void(size_t, size_t)>& visit) const {
  const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  size_t previous_end = std::string_view::npos;
  for (size_t from = 0; previous_end != text.size();) {
    int status = pcre2_match(code_.get(), units(text), text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT || status == PCRE2_ERROR_MATCHLIMIT) {
      status = search_with_more_room(code_.get(), text, from, match.get());
    }
    if (status == PCRE2_ERROR_NOMATCH) return;
    if (status < 0) fail("the tokenizer's regular expression gave up on this text ({}). Shorten it.", describe(status));
    if (bounds[1] != previous_end) {
      visit(bounds[0], bounds[1]);
      from = previous_end = bounds[1];
    } else {
      from += utf8::first_character(text.substr(from)).size();
    }
  }
}

bool Pattern::occurs_in(std::string_view text) const {
  bool found = false;
  for_each_match(text, [&](size_t, size_t) { found = true; });
  return found;
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string out;
  size_t copied = 0;
  for_each_match(text, [&](size_t begin, size_t end) {
    out.append(text.substr(copied, begin - copied)).append(replacement);
    copied = end;
  });
  return out.append(text.substr(copied));
}

}  // namespace tessera
