// Puts the reasoning and each kind of answer together.
#include "grammar/ebnf.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/format.h"
#include "grammar/json_rules.h"
#include "grammar/pattern.h"
#include "text/tokenizer/utf8.h"

namespace tessera::grammar {
namespace {

constexpr size_t max_user_ebnf_bytes = 100'000;
constexpr int max_user_ebnf_depth = 64;
// xgrammar writes out each of these as up to 256 rules.
constexpr int max_user_ebnf_counts = 200;

// Runs `write`, and says in an Error what it was writing.
template <class Write>
Item writing(std::string_view what, Write write) {
  try {
    return write();
  } catch (const Error& error) {
    fail("{} is refused: {}", what, error.what());
  }
}

void check_utf8(std::string_view text) {
  while (!text.empty()) {
    const utf8::Scan character = utf8::scan(text);
    if (character.kind != utf8::Scan::Kind::whole) fail("it is not valid UTF-8.");
    text.remove_prefix(character.num_bytes);
  }
}

bool is_in_name(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || byte == '_' || byte == '-' || byte == '.';
}

// The text with spaces for its comments and the insides of its strings and character classes.
std::string outline(std::string_view ebnf) {
  std::string outside(ebnf.size(), ' ');
  char closer = 0;
  for (size_t i = 0; i < ebnf.size(); ++i) {
    const char byte = ebnf[i];
    if (closer == 0) {
      closer = byte == '"' ? '"' : byte == '[' ? ']' : byte == '#' ? '\n' : 0;
      if (byte != '#') outside[i] = byte;
    } else if (byte == closer || byte == '\n' || byte == '\r') {
      outside[i] = byte;
      closer = 0;
    } else if (byte == '\\' && closer != '\n') {
      ++i;
    }
  }
  return outside;
}

// xgrammar's extensions are refused: some hold only loosely, and others reach special tokens.
void check_plain_ebnf(std::string_view ebnf) {
  if (ebnf.size() > max_user_ebnf_bytes) fail("it is longer than {}. Shorten it.", format_bytes(max_user_ebnf_bytes));
  check_utf8(ebnf);
  if (ebnf.find('\0') != std::string_view::npos) fail("it holds a NUL character. Write that as \\0.");
  int depth = 0;
  std::string name;
  std::string marks;  // everything but white space
  for (const char byte : outline(ebnf) + ' ') {
    if (std::isspace(static_cast<unsigned char>(byte)) == 0) marks += byte;
    if (is_in_name(byte)) {
      name += byte;
      continue;
    }
    for (const char* macro : {"Regex", "Substring", "TagDispatch", "Token", "ExcludeToken", "TokenTagDispatch"}) {
      if (name == macro) fail("`{}` names a macro of xgrammar's, and those are not supported.", macro);
    }
    if (name.starts_with(rule_prefix)) fail("names that start with `{}` are reserved.", rule_prefix);
    name.clear();
    depth += byte == '(' ? 1 : byte == ')' ? -1 : 0;
    if (depth > max_user_ebnf_depth) fail("it has groups more than {} deep. Simplify it.", max_user_ebnf_depth);
  }
  if (std::ranges::count(marks, '{') > max_user_ebnf_counts) {
    fail("it has more than {} counted repetitions. Simplify it.", max_user_ebnf_counts);
  }
  if (marks.find("(=") != std::string::npos) fail("it has a lookahead, which is not supported.");
  if (marks.find("]::=") != std::string::npos) fail("it has options on a rule, which are not supported.");
  if (marks.find("root::=") == std::string::npos) fail("it has no rule named `root`.");
}

// Writes out the two things in GBNF that xgrammar does not read: an empty alternative, and a dot for any character.
std::string spelled_out(std::string_view ebnf) {
  const std::string marks = ' ' + outline(ebnf) + ' ';
  std::string text;
  char last = ' ';  // that is not white space
  for (size_t i = 0; i < ebnf.size(); ++i) {
    const char mark = marks[i + 1];
    if (last == '|' ? mark == '|' || mark == ')' : mark == '|' && (last == '=' || last == '(')) text += R"("")";
    if (mark == '.' && !is_in_name(marks[i]) && !is_in_name(marks[i + 2])) {
      text += R"([\u0000-\U0010FFFF])";
    } else {
      text += ebnf[i];
    }
    if (std::isspace(static_cast<unsigned char>(mark)) == 0) last = mark;
  }
  return text + (last == '|' ? "\n\"\"\n" : "\n");
}

class Writer {
 public:
  explicit Writer(const std::vector<SpecialToken>& special_tokens) : special_tokens_(special_tokens) {}

