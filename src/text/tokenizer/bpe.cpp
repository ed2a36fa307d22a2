// Merges over a linked list of symbols, taking the next pair from a heap.
#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/format.h"
#include "base/random.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

// Shorter words gain nothing from being merged in parts.
constexpr int32_t long_word_symbols = 64;

size_t joint_of(std::string_view left, std::string_view right) {
  return static_cast<unsigned char>(left.back()) * size_t{256} + static_cast<unsigned char>(right.front());
}

}  // namespace

struct Bpe::Symbol {
  int32_t id = none;
  int32_t previous = none;
  int32_t next = none;
  int32_t rank = none;  // of the merge with the next symbol, which would give `merged`
  int32_t merged = none;
};

struct Bpe::Scratch {
  std::vector<Symbol> symbols;
  std::vector<uint64_t> candidates;  // a min-heap of rank << 32 | position, so the leftmost wins a tie
};

Bpe::Bpe(Vocabulary vocabulary, std::span<const MergeRule> rules, const BpeOptions& options)
    : vocabulary_(std::move(vocabulary)), options_(options), merges_(std::bit_ceil(2 * rules.size() + 1)) {
  const auto required_id = [&](std::string_view token, std::string_view user) {
    const std::optional<int32_t> id = vocabulary_.id_of(token);
    if (!id) fail("{} needs the token \"{}\", which the vocabulary lacks", user, token);
    return *id;
  };
  if (options.unknown_token) unknown_id_ = required_id(*options.unknown_token, "unk_token");

  std::string joined;
  for (int32_t rank = 0; const MergeRule& rule : rules) {
    const int32_t left = required_id(rule.left, "a merge");
    const int32_t right = required_id(rule.right, "a merge");
    joined.assign(rule.left).append(rule.right);
    merges_[slot_of(left, right)] = {left, right, rank++, required_id(joined, "a merge")};
    if (!rule.left.empty() && !rule.right.empty()) joints_.set(joint_of(rule.left, rule.right));
  }

  for (int32_t id = 0; id < vocabulary_.num_ids(); ++id) {
    std::string_view token = vocabulary_.token_of(id).value_or("");
    if (token.empty() || utf8::first_character(token) != token) continue;
    const char32_t character = utf8::take(token);
    if (character >= character_ids_.size()) character_ids_.resize(character + 1, none);
    character_ids_[character] = id;
  }
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = options.byte_fallback ? vocabulary_.id_of(format_text("<0x{:02X}>", byte)).value_or(none) : none;
  }
}

size_t Bpe::slot_of(int32_t left, int32_t right) const {
  const size_t mask = merges_.size() - 1;
  size_t slot = scramble(static_cast<uint64_t>(left) << 32 | right) & mask;
  while (merges_[slot].rank != none && (merges_[slot].left != left || merges_[slot].right != right)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

void Bpe::split_into_symbols(std::string_view word, std::vector<Symbol>& symbols) const {
  symbols.clear();
  const auto add = [&](int32_t id) {
    const auto position = static_cast<int32_t>(symbols.size());
    if (position > 0) symbols.back().next = position;
    symbols.push_back({.id = id, .previous = position > 0 ? position - 1 : none});
  };
  // As in `tokenizers`, an unknown token is written at the next known character, even if bytes come between.
  bool unknown_pending = false;
  while (!word.empty()) {
    const std::string_view bytes = utf8::first_character(word);
    const char32_t character = utf8::take(word);
    if (character < character_ids_.size() && character_ids_[character] != none) {
      if (std::exchange(unknown_pending, false)) add(unknown_id_);
      add(character_ids_[character]);
    } else if (std::ranges::all_of(bytes, [&](unsigned char byte) { return byte_ids_[byte] != none; })) {
      for (const unsigned char byte : bytes) add(byte_ids_[byte]);
    } else if (unknown_id_ != none) {
      if (std::exchange(unknown_pending, true) && !options_.fuse_unknown) add(unknown_id_);
    }
  }
  if (unknown_pending) add(unknown_id_);
}

bool Bpe::may_join(const Symbol& left, const Symbol& right) const {
  const std::string_view before = vocabulary_.token_of(left.id).value_or("");
  const std::string_view after = vocabulary_.token_of(right.id).value_or("");
  return before.empty() || after.empty() || joints_[joint_of(before, after)];
}

// With no pre-tokenizer a whole text is one word. It is merged in parts that no merge can join, so the heap stays
// small.
void Bpe::merge_symbols(Scratch& scratch) const {
  const std::vector<Symbol>& symbols = scratch.symbols;
  const auto count = static_cast<int32_t>(symbols.size());
  int32_t begin = 0;
  for (int32_t end = 1; count >= long_word_symbols && end < count; ++end) {
    if (!may_join(symbols[end - 1], symbols[end])) merge_part(scratch, std::exchange(begin, end), end);
  }
  merge_part(scratch, begin, count);
}

void Bpe::merge_part(Scratch& scratch, int32_t begin, int32_t end) const {
  std::vector<Symbol>& symbols = scratch.symbols;
  std::vector<uint64_t>& candidates = scratch.candidates;
  const auto offer = [&](int32_t position) {
    Symbol& symbol = symbols[position];
    const Merge merge = symbol.next == none ? Merge{} : merges_[slot_of(symbol.id, symbols[symbol.next].id)];
    symbol.rank = merge.rank;
    symbol.merged = merge.merged;
    if (merge.rank == none) return;
    candidates.push_back(static_cast<uint64_t>(merge.rank) << 32 | position);
    std::ranges::push_heap(candidates, std::greater{});
  };

  for (int32_t position = begin; position < end; ++position) offer(position);
  while (!candidates.empty()) {
    std::ranges::pop_heap(candidates, std::greater{});
    const auto rank = static_cast<int32_t>(candidates.back() >> 32);
    const auto position = static_cast<int32_t>(candidates.back());
    candidates.pop_back();
    Symbol& symbol = symbols[position];
    if (symbol.rank != rank) continue;  // the pair has changed since it was offered

    Symbol& absorbed = symbols[symbol.next];
    absorbed.rank = none;
    symbol.id = symbol.merged;
    symbol.next = absorbed.next;
    if (symbol.next != none) symbols[symbol.next].previous = position;
    offer(position);
    if (symbol.previous != none) offer(symbol.previous);
  }
}

void Bpe::encode(const Words& words, std::vector<int32_t>& ids) const {
  Scratch scratch;
  for (size_t i = 0; i < words.size(); ++i) {
    if (const auto id = options_.ignore_merges ? vocabulary_.id_of(words[i]) : std::nullopt) {
      ids.push_back(*id);
      continue;
    }
    split_into_symbols(words[i], scratch.symbols);
    if (scratch.symbols.empty()) continue;
    merge_symbols(scratch);
    for (int32_t at = 0; at != none; at = scratch.symbols[at].next) ids.push_back(scratch.symbols[at].id);
  }
}

}  // namespace tessera
