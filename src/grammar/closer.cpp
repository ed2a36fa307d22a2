// Finds shortest endings in the chart of xgrammar's parser, and keeps the tokens that leave room for one.
#include "grammar/closer.h"

#include <earley_parser.h>

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <queue>
#include <set>
#include <tuple>
#include <utility>

#include "base/format.h"

namespace tessera::grammar {
namespace {

using xgrammar::FSMEdge;
using xgrammar::ParserState;

constexpr int64_t max_ending_bytes = 8192;  // a longer ending counts as none
constexpr int64_t too_long = max_ending_bytes + 1;
constexpr size_t max_looked_up_bytes = 16;
// A mask with more tokens than this is free text, where only those that can leave it are tried.
constexpr int max_tried_tokens = 2048;
// What an untried token may add to the ending: the rest of an escape or of a character.
constexpr int64_t untried_cost = 4;

template <class T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

// The shortest way from each state of a rule's automaton to the end of that rule.
class Exits {
 public:
  // Dijkstra's algorithm, backwards, where an edge waits for its target and for the rule that it calls.
  explicit Exits(const xgrammar::Grammar& grammar) : fsm_(grammar->complete_fsm), exits_(fsm_.NumStates()) {
    struct Way {
      int from;
      const FSMEdge* edge;  // null at an end
      int num_awaited = 0;
    };
    std::vector<Way> ways;
    MinHeap<std::pair<int64_t, size_t>> ready;
    for (const auto& rule : grammar->per_rule_fsms) {
      starts_.push_back(rule->GetFsm().GetStart());
      for (const int end : rule->GetFsm().GetEnds()) {
        ready.emplace(0, ways.size());
        ways.push_back({end, nullptr});
      }
    }
    std::vector<std::vector<size_t>> awaited_by(exits_.size());
    for (int state = 0; state < fsm_.NumStates(); ++state) {
      for (const FSMEdge& edge : fsm_.GetEdges(state)) {
        const auto [start, count] = calls_of(edge, 0);
        awaited_by[edge.target].push_back(ways.size());
        if (count > 0) awaited_by[start].push_back(ways.size());
        ways.push_back({state, &edge, count > 0 ? 2 : 1});
      }
    }
    while (!ready.empty()) {
      const auto [length, index] = ready.top();
      ready.pop();
      if (length >= exits_[ways[index].from].length) continue;
      exits_[ways[index].from] = {length, ways[index].edge};
      farthest_ = ways[index].from;
      for (const size_t next : awaited_by[farthest_]) {
        if (--ways[next].num_awaited == 0) ready.emplace(length_by(*ways[next].edge, 0), next);
      }
    }
  }

  // The state whose exit is longest.
  int farthest() const { return farthest_; }

  // `num_repeats` is how often the rule that the state repeats, if it does, has been matched.
  int64_t length(int state, int num_repeats) const {
    if (const FSMEdge* edge = repeat_at(state)) return length_by(*edge, num_repeats);
    return exits_[state].length;
  }

  void spell(int state, int num_repeats, std::string& text) const {
    std::vector<int> pending{state};
    for (; !pending.empty(); num_repeats = 0) {
      const FSMEdge* repeat = num_repeats > 0 ? repeat_at(pending.back()) : nullptr;
      const FSMEdge* edge = repeat != nullptr ? repeat : exits_[pending.back()].edge;
      pending.pop_back();
      if (edge == nullptr) continue;
      if (edge->IsCharRange()) text += static_cast<char>(edge->min <= 'a' && edge->max >= 'a' ? 'a' : edge->min);
      if (edge->IsToken()) text += special_spelling;
      pending.push_back(edge->target);
      const auto [start, count] = calls_of(*edge, num_repeats);
      if (count > 0 && exits_[start].length > 0) pending.insert(pending.end(), count, start);
    }
  }

  bool repeats(int state, int rule) const {
    const FSMEdge* edge = repeat_at(state);
    return edge != nullptr && fsm_.GetRepeatEdgeInfo(edge->GetAuxIndex()).RuleId() == rule;
  }

 private:
  struct Exit {
    int64_t length = too_long;
    const FSMEdge* edge = nullptr;
  };

