// Parses a pattern into a nondeterministic automaton, then makes that deterministic.
#include "grammar/pattern.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <utility>

#include "base/format.h"
#include "text/tokenizer/utf8.h"

namespace tessera::grammar {
namespace {

constexpr int max_group_depth = 64;
constexpr size_t max_nodes = 65536;

// The characters in none of the ranges, which may be in any order and overlap.
Characters complement(Characters ranges) {
  ranges.push_back({all_characters[0].last + 1, all_characters[1].first - 1});
  std::sort(ranges.begin(), ranges.end(), [](CharacterRange a, CharacterRange b) { return a.first < b.first; });
  Characters others;
  char32_t next = 0;
  for (const CharacterRange range : ranges) {
    if (range.first > next) others.push_back({next, range.first - 1});
    next = std::max<char32_t>(next, range.last + 1);
  }
  if (next <= all_characters[1].last) others.push_back({next, all_characters[1].last});
  return others;
}

struct Node {
  enum class Kind { fork, characters, text_start, text_end } kind = Kind::fork;
  Characters characters;
  std::vector<int> next;
};

// Nodes from `entry` to `exit`, in one run of numbers so that a repetition can copy them. `exit` has no way on yet.
struct Piece {
  int entry;
  int exit;
};

// What the text must begin with, or must not.
struct Lookahead {
  std::string_view pattern;
  bool negated;
};

class Parser {
 public:
  Parser(std::string_view pattern, Budget& budget) : pattern_(pattern), rest_(pattern), budget_(budget) {}

  // It starts at the first node and accepts at the last.
  std::vector<Node> parse(bool anywhere) {
    read_lookaheads(anywhere);
    const int start = add({});
    const Piece whole = alternatives(0);
    if (!rest_.empty()) refuse("a ) that closes nothing");
    link(start, whole.entry);
    if (anywhere && lookaheads_.empty()) loop_on_anything(start);
    const int end = add({});
    link(whole.exit, end);
    return std::move(nodes_);
  }

  // The nodes leave these out.
  const std::vector<Lookahead>& lookaheads() const { return lookaheads_; }

 private:
  // Those that stand at the start of the text are conditions on all of it.
  void read_lookaheads(bool anywhere) {
    if (!take("^") && anywhere) return;
    for (bool negated = false; (negated = take("(?!")) || take("(?=");) {
      const std::string_view inside = rest_;
      alternatives(1);
      lookaheads_.push_back({inside.substr(0, inside.size() - rest_.size()), negated});
      if (!take(")")) refuse("a ( that is not closed");
    }
    nodes_.clear();
    if (lookaheads_.empty()) rest_ = pattern_;
  }

