// Builds and combines automata.
#include "grammar/language.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/format.h"
#include "text/tokenizer/utf8.h"

namespace tessera::grammar {
namespace {

constexpr int nowhere = -1;
constexpr char32_t last_character = all_characters[1].last;

// Where `character` leads, and the last character of the run that leads there too.
std::pair<int, char32_t> follow(const Language& language, int state, char32_t character) {
  if (state == nowhere) return {nowhere, last_character};
  const std::vector<Language::Edge>& edges = language.states[state].edges;
  const auto edge = std::partition_point(edges.begin(), edges.end(),
                                         [&](const Language::Edge& before) { return before.range.last < character; });
  if (edge == edges.end()) return {nowhere, last_character};
  if (edge->range.first > character) return {nowhere, edge->range.first - 1};
  return {edge->target, edge->range.last};
}

int start_of(const Language& language) { return language.empty() ? nowhere : 0; }

bool accepts(const Language& language, int state) { return state != nowhere && language.states[state].accepts; }

// Runs both automata side by side. `keeps` says which texts belong, by whether `a` and `b` hold them.
Language combine(const Language& a, const Language& b, bool (*keeps)(bool, bool), Budget& budget) {
  Language result;
  std::vector<std::pair<int, int>> pairs{{start_of(a), start_of(b)}};
  std::map<std::pair<int, int>, int> numbers{{pairs[0], result.add_state()}};
  for (size_t state = 0; state < pairs.size(); ++state) {
    const auto [in_a, in_b] = pairs[state];
    result.states[state].accepts = keeps(accepts(a, in_a), accepts(b, in_b));
    for (char32_t first = 0; first <= last_character;) {
      budget.spend(4);
      const auto [to_a, last_a] = follow(a, in_a, first);
      const auto [to_b, last_b] = follow(b, in_b, first);
      const char32_t last = std::min(last_a, last_b);
      if (keeps(to_a != nowhere, to_b != nowhere) || keeps(to_a != nowhere, false)) {
        const auto [target, is_new] = numbers.try_emplace({to_a, to_b});
        if (is_new) {
          target->second = result.add_state();
          pairs.emplace_back(to_a, to_b);
        }
        result.add_edge(state, {first, last}, target->second);
      }
      first = last + 1;
    }
  }
  result.trim();
  return result;
}

}  // namespace

Language Language::of_lengths(int64_t min, int64_t max) {
  Language language;
  if (min > max) return language;
  const int64_t last = max == unbounded ? min : max;
  for (int64_t length = 0; length <= last; ++length) {
    const int state = language.add_state();
    language.states[state].accepts = length >= min;
    if (length == max) break;
    for (const CharacterRange range : all_characters) language.add_edge(state, range, state + (length < last ? 1 : 0));
  }
  return language;
}

Language Language::of_texts(const std::vector<std::string_view>& texts) {
  // UTF-8 sorts as its characters do, so each state's edges arrive in order.
  std::vector<std::string_view> sorted = texts;
  std::sort(sorted.begin(), sorted.end());
  Language language;
  for (std::string_view text : sorted) {
    int state = language.empty() ? language.add_state() : 0;
    while (!text.empty()) {
      const char32_t character = utf8::take(text);
      int target = follow(language, state, character).first;
      if (target == nowhere) {
        target = language.add_state();
        language.add_edge(state, {character, character}, target);
      }
      state = target;
    }
    language.states[state].accepts = true;
  }
  return language;
}

bool Language::contains(std::string_view text) const {
  int state = start_of(*this);
  while (!text.empty()) state = follow(*this, state, utf8::take(text)).first;
  return accepts(*this, state);
}

int Language::add_state() {
  if (states.size() == max_language_states) fail("it needs more than {} states. Simplify it.", max_language_states);
  states.emplace_back();
  return static_cast<int>(states.size()) - 1;
}

void Language::add_edge(int state, CharacterRange range, int target) {
  std::vector<Edge>& edges = states[state].edges;
  if (!edges.empty() && edges.back().target == target && edges.back().range.last + 1 == range.first) {
    edges.back().range.last = range.last;
  } else {
    edges.push_back({range, target});
  }
}

void Language::trim() {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> pending;
  for (int state = 0; std::cmp_less(state, states.size()); ++state) {
    for (const Edge& edge : states[state].edges) sources[edge.target].push_back(state);
    if (states[state].accepts) pending.push_back(state);
  }
  std::vector<int> numbers(states.size(), nowhere);
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (std::exchange(numbers[state], 0) == nowhere) {
      pending.insert(pending.end(), sources[state].begin(), sources[state].end());
    }
  }
  std::vector<State> kept;
  for (size_t state = 0; state < states.size(); ++state) {
    if (numbers[state] == nowhere) continue;
    numbers[state] = static_cast<int>(kept.size());
    kept.push_back(std::move(states[state]));
  }
  for (State& state : kept) {
    for (Edge& edge : state.edges) edge.target = numbers[edge.target];
    std::erase_if(state.edges, [](const Edge& edge) { return edge.target == nowhere; });
  }
  states = std::move(kept);
}

Language intersect(const Language& a, const Language& b, Budget& budget) {
  return combine(a, b, [](bool in_a, bool in_b) { return in_a && in_b; }, budget);
}

Language subtract(const Language& a, const Language& b, Budget& budget) {
  return combine(a, b, [](bool in_a, bool in_b) { return in_a && !in_b; }, budget);
}

Language unite(const Language& a, const Language& b, Budget& budget) {
  return combine(a, b, [](bool in_a, bool in_b) { return in_a || in_b; }, budget);
}

}  // namespace tessera::grammar
