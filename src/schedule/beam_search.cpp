// Sums and scores are rounded to fp32 at the same points as in transformers, so that near ties fall the same way.
#include "schedule/beam_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <queue>
#include <tuple>

namespace tessera {
namespace {

// The best candidate of a beam that has not been looked at.
struct Offer {
  float rank_score = 0;
  int32_t beam = 0;
  int32_t place = 0;  // among the beam's candidates

  bool operator<(const Offer& other) const {
    return std::tie(rank_score, other.beam) < std::tie(other.rank_score, beam);
  }
};

bool is_banned(const Candidate& candidate) { return candidate.score == std::numeric_limits<float>::lowest(); }

}  // namespace

int64_t candidates_per_beam(const BeamOptions& options) {
  return options.width + std::ssize(options.stop_tokens) + std::ssize(options.stop_sequences);
}

BeamSearch::BeamSearch(BeamOptions options) : options_(std::move(options)), running_(1) {}

std::vector<Continuation> BeamSearch::advance(std::span<const BeamRow> rows) {
  std::priority_queue<Offer> offers;
  const auto offer = [&](int32_t beam, int32_t place) {
    const std::span<const Candidate> candidates = rows[beam].candidates;
    if (place == std::ssize(candidates) || is_banned(candidates[place])) return;
    const float sum = running_[beam].sum + candidates[place].score;
    offers.push({sum - options_.diversity * static_cast<float>(place), beam, place});
  };
  for (int32_t beam = 0; beam < std::ssize(rows); ++beam) offer(beam, 0);
  if (offers.empty() && finished_.empty()) offers.emplace();

  // Only the first `width` candidates may end, and the first `width` that do not end go on.
  ++length_;
  std::vector<Continuation> continuations;
  std::vector<Path> next;
  for (int32_t rank = 0; !offers.empty() && std::ssize(next) < options_.width; ++rank) {
    const auto [rank_score, beam, place] = offers.top();
    offers.pop();
    offer(beam, place + 1);
    const Candidate& candidate = rows[beam].candidates[place];
    const FinishReason finish = finish_after(running_[beam].node, candidate.token);
    if (finish == FinishReason::none) {
      next.push_back(extend(running_[beam], candidate, rows[beam].scores));
      continuations.push_back({beam, candidate.token});
    } else if (rank < options_.width) {
      keep(extend(running_[beam], candidate, rows[beam].scores), finish);
    }
  }
  running_ = std::move(next);
  if (running_.empty() || !can_improve()) return {};
  return continuations;
}

void BeamSearch::cut_short() {
  for (const Path& path : running_) keep(path, FinishReason::cancelled);
  running_.clear();
}

std::vector<Hypothesis> BeamSearch::hypotheses() const {
  std::vector<Hypothesis> all;
  for (const Path& path : finished_) {
    Hypothesis& hypothesis = all.emplace_back(Hypothesis{.sum = path.sum, .score = path.score, .finish = path.finish});
    for (int32_t node = path.node; node >= 0; node = nodes_[node].parent) {
      hypothesis.tokens.push_back(nodes_[node].token);
      if (!node_scores_.empty()) hypothesis.scores.push_back(node_scores_[node]);
    }
    std::ranges::reverse(hypothesis.tokens);
    std::ranges::reverse(hypothesis.scores);
  }
  return all;
}

FinishReason BeamSearch::finish_after(int32_t node, int32_t token) const {
  const auto is_completed = [&](const std::vector<int32_t>& sequence) {
    Node last{node, token};
    for (size_t i = sequence.size(); last.token == sequence[--i]; last = nodes_[last.parent]) {
      if (i == 0 || last.parent < 0) return i == 0;
    }
    return false;
  };
  if (std::ranges::count(options_.stop_tokens, token) > 0 ||
      (length_ >= options_.min_tokens && std::ranges::any_of(options_.stop_sequences, is_completed))) {
    return FinishReason::stop;
  }
  return length_ == options_.max_tokens ? FinishReason::length : FinishReason::none;
}

BeamSearch::Path BeamSearch::extend(const Path& path, const Candidate& candidate, const TokenScores* scores) {
  nodes_.push_back({path.node, candidate.token});
  if (scores != nullptr) node_scores_.emplace_back(*scores).logprob = candidate.logprob;
  return {.node = static_cast<int32_t>(nodes_.size()) - 1, .sum = path.sum + candidate.score};
}

void BeamSearch::keep(Path path, FinishReason finish) {
  path.score = normalized(path.sum, length_);
  path.finish = finish;
  finished_.insert(std::ranges::find_if(finished_, [&](const Path& other) { return other.score < path.score; }), path);
  if (std::ssize(finished_) > options_.width) finished_.pop_back();
}

float BeamSearch::normalized(float sum, int32_t length) const {
  return sum / static_cast<float>(std::pow(length, double{options_.length_penalty}));
}

bool BeamSearch::can_improve() const {
  if (std::ssize(finished_) < options_.width) return true;
  if (options_.early_stopping == EarlyStopping::when_full) return false;
  const bool may_grow = options_.early_stopping == EarlyStopping::never && options_.length_penalty > 0;
  const float best_sum = std::ranges::max(running_, {}, &Path::sum).sum;
  return normalized(best_sum, may_grow ? options_.max_tokens : length_) > finished_.back().score;
}

}  // namespace tessera
