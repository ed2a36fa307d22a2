// The state is flat lists, so that a row's edits are mostly copies of them, and so is a beam's fork.
#include "engine/logit_editor.h"

#include <algorithm>
#include <bit>

namespace tessera {
namespace {

using Tokens = std::span<const int32_t>;

// Pairs of an id and a float's bits.
std::vector<int32_t> bias_words(const GenerationRequest& request, int32_t vocab_size) {
  if (request.logit_bias.empty() && request.embedding_bias.empty()) return {};
  std::vector<float> biases = request.embedding_bias;
  biases.resize(vocab_size);
  for (const auto& [token, bias] : request.logit_bias) biases[token] += bias;
  std::vector<int32_t> words;
  for (int32_t id = 0; id < vocab_size; ++id) {
    if (biases[id] != 0) words.insert(words.end(), {id, std::bit_cast<int32_t>(biases[id])});
  }
  return words;
}

// Calls `visit` with the token that follows each earlier occurrence of the last `length` tokens. Knuth, Morris and
// Pratt's search keeps that linear however much the history repeats itself.
template <class Visit>
void for_each_follower(Tokens history, size_t length, const Visit& visit) {
  if (length >= history.size()) return;
  if (length == 0) {
    std::ranges::for_each(history, visit);
    return;
  }
  const Tokens pattern = history.last(length);
  std::vector<size_t> borders(length + 1);  // the longest proper prefix that ends each prefix
  const auto extend = [&](size_t matched, int32_t token) {
    while (matched > 0 && (matched == length || pattern[matched] != token)) matched = borders[matched];
    return pattern[matched] == token ? matched + 1 : 0;
  };
  for (size_t i = 1; i < length; ++i) borders[i + 1] = extend(borders[i], pattern[i]);
  for (size_t i = 0, matched = 0; i + 1 < history.size(); ++i) {
    matched = extend(matched, history[i]);
    if (matched == length) visit(history[i + 1]);
  }
}

}  // namespace

struct LogitEditor::Rules {
  int32_t vocab_size = 0;
  bool log_softmax = false;
  std::vector<int32_t> bias_words;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::vector<std::vector<int32_t>> bad_words;
  int32_t ngram_size = 0;
  int32_t min_tokens = 0;
  std::vector<int32_t> stop_tokens;
  float top_p = 1;
  float top_p_decay = 1;
  float top_p_min = 0;
  std::optional<int32_t> top_p_reset_id;

