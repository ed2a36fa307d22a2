// Sets of texts as deterministic automata, which unlike patterns can be intersected and subtracted.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "grammar/budget.h"

namespace tessera::grammar {

inline constexpr int max_language_states = 4096;
inline constexpr int64_t unbounded = INT64_MAX;

struct CharacterRange {
  char32_t first;
  char32_t last;
};

// Sorted and apart.
using Characters = std::vector<CharacterRange>;

// All but the surrogates, which UTF-8 cannot hold.
inline constexpr CharacterRange all_characters[] = {{0, 0xD7FF}, {0xE000, 0x10FFFF}};

// Starts at state 0, and every state leads to one that accepts. The empty set has no states.
struct Language {
  struct Edge {
    CharacterRange range;
    int target;
  };
  struct State {
    std::vector<Edge> edges;  // sorted and apart
    bool accepts = false;
  };

  static Language of_lengths(int64_t min, int64_t max);
  static Language any() { return of_lengths(0, unbounded); }
  static Language of_texts(const std::vector<std::string_view>& texts);

  bool empty() const { return states.empty(); }
  bool contains(std::string_view text) const;

  // For those who build one: gives a new state's number, extends a state, and last removes the states that lead
  // nowhere.
  int add_state();
  void add_edge(int state, CharacterRange range, int target);
  void trim();

  std::vector<State> states;
};

Language intersect(const Language& a, const Language& b, Budget& budget);
Language subtract(const Language& a, const Language& b, Budget& budget);
Language unite(const Language& a, const Language& b, Budget& budget);

}  // namespace tessera::grammar