  EbnfText write(const Grammar& grammar) {
    const Item answer = rules_.add({{std::visit([this](const auto& kind) { return rule_for(kind); }, grammar.answer)}});
    if (grammar.or_calls) rules_.extend(answer, {rule_for(*grammar.or_calls)});
    const Item root = grammar.reasoning_end.empty() ? answer : after_reasoning(grammar, answer);
    // A user's rules come first, so that errors give their own line numbers.
    return {user_rules_ + rules_.print(), root.ebnf};
  }

 private:
  Item rule_for(const JsonObject&) { return json_.value(R"({"type": "object"})"); }

  Item rule_for(const JsonSchema& json) {
    return writing("the schema", [&] { return json_.value(json.schema); });
  }

  Item rule_for(const Regex& regex) {
    return writing("the regular expression", [&] {
      check_utf8(regex.pattern);
      const Language texts = texts_matching(regex.pattern, budget_);
      if (texts.empty()) fail("no text matches it.");
      return rules_.spell(texts, Spelling::plain, {});
    });
  }

  Item rule_for(const Choice& choice) {
    return writing("the choice", [&] {
      if (choice.options.empty()) fail("it has no options.");
      Item rule = rules_.add();
      for (const std::string& option : choice.options) {
        check_utf8(option);
        rules_.extend(rule, {literal(option)});
      }
      return rule;
    });
  }

  Item rule_for(const Ebnf& ebnf) {
    return writing("the grammar", [&] {
      std::string_view text = ebnf.rules;
      if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
      check_plain_ebnf(text);
      user_rules_ = spelled_out(text);
      return Item{"root"};
    });
  }

  Item rule_for(const ToolCalls& calls) {
    if (calls.tools.empty()) fail("a tool call is required, but there are no tools.");
    const Item call = rules_.add();
    for (const ToolCall& tool : calls.tools) {
      const Item arguments = writing(format_text("the schema of tool `{:.100}`", tool.name),
                                     [&] { return json_.arguments(tool.schema, calls.arguments); });
      rules_.extend(call, marked(tool.before) + Sequence{arguments} + marked(tool.after));
    }
    const Item more =
        rules_.add({marked(calls.separator) + Sequence{call}}).repeated(0, calls.parallel ? unbounded : 0);
    return rules_.add({marked(calls.before) + Sequence{call, more} + marked(calls.after)});
  }

  Item rule_for(const TextThenCalls& mixed) {
    return text_without(mixed.opener, {rules_.add({{}, {rule_for(mixed.calls)}})});
  }

  Item text_without(std::string_view marker, const Sequence& ending) {
    const Language texts = subtract(Language::any(), texts_containing(escape_pattern(marker), budget_), budget_);
    return rules_.spell(texts, Spelling::plain, ending);
  }

  Item after_reasoning(const Grammar& grammar, const Item& answer) {
    const Sequence reasoned{text_without(grammar.reasoning_end, marked(grammar.reasoning_end)),
                            Item{R"([\n])"}.repeated(0, 2), answer};
    if (grammar.reasoning_start.empty()) return rules_.add({reasoned});
    return rules_.add({marked(grammar.reasoning_start) + reasoned, {answer}});
  }

  // Text in which special tokens stand for themselves.
  Sequence marked(std::string_view text) const {
    Sequence items;
    while (!text.empty()) {
      size_t at = text.size();
      const SpecialToken* first = nullptr;
      for (const SpecialToken& token : special_tokens_) {
        const size_t found = text.find(token.text);
        if (found < at || (found == at && first != nullptr && token.text.size() > first->text.size())) {
          at = found;
          first = &token;
        }
      }
      if (at > 0) items.push_back(literal(text.substr(0, at)));
      if (first == nullptr) break;
      items.push_back({format_text("Token({})", first->id)});
      text.remove_prefix(at + first->text.size());
    }
    return items;
  }

  const std::vector<SpecialToken>& special_tokens_;
  Budget budget_;
  Rules rules_;
  JsonRules json_{rules_, budget_};
  std::string user_rules_;
};

}  // namespace

EbnfText write_ebnf(const Grammar& grammar, const std::vector<SpecialToken>& special_tokens) {
  return Writer(special_tokens).write(grammar);
}

}  // namespace tessera::grammar