  bool reads_history() const { return ngram_size > 0 || !bad_words.empty(); }
};

bool LogitEditor::is_needed(const GenerationRequest& request) {
  return !request.logit_bias.empty() || !request.embedding_bias.empty() || request.repetition_penalty != 1 ||
         request.presence_penalty != 0 || request.frequency_penalty != 0 || !request.bad_words.empty() ||
         request.no_repeat_ngram_size > 0 || request.min_tokens > 0 || request.top_p_decay != 1 ||
         request.beam_width > 1;
}

LogitEditor::LogitEditor(const GenerationRequest& request, int32_t vocab_size) : top_p_(request.top_p) {
  Rules rules{.vocab_size = vocab_size,
              .log_softmax = request.beam_width > 1,
              .bias_words = bias_words(request, vocab_size),
              .repetition_penalty = request.repetition_penalty,
              .presence_penalty = request.presence_penalty,
              .frequency_penalty = request.frequency_penalty,
              .bad_words = request.bad_words,
              .ngram_size = request.no_repeat_ngram_size,
              .min_tokens = request.min_tokens,
              .stop_tokens = request.stop_tokens,
              .top_p = request.top_p,
              .top_p_decay = request.top_p_decay,
              .top_p_min = request.top_p_min,
              .top_p_reset_id = request.top_p_reset_id};
  // As in transformers, an end token alone is never a bad word.
  std::ranges::sort(rules.stop_tokens);
  std::erase_if(rules.bad_words, [&](Tokens word) {
    return word.size() == 1 && std::ranges::binary_search(rules.stop_tokens, word[0]);
  });
  rules_ = std::make_shared<const Rules>(std::move(rules));

  if (rules_->reads_history()) history_ = request.prompt;
  if (rules_->repetition_penalty == 1) return;
  std::vector<int32_t> sorted = request.prompt;
  std::ranges::sort(sorted);
  for (const int32_t id : sorted) {
    if (id < vocab_size) in_history_.add(id, 1);  // the rest are virtual tokens
  }
}

void LogitEditor::add_edits(int32_t row, RowEdits& edits, Tokens drafts) {
  float top_p = top_p_;
  add_row(row, top_p, edits);
  for (const int32_t draft : drafts) {
    count(draft, 1);
    top_p = top_p_after(top_p, draft);
    add_row(++row, top_p, edits);
  }
  for (const int32_t draft : drafts) count(draft, -1);
}

void LogitEditor::accept(int32_t token) {
  count(token, 1);
  top_p_ = top_p_after(top_p_, token);
}

void LogitEditor::Counts::add(int32_t id, int32_t change) {
  const auto place = std::ranges::lower_bound(ids, id);
  const auto count = counts.begin() + (place - ids.begin());
  if (place == ids.end() || *place != id) {
    ids.insert(place, id);
    counts.insert(count, change);
  } else if (*count + change != 0) {
    *count += change;
  } else {
    ids.erase(place);
    counts.erase(count);
  }
}

// A change of 1 appends an output token, and -1 takes one of the last back.
void LogitEditor::count(int32_t token, int32_t change) {
  num_output_ += change;
  if (rules_->reads_history()) history_.resize(std::ssize(history_) + change, token);
  if (rules_->repetition_penalty != 1) in_history_.add(token, change);
  if (rules_->presence_penalty != 0 || rules_->frequency_penalty != 0) in_output_.add(token, change);
}

float LogitEditor::top_p_after(float top_p, int32_t token) const {
  return token == rules_->top_p_reset_id ? rules_->top_p : std::max(top_p * rules_->top_p_decay, rules_->top_p_min);
}

void LogitEditor::add_row(int32_t row, float top_p, RowEdits& edits) {
  const Rules& rules = *rules_;
  std::vector<int32_t>& words = edits.words;
  RowEdit edit{.row = row,
               .first_word = static_cast<int32_t>(words.size()),
               .log_softmax = rules.log_softmax ? 1 : 0,
               .num_biases = static_cast<int32_t>(rules.bias_words.size() / 2),
               .num_repeats = static_cast<int32_t>(in_history_.ids.size()),
               .repetition_penalty = rules.repetition_penalty,
               .num_penalties = static_cast<int32_t>(in_output_.ids.size()),
               .top_p = rules.top_p_decay != 1 ? top_p : -1};
  words.insert(words.end(), rules.bias_words.begin(), rules.bias_words.end());
  words.insert(words.end(), in_history_.ids.begin(), in_history_.ids.end());
  words.resize(edit.first_word + edit.num_words());
  auto pair = words.end() - int64_t{2} * edit.num_penalties;
  for (int32_t i = 0; i < edit.num_penalties; ++i) {
    const float penalty = rules.presence_penalty + rules.frequency_penalty * static_cast<float>(in_output_.counts[i]);
    *pair++ = in_output_.ids[i];
    *pair++ = std::bit_cast<int32_t>(-penalty);
  }
  const int64_t first_ban = std::ssize(words);
  add_bans(words);
  if (std::ssize(words) - first_ban > rules.vocab_size) {
    std::sort(words.begin() + first_ban, words.end());
    words.erase(std::unique(words.begin() + first_ban, words.end()), words.end());
  }
  edit.num_bans = static_cast<int32_t>(std::ssize(words) - first_ban);
  if (edit.num_words() > 0 || rules.log_softmax || edit.top_p >= 0) edits.rows.push_back(edit);
}

void LogitEditor::add_bans(std::vector<int32_t>& words) const {
  const Tokens history = history_;
  for (const Tokens word : rules_->bad_words) {
    const Tokens start = word.first(word.size() - 1);
    if (start.size() <= history.size() && std::ranges::equal(start, history.last(start.size()))) {
      words.push_back(word.back());
    }
  }
  if (rules_->ngram_size > 0) {
    for_each_follower(history, rules_->ngram_size - 1, [&](int32_t token) {
      if (token < rules_->vocab_size) words.push_back(token);
    });
  }
  if (num_output_ < rules_->min_tokens)
    words.insert(words.end(), rules_->stop_tokens.begin(), rules_->stop_tokens.end());
}

}  // namespace tessera