  // A state that repeats has no other edge.
  const FSMEdge* repeat_at(int state) const {
    const auto edges = fsm_.GetEdges(state);
    return edges.size() == 1 && edges[0].IsRepeatRef() ? &edges[0] : nullptr;
  }

  // The start of the rule that an edge calls, and how many more times it must.
  std::pair<int, int64_t> calls_of(const FSMEdge& edge, int num_repeats) const {
    if (edge.IsRuleRef()) return {starts_[edge.GetRefRuleId()], 1};
    if (!edge.IsRepeatRef()) return {0, 0};
    const xgrammar::RepeatEdgeRef repeat = fsm_.GetRepeatEdgeInfo(edge.GetAuxIndex());
    return {starts_[repeat.RuleId()], std::max(repeat.Lower() - num_repeats, 0)};
  }

  int64_t length_by(const FSMEdge& edge, int num_repeats) const {
    const auto [start, count] = calls_of(edge, num_repeats);
    const int64_t own = edge.IsCharRange() || edge.IsToken() ? 1 : count * exits_[start].length;
    return std::min(own + exits_[edge.target].length, too_long);
  }

  xgrammar::CompactFSM fsm_;
  std::vector<int> starts_;  // by rule
  std::vector<Exit> exits_;  // by state
  int farthest_ = 0;
};

}  // namespace

Spellings::Spellings(std::vector<std::string> by_id, bool has_end_tokens)
    : by_id_(std::move(by_id)), has_end_tokens_(has_end_tokens), leavers_((by_id_.size() + 31) / 32) {
  for (size_t id = 0; id < by_id_.size(); ++id) {
    known_.insert(by_id_[id]);
    if (by_id_[id].find('"') != std::string::npos) leavers_[id / 32] |= 1U << id % 32;
  }
}

std::string_view Spellings::first_token(std::string_view text) const {
  text = text.substr(0, max_looked_up_bytes);
  while (text.size() > 1 && !known_.contains(text)) text.remove_suffix(1);
  return text;
}

int64_t Spellings::num_tokens_to_end(std::string_view text) const {
  int64_t count = has_end_tokens_ ? 1 : 0;
  for (; !text.empty(); ++count) text.remove_prefix(first_token(text).size());
  return count;
}

// A parser of its own, since a matcher hides its chart. It leaves it to the matcher to count a string's characters.
class Closer::Parser : public xgrammar::EarleyParser {
 public:
  Parser(const xgrammar::Grammar& grammar, const Spellings& spellings)
      : EarleyParser(grammar), exits_(std::make_shared<const Exits>(grammar)) {
    std::string longest;
    exits_->spell(exits_->farthest(), 0, longest);
    max_token_cost_ = spellings.num_tokens_to_end(longest) + 4 * untried_cost;
  }

  // The most that one token adds to the ending: it opens the longest rule, and a few brackets on the way.
  int64_t max_token_cost() const { return max_token_cost_; }

  // Returns how many rows the token added to the chart.
  int32_t push(int32_t token, std::string_view spelling) {
    const auto take = [&](char byte) { return Advance(byte); };
    if (!(spelling == special_spelling ? AdvanceAtomicToken(token) : std::ranges::all_of(spelling, take))) {
      fail("the grammar's two parsers disagree on token {}. Report this, with the schema.", token);
    }
    return static_cast<int32_t>(spelling.size());
  }

  void pop(int32_t num_rows) {
    if (num_rows > 0) PopLastStates(num_rows);
  }