  [[noreturn]] void refuse(std::string_view what) const {
    fail("it has {} near byte {}. Rewrite it.", what, pattern_.size() - rest_.size());
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  int add(Node node) {
    if (nodes_.size() == max_nodes) fail("it is too long once its repetitions are written out. Simplify it.");
    budget_.spend(8 + node.characters.size() + node.next.size());
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  void link(int from, int to) { nodes_[from].next.push_back(to); }

  void loop_on_anything(int node) { link(node, add({Node::Kind::characters, complement({}), {node}})); }

  Piece single(Node::Kind kind, Characters characters = {}) {
    const int node = add({kind, std::move(characters)});
    return {node, node};
  }

  Piece alternatives(int depth) {
    if (depth > max_group_depth) refuse(format_text("groups more than {} deep", max_group_depth));
    const Piece whole{add({}), add({})};
    do {
      int last = whole.entry;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        const Piece piece = repeated(atom(depth));
        link(last, piece.entry);
        last = piece.exit;
      }
      link(last, whole.exit);
      if (depth == 0 && !lookaheads_.empty() && take("|")) refuse("a lookahead in only one of its alternatives");
    } while (take("|"));
    return whole;
  }

  Piece atom(int depth) {
    if (take("(")) return group(depth);
    if (take("^")) return single(Node::Kind::text_start);
    if (take("$")) return single(Node::Kind::text_end);
    if (take(".")) return single(Node::Kind::characters, complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (take("[")) return single(Node::Kind::characters, character_class());
    if (quantifier()) refuse("a repetition of nothing");
    return single(Node::Kind::characters, complement(complement(character())));
  }

  Piece group(int depth) {
    if (take("?=") || take("?!")) refuse("a lookahead that does not follow the opening ^");
    if (take("?<=") || take("?<!")) refuse("a lookbehind");
    if (take("?<") || take("?P<")) {
      const size_t name_end = rest_.find('>');
      if (name_end == std::string_view::npos) refuse("a group name that is not closed");
      rest_.remove_prefix(name_end + 1);
    } else if (!take("?:") && take("?")) {
      refuse("flags, or a kind of group that is not supported");
    }
    const Piece inside = alternatives(depth + 1);
    if (!take(")")) refuse("a ( that is not closed");
    return inside;
  }

  Characters character_class() {
    const bool negated = take("^");
    Characters ranges;
    while (!take("]")) {
      if (rest_.empty()) refuse("a [ that is not closed");
      Characters item = character();
      if (rest_.size() > 1 && rest_[1] != ']' && is_one(item) && take("-")) {
        const Characters last = character();
        if (!is_one(last) || last[0].first < item[0].first) refuse("a range that is out of order");
        item[0].last = last[0].first;
      }
      ranges.insert(ranges.end(), item.begin(), item.end());
    }
    return negated ? complement(ranges) : complement(complement(ranges));
  }

  static bool is_one(const Characters& set) { return set.size() == 1 && set[0].first == set[0].last; }

  // A character or an escape.
  Characters character() {
    const bool escaped = take("\\");
    if (rest_.empty()) refuse("a \\ at its end");
    char32_t value = utf8::take(rest_);
    if (escaped && value < 128 && std::isalnum(static_cast<int>(value)) != 0) {
      const Characters set = shorthand(std::tolower(static_cast<int>(value)));
      if (!set.empty()) return value < 'a' ? complement(set) : set;
      value = escaped_character(static_cast<char>(value));
    }
    return {{value, value}};
  }

  static Characters shorthand(int letter) {
    if (letter == 'd') return {{'0', '9'}};
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (letter != 's') return {};
    return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
            {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  }

  char32_t escaped_character(char letter) {
    if (const size_t at = std::string_view("tnvfr").find(letter); at != std::string_view::npos) return '\t' + at;
    if (letter == 'x') return hexadecimal(2);
    if (letter != 'u') refuse(format_text("the escape \\{}, which is not supported,", letter));
    const char32_t high = hexadecimal(4);
    if (high >> 10 != 0xD800 >> 10 || !take("\\u")) return high;
    const char32_t low = hexadecimal(4);
    if (low >> 10 != 0xDC00 >> 10) refuse("half of a surrogate pair");
    return 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF));
  }

  char32_t hexadecimal(size_t num_digits) {
    uint32_t value = 0;
    const char* const end = rest_.data() + std::min(num_digits, rest_.size());
    if (rest_.size() < num_digits || std::from_chars(&rest_[0], end, value, 16).ptr != end) {
      refuse("an escape with too few hexadecimal digits");
    }
    rest_.remove_prefix(num_digits);
    return value;
  }

  std::optional<int64_t> count() {
    std::optional<int64_t> value;
    for (; !rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9'; rest_.remove_prefix(1)) {
      value = std::min<int64_t>(value.value_or(0) * 10 + (rest_[0] - '0'), max_nodes);
    }
    return value;
  }

  // The least and most repetitions. A brace that opens no count is an ordinary character.
  std::optional<std::pair<int64_t, int64_t>> quantifier() {
    if (take("*")) return {{0, unbounded}};
    if (take("+")) return {{1, unbounded}};
    if (take("?")) return {{0, 1}};
    const std::string_view before = rest_;
    if (take("{,")) refuse("a count without its minimum");
    if (const std::optional<int64_t> min = take("{") ? count() : std::nullopt) {
      const int64_t max = take(",") ? count().value_or(unbounded) : *min;
      if (max < *min) refuse("counts that are out of order");
      if (take("}")) return {{*min, max}};
    }
    rest_ = before;
    return std::nullopt;
  }

  // `piece` is the newest nodes.
  Piece repeated(Piece piece) {
    const auto counts = quantifier();
    if (!counts) return piece;
    take("?");  // A lazy repetition matches the same texts.
    const auto [min, max] = *counts;
    const std::vector<Node> original(nodes_.begin() + piece.entry, nodes_.end());
    nodes_.resize(piece.entry);
    const Piece whole{add({}), add({})};
    int last = whole.entry;
    const int64_t num_copies = max == unbounded ? std::max<int64_t>(min, 1) : max;
    for (int64_t copy = 0; copy < num_copies; ++copy) {
      const int shift = static_cast<int>(nodes_.size()) - piece.entry;
      for (Node node : original) {
        for (int& next : node.next) next += shift;
        add(std::move(node));
      }
      if (copy >= min) link(last, whole.exit);
      link(last, piece.entry + shift);
      last = piece.exit + shift;
      if (max == unbounded && copy == num_copies - 1) link(last, piece.entry + shift);
    }
    link(last, whole.exit);
    return whole;
  }

  std::string_view pattern_;
  std::string_view rest_;
  Budget& budget_;
  std::vector<Node> nodes_;
  std::vector<Lookahead> lookaheads_;
};

// The subset construction.
class Determinizer {
 public:
  Determinizer(std::vector<Node> nodes, bool anywhere, Budget& budget)
      : nodes_(std::move(nodes)), visits_(nodes_.size()), anywhere_(anywhere), budget_(budget) {}

