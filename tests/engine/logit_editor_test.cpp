// The editor's incremental state, against each rule worked out afresh from the whole history.
#include "engine/logit_editor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "cpu/cpu_backend.h"

namespace tessera {
namespace {

using Tokens = std::vector<int32_t>;

constexpr int32_t vocab_size = 8;

// A row of logits, followed by its top_p.
using Row = std::vector<float>;

Row raw_row(float top_p) { return {1.5f, -2, 0.25f, 3, -0.5f, 0, 2, -1, top_p}; }

Row by_the_rules(const GenerationRequest& request, const Tokens& output) {
  Tokens history = request.prompt;
  history.insert(history.end(), output.begin(), output.end());
  Row row = raw_row(request.top_p);
  for (int32_t id = 0; id < vocab_size; ++id) {
    float bias = request.embedding_bias.empty() ? 0 : request.embedding_bias[id];
    for (const TokenBias& each : request.logit_bias) bias += each.token == id ? each.bias : 0;
    float& x = row[id];
    x += bias;
    if (std::ranges::count(history, id) > 0)
      x = x < 0 ? x * request.repetition_penalty : x / request.repetition_penalty;
    const auto count = static_cast<float>(std::ranges::count(output, id));
    if (count > 0) x -= request.presence_penalty + request.frequency_penalty * count;

    Tokens longer = history;
    longer.push_back(id);
    const bool stops = std::ranges::count(request.stop_tokens, id) > 0;
    for (const Tokens& word : request.bad_words) {
      if (word.size() > longer.size() || (stops && word.size() == 1)) continue;
      if (std::equal(word.rbegin(), word.rend(), longer.rbegin())) x = banned_logit;
    }
    if (const size_t n = request.no_repeat_ngram_size; n > 0 && n <= longer.size()) {
      if (!std::ranges::search(history, std::span(longer).last(n)).empty()) x = banned_logit;
    }
    if (stops && std::ssize(output) < request.min_tokens) x = banned_logit;
  }
  for (const int32_t token : output) {
    const float decayed = std::max(row.back() * request.top_p_decay, request.top_p_min);
    row.back() = token == request.top_p_reset_id ? request.top_p : decayed;
  }
  return row;
}

std::vector<Row> edited_rows(Backend& backend, LogitEditor& editor, const Tokens& drafts, float top_p = 1) {
  RowEdits edits;
  editor.add_edits(0, edits, drafts);
  std::vector<Row> rows(drafts.size() + 1, raw_row(top_p));
  for (RowEdit edit : edits.rows) {
    EXPECT_LE(edit.num_words(), max_edit_words(vocab_size));
    Row& row = rows.at(std::exchange(edit.row, 0));
    SampleRow sample{.top_p = top_p};
    backend.edit_logits({{row.data(), DType::fp32, 1, vocab_size, vocab_size}, &edit, 1, edits.words.data(), &sample});
    row.back() = sample.top_p;
  }
  return rows;
}

TEST(LogitEditor, FollowsEveryRuleThroughDraftsAndForks) {
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  for (uint32_t seed = 0; seed < 300; ++seed) {
    uint32_t counter = 0;
    const auto below = [&](int32_t bound) { return static_cast<int32_t>(random_bits(seed, 0, counter++) % bound); };
    const int32_t num_used_ids = 2 + below(vocab_size - 1);  // few make the history repeat itself
    const auto some_tokens = [&](int32_t count) {
      Tokens tokens(count);
      for (int32_t& token : tokens) token = below(num_used_ids);
      return tokens;
    };
    GenerationRequest request{.prompt = some_tokens(1 + below(80)), .top_p = 0.9f, .stop_tokens = {5, 1}};
    if (below(2) == 0) request.prompt[0] = vocab_size + 3;  // a virtual token
    if (below(2) == 0) request.logit_bias = {{1, 3}, {3, -4}, {1, 0.5f}};
    if (below(2) == 0) request.embedding_bias = {0, 1, -1, 0, 2, 0, -3, 0.5f};
    if (below(2) == 0) request.repetition_penalty = 1.3f;
    if (below(2) == 0) request.presence_penalty = 0.5f;
    if (below(2) == 0) request.frequency_penalty = -0.25f;
    if (below(2) == 0) request.bad_words = {some_tokens(1), some_tokens(2), some_tokens(4)};
    if (below(2) == 0) request.no_repeat_ngram_size = 1 + below(7);
    if (below(2) == 0) request.min_tokens = below(8);
    if (below(2) == 0) request.top_p_decay = 0.7f;
    request.top_p_min = 0.3f;
    request.top_p_reset_id = 0;

    LogitEditor editor(request, vocab_size);
    for (Tokens output; output.size() < 12;) {
      const Tokens drafts = some_tokens(below(4));
      const std::vector<Row> rows = edited_rows(*backend, editor, drafts, request.top_p);
      Tokens guessed = output;
      for (size_t i = 0; i < rows.size(); ++i) {
        ASSERT_EQ(rows[i], by_the_rules(request, guessed)) << "seed " << seed;
        ASSERT_TRUE(LogitEditor::is_needed(request) || rows[i] == raw_row(request.top_p));
        if (i < drafts.size()) guessed.push_back(drafts[i]);
      }
      const LogitEditor fork = editor;
      editor.accept(below(vocab_size));
      editor = fork;
      editor.accept(output.emplace_back(below(num_used_ids)));
    }
  }
}

}  // namespace
}  // namespace tessera