  // Dijkstra's algorithm again: out of a rule that is open, then out of one that called it, and so on to the root.
  std::optional<std::string> ending() const {
    if (IsCompleted()) return "";
    struct Stage {
      ParserState state;
      int inner;  // the stage before, or -1
    };
    std::vector<Stage> stages;
    MinHeap<std::pair<int64_t, int>> ready;
    const auto add = [&](const ParserState& state, int inner, int64_t length_before) {
      const int64_t length = length_before + exits_->length(state.element_id, state.repeat_count);
      if (length < too_long) ready.emplace(length, stages.size());
      stages.push_back({state, inner});
    };
    for (const ParserState& state : scanable_state_history_[scanable_state_history_.size() - 1]) add(state, -1, 0);
    std::set<std::pair<int32_t, int32_t>> left;
    while (!ready.empty()) {
      const auto [length, index] = ready.top();
      ready.pop();
      const ParserState state = stages[index].state;
      if (state.rule_start_pos == ParserState::kNoPrevInputPos) {
        std::vector<const ParserState*> path;
        for (int at = index; at >= 0; at = stages[at].inner) path.push_back(&stages[at].state);
        std::string text;
        std::for_each(path.rbegin(), path.rend(),
                      [&](const ParserState* step) { exits_->spell(step->element_id, step->repeat_count, text); });
        return text;
      }
      if (!left.emplace(state.rule_id, state.rule_start_pos).second) continue;
      for (auto [rule, caller] : rule_id_to_completable_states_[state.rule_start_pos]) {
        if (rule != state.rule_id) continue;
        if (exits_->repeats(caller.element_id, rule)) ++caller.repeat_count;
        add(caller, index, length);
      }
    }
    return {};
  }

 private:
  std::shared_ptr<const Exits> exits_;
  int64_t max_token_cost_ = 0;
};

Closer::Closer(const xgrammar::Grammar& compiled, std::shared_ptr<const Spellings> spellings, ReasoningMarks marks)
    : spellings_(std::move(spellings)),
      parser_(std::make_unique<Parser>(compiled, *spellings_)),
      marks_(std::move(marks)) {}

Closer::Closer(const Closer& other)
    : spellings_(other.spellings_),
      parser_(std::make_unique<Parser>(*other.parser_)),
      marks_(other.marks_),
      text_(other.text_),
      num_rows_(other.num_rows_) {}

Closer::~Closer() = default;

void Closer::accept(int32_t token) {
  num_rows_.push_back(parser_->push(token, spellings_->by_id()[token]));
  text_ += spellings_->by_id()[token];
}

void Closer::rollback(int32_t num_tokens) {
  for (; num_tokens > 0; --num_tokens) {
    parser_->pop(num_rows_.back());
    text_.resize(text_.size() - num_rows_.back());
    num_rows_.pop_back();
  }
}

bool Closer::is_reasoning() const {
  return text_.starts_with(marks_.start) && text_.find(marks_.end, marks_.start.size()) == std::string::npos;
}

void Closer::narrow(std::span<uint32_t> mask, int64_t num_tokens_left) {
  if (num_tokens_left > max_ending_bytes + parser_->max_token_cost()) return;
  const std::optional<std::string> ending = parser_->ending();
  if (!ending) return;
  const int64_t num_spare = num_tokens_left - spellings_->num_tokens_to_end(*ending);
  if (num_spare < 0 || num_spare > parser_->max_token_cost() || is_reasoning()) return;

  std::map<std::string, int64_t> costs;  // few endings differ
  const auto leaves_room = [&](int32_t token) {
    accept(token);
    std::optional<std::string> rest = parser_->ending();
    rollback(1);
    if (!rest) return false;
    if (std::ssize(*rest) + 1 < num_tokens_left) return true;
    const auto [entry, is_new] = costs.try_emplace(std::move(*rest));
    if (is_new) entry->second = spellings_->num_tokens_to_end(entry->first);
    return entry->second < num_tokens_left;
  };

  int num_allowed = 0;
  for (const uint32_t word : mask) num_allowed += std::popcount(word);
  const std::span<const uint32_t> leavers = spellings_->leavers();
  const std::vector<uint32_t> whole(mask.begin(), mask.end());
  const std::string_view planned = spellings_->first_token(*ending);
  for (size_t word = 0; word < std::min(mask.size(), leavers.size()); ++word) {
    const uint32_t tried = num_allowed <= max_tried_tokens ? ~0U : leavers[word];
    for (uint32_t bits = mask[word] & (num_spare > untried_cost ? tried : ~0U); bits != 0; bits &= bits - 1) {
      const int bit = std::countr_zero(bits);
      const auto token = static_cast<int32_t>(word * 32 + bit);
      const bool stays = spellings_->by_id()[token] == planned || ((tried >> bit & 1) != 0 && leaves_room(token));
      if (!stays) mask[word] &= ~(1U << bit);
    }
  }
  // The ending may belong to an alternative that a string has grown too long for, which only the matcher knows.
  if (std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) std::ranges::copy(whole, mask.begin());
}

}  // namespace tessera::grammar
