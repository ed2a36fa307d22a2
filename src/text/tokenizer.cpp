// Runs text through the pipeline's stages.
#include "text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "text/detokenizer.h"
#include "text/tokenizer/reader.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

// Keeps positions within a word in 32 bits, however much the text expands.
constexpr size_t max_text_bytes = 64'000'000;

void check_text(std::string_view text) {
  if (text.size() > max_text_bytes) {
    fail("the text is {} bytes, but the tokenizer takes at most {}. Shorten it.", text.size(), max_text_bytes);
  }
  for (size_t at = 0; at < text.size();) {
    const utf8::Scan character = utf8::scan(text.substr(at));
    if (character.kind != utf8::Scan::Kind::whole)
      fail("the text is not valid UTF-8 at byte {}. Convert it to UTF-8.", at);
    at += character.num_bytes;
  }
}

// Appends the added tokens that `matcher` finds, and calls `encode_between(text, opens_input)` for the text around
// them.
template <class EncodeBetween>
void encode_segments(const AddedTokenMatcher& matcher, std::string_view text, bool opens_input,
                     std::vector<int32_t>& ids, EncodeBetween encode_between) {
  for (const AddedTokenMatcher::Segment& segment : matcher.split(text)) {
    if (segment.id) {
      ids.push_back(*segment.id);
    } else {
      encode_between(segment.text, opens_input);
    }
    opens_input = false;
  }
}

}  // namespace

Tokenizer::Tokenizer(std::shared_ptr<const TokenizerPipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer Tokenizer::load(const std::filesystem::path& folder) {
  return Tokenizer(std::make_shared<TokenizerPipeline>(read_tokenizer(folder)));
}

Tokenizer Tokenizer::parse(std::string_view tokenizer_json) {
  return Tokenizer(std::make_shared<TokenizerPipeline>(parse_tokenizer(tokenizer_json)));
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  check_text(text);
  const TokenizerPipeline& pipeline = *pipeline_;
  std::vector<int32_t> ids;
  const auto encode_normalized = [&](std::string_view stretch, bool opens_input) {
    Words words{.text = std::string(stretch), .ends = {stretch.size()}, .opens_input = opens_input};
    for (const PreTokenizerStep& step : pipeline.pre_tokenizer) words = step(words);
    pipeline.model.encode(words, ids);
  };
  const auto encode_raw = [&](std::string_view stretch, bool opens_input) {
    const std::string normalized = normalize(pipeline.normalizer, stretch);
    encode_segments(pipeline.normalized_tokens, normalized, opens_input, ids, encode_normalized);
  };
  if (add_special_tokens) ids = pipeline.frame.before;
  encode_segments(pipeline.raw_tokens, text, true, ids, encode_raw);
  if (add_special_tokens) ids.insert(ids.end(), pipeline.frame.after.begin(), pipeline.frame.after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, {}, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.push(id);
  return text + detokenizer.finish();
}

int32_t Tokenizer::num_ids() const {
  return std::max(pipeline_->model.vocabulary().num_ids(), pipeline_->added_vocabulary.num_ids());
}

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const {
  const std::optional<int32_t> added = pipeline_->added_vocabulary.id_of(token);
  return added ? added : pipeline_->model.vocabulary().id_of(token);
}

std::optional<std::string_view> Tokenizer::token_of(int32_t id) const {
  const auto added = pipeline_->added_tokens.find(id);
  return added != pipeline_->added_tokens.end() ? added->second.content : pipeline_->model.vocabulary().token_of(id);
}

bool Tokenizer::is_special(int32_t id) const {
  const auto added = pipeline_->added_tokens.find(id);
  return added != pipeline_->added_tokens.end() && added->second.special;
}

std::string Tokenizer::bytes_of(int32_t id) const {
  const std::optional<std::string_view> token = token_of(id);
  if (!token) return {};
  std::string bytes(*token);
  for (const DecoderStep& step : pipeline_->decoder.steps) bytes = step(bytes, false);
  return bytes;
}

size_t Tokenizer::max_token_bytes() const {
  // No spelling is shorter than the normalized text that it matches, but an unknown token stands for any character.
  constexpr size_t max_character_bytes = 4;
  size_t bytes = std::max(
      {max_character_bytes, pipeline_->model.vocabulary().max_token_bytes(), pipeline_->max_added_token_bytes});
  for (const NormalizerStep& step : pipeline_->normalizer) bytes = std::min(bytes * step.max_shrink, max_text_bytes);
  return bytes;
}

}  // namespace tessera
