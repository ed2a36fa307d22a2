// Detokenizes each choice, ends it at its first stop, and parses its reply.
#include "protocol/transcript.h"

#include <algorithm>
#include <span>
#include <utility>

#include "protocol/failure.h"

namespace tessera::protocol {
namespace {

size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::string as_number(int32_t token, bool is_first) { return format_text("{}{}", is_first ? "" : " ", token); }

TokenReport report_of(int32_t token, const TokenScores& scores, size_t text_offset) {
  return {token, scores.logprob, {scores.top, scores.top + scores.num_top}, text_offset};
}

}  // namespace

Transcript::Transcript(const Request& request, std::vector<Prompt> prompts, const std::optional<Tokenizer>& tokenizer,
                       ReplySyntax syntax, std::vector<int32_t> stop_tokens)
    : tokenizer_(tokenizer),
      syntax_(std::make_shared<const ReplySyntax>(std::move(syntax))),
      stops_(request.options.stop),
      stop_tokens_(std::move(stop_tokens)),
      stands_alone_(request.chat() != nullptr && !request.format),
      choices_per_prompt_(request.options.n),
      decodings_(prompts.size() * choices_per_prompt_),
      finished_(decodings_.size()) {
  if (!tokenizer_ && !stops_.empty()) {
    refuse("stop", "stop strings need a tokenizer, and the model has no tokenizer.json. Use stop_token_ids.");
  }
  for (const std::string_view marker : syntax_->markers()) {
    const std::optional<int32_t> id = tokenizer_ ? tokenizer_->id_of(marker) : std::nullopt;
    if (id && tokenizer_->is_special(*id)) marker_ids_.push_back(*id);
  }
  completion_.choices.resize(decodings_.size());
  completion_.warning = prompts.front().warning;
  for (Prompt& prompt : prompts) {
    if (request.options.echo) echoes_.push_back(echo_of(prompt));
    completion_.prompts.push_back(std::move(prompt.token_ids));
  }
}

// A text is repeated as it was sent, without the tokens that the tokenizer put before it.
Transcript::Echo Transcript::echo_of(const Prompt& prompt) const {
  Echo echo;
  std::optional<Detokenizer> detokenizer;
  if (tokenizer_) detokenizer.emplace(*tokenizer_, std::span<const int32_t>(), false);
  const size_t limit = prompt.text.empty() ? SIZE_MAX : count_characters(prompt.text);
  size_t num_characters = 0;
  for (const int32_t id : prompt.token_ids) {
    echo.offsets.push_back(std::min(num_characters, limit));
    const bool was_added = num_characters == 0 && !prompt.text.empty() && tokenizer_->is_special(id) &&
                           !prompt.text.starts_with(*tokenizer_->token_of(id));
    if (was_added) continue;
    const std::string piece = detokenizer ? detokenizer->push(id) : as_number(id, num_characters == 0);
    num_characters += count_characters(piece);
    echo.text += piece;
  }
  if (!prompt.text.empty()) echo.text = prompt.text;
  return echo;
}

void Transcript::add(size_t index, const Event& event) {
  if (finished_[index]) return;
  if (event.finish == FinishReason::error || event.finish == FinishReason::cancelled) {
    error_ = event.error;
    return cancel();
  }
  if (!decodings_[index]) begin(index, event);
  if (event.token) add_token(index, event);
  completion_.choices[index].beam_score = event.beam_score;
  const Decoding& decoding = *decodings_[index];
  if (decoding.stops.stopped() || decoding.parser.done()) {
    end(index, FinishReason::stop);
  } else if (event.finish != FinishReason::none) {
    end(index, event.finish);
  }
}

void Transcript::cancel() {
  is_cut_short_ = is_cut_short_ || !finished();
  for (size_t i = 0; i < finished_.size(); ++i) {
    if (!finished_[i]) end(i, FinishReason::cancelled);
  }
}

void Transcript::begin(size_t index, const Event& event) {
  const size_t prompt_index = index / choices_per_prompt_;
  const std::vector<int32_t>& prompt = completion_.prompts[prompt_index];
  const Echo* echo = echoes_.empty() ? nullptr : &echoes_[prompt_index];
  Choice& choice = completion_.choices[index];
  decodings_[index] =
      std::make_unique<Decoding>(Decoding{.stops = StopStrings(stops_), .parser = ReplyParser(syntax_)});
  Decoding& decoding = *decodings_[index];
  // A chat's answer stands alone, so some decoders drop its first space. A completion continues its prompt, and a reply
  // held to a format must keep every byte that the grammar saw.
  if (tokenizer_) decoding.detokenizer.emplace(*tokenizer_, stands_alone_ ? std::span<const int32_t>() : prompt);
  if (index % choices_per_prompt_ == 0) completion_.num_cached_tokens += event.num_cached_tokens;
  if (echo != nullptr) {
    choice.reply.content = echo->text;
    decoding.num_characters = count_characters(echo->text);
  }
  choice.prompt_logits = event.context_logits;
  if (!event.prompt_scores) return;
  choice.prompt_logprobs.push_back({.id = prompt.front()});
  for (size_t i = 1; i < prompt.size(); ++i) {
    choice.prompt_logprobs.push_back(report_of(prompt[i], (*event.prompt_scores)[i - 1], echo ? echo->offsets[i] : 0));
  }
}

void Transcript::add_token(size_t index, const Event& event) {
  Choice& choice = completion_.choices[index];
  Decoding& decoding = *decodings_[index];
  choice.token_ids.push_back(*event.token);
  choice.logits.insert(choice.logits.end(), event.logits.begin(), event.logits.end());
  if (event.scores) choice.logprobs.push_back(report_of(*event.token, *event.scores, decoding.num_characters));
  // A grammar may also stop a choice, with a token that is part of its text.
  if (event.finish == FinishReason::stop && std::ranges::count(stop_tokens_, *event.token) > 0) return;
  const std::string text = decode(decoding, *event.token);
  decoding.num_characters += count_characters(text);
  decoding.parser.push(decoding.stops.push(text), choice.reply);
}

std::string Transcript::decode(Decoding& decoding, int32_t token) const {
  if (!decoding.detokenizer) return as_number(token, decoding.num_characters == 0);
  if (std::ranges::find(marker_ids_, token) == marker_ids_.end()) return decoding.detokenizer->push(token);
  return decoding.detokenizer->finish().append(*tokenizer_->token_of(token));
}

void Transcript::end(size_t index, FinishReason reason) {
  finished_[index] = true;
  ++num_finished_;
  const std::unique_ptr<Decoding> decoding = std::move(decodings_[index]);
  if (!decoding) return;
  Choice& choice = completion_.choices[index];
  StopStrings& stops = decoding->stops;
  if (decoding->detokenizer) decoding->parser.push(stops.push(decoding->detokenizer->finish()), choice.reply);
  decoding->parser.push(stops.finish(), choice.reply);
  decoding->parser.finish(choice.reply);
  if (reason == FinishReason::stop || stops.stopped()) {
    choice.finish_reason = choice.reply.tool_calls.empty() ? "stop" : "tool_calls";
  } else if (reason == FinishReason::length) {
    choice.finish_reason = "length";
  }
}

}  // namespace tessera::protocol