  Language run() {
    state_after({0}, true);
    for (int state = 0; std::cmp_less(state, subsets_.size()); ++state) {
      const Subset& subset = *subsets_[state];
      if (subset == matched()) {
        for (const CharacterRange range : all_characters) language_.add_edge(state, range, state);
      } else {
        add_edges(state, subset.first);
      }
    }
    language_.trim();
    return std::move(language_);
  }

 private:
  // The nodes that wait for a character, and whether the text may end here.
  using Subset = std::pair<std::vector<int>, bool>;

  // Once a match is found anywhere, the rest of the text is free.
  static Subset matched() { return {{-1}, true}; }

  void add_edges(int state, const std::vector<int>& waiting) {
    std::map<char32_t, std::vector<int>> runs;  // by the first character of each: the nodes that it leads to
    for (const int node : waiting) {
      budget_.spend(4 * nodes_[node].characters.size());
      for (const CharacterRange range : nodes_[node].characters) runs.insert({{range.first, {}}, {range.last + 1, {}}});
    }
    for (const int node : waiting) {
      for (const CharacterRange range : nodes_[node].characters) {
        for (auto run = runs.find(range.first); run->first <= range.last; ++run) {
          budget_.spend(4 * nodes_[node].next.size());
          run->second.insert(run->second.end(), nodes_[node].next.begin(), nodes_[node].next.end());
        }
      }
    }
    for (auto run = runs.begin(); run != runs.end(); ++run) {
      if (run->second.empty()) continue;
      language_.add_edge(state, {run->first, std::next(run)->first - 1}, state_after(run->second, false));
    }
  }

  // The nodes reached without reading a character.
  std::vector<int> closure(std::vector<int> pending, bool at_start, bool at_end) {
    std::vector<int> reached;
    ++visit_;
    while (!pending.empty()) {
      budget_.spend(1);
      const int number = pending.back();
      pending.pop_back();
      if (std::exchange(visits_[number], visit_) == visit_) continue;
      const Node& node = nodes_[number];
      if (node.kind == Node::Kind::characters) {
        reached.push_back(number);
      } else if ((at_start || node.kind != Node::Kind::text_start) && (at_end || node.kind != Node::Kind::text_end)) {
        pending.insert(pending.end(), node.next.begin(), node.next.end());
      }
    }
    std::sort(reached.begin(), reached.end());
    return reached;
  }

  int state_after(const std::vector<int>& nodes, bool at_start) {
    closure(nodes, at_start, true);
    const bool accepts = visits_.back() == visit_;
    Subset subset{closure(nodes, at_start, false), accepts};
    if (anywhere_ && visits_.back() == visit_) subset = matched();
    const auto [entry, is_new] = numbers_.try_emplace(std::move(subset));
    if (is_new) {
      entry->second = language_.add_state();
      language_.states.back().accepts = accepts;
      subsets_.push_back(&entry->first);
    }
    return entry->second;
  }

  std::vector<Node> nodes_;
  std::vector<int> visits_;  // for each node, the last closure that reached it
  int visit_ = 0;
  bool anywhere_;
  Budget& budget_;
  Language language_;
  std::map<Subset, int> numbers_;
  std::vector<const Subset*> subsets_;  // by state
};

Language texts_of(std::string_view pattern, bool anywhere, Budget& budget) {
  Parser parser(pattern, budget);
  Language texts = Determinizer(parser.parse(anywhere), anywhere, budget).run();
  for (const auto& [inside, negated] : parser.lookaheads()) {
    const Language seen = texts_of(format_text("^(?:{})", inside), true, budget);
    texts = negated ? subtract(texts, seen, budget) : intersect(texts, seen, budget);
  }
  return texts;
}

}  // namespace

Language texts_matching(std::string_view pattern, Budget& budget) { return texts_of(pattern, false, budget); }

Language texts_containing(std::string_view pattern, Budget& budget) { return texts_of(pattern, true, budget); }

std::string escape_pattern(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

}  // namespace tessera::grammar
