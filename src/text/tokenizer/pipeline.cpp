// Gives added tokens their ids and puts them in the matchers.
#include "text/tokenizer/pipeline.h"

#include <algorithm>

namespace tessera {

void TokenizerPipeline::add_tokens(const std::vector<AddedToken>& tokens) {
  std::vector<int32_t> ids;  // in order of first appearance
  // As in `tokenizers`, new tokens are numbered in order, whatever ids the file states for them.
  int32_t next_id = model.vocabulary().num_tokens();
  for (AddedToken token : tokens) {
    if (token.content.empty()) continue;
    if (const auto earlier = added_vocabulary.id_of(token.content)) {
      token.id = *earlier;
      token.special |= added_tokens.at(token.id).special;
    } else {
      while (model.vocabulary().token_of(next_id)) ++next_id;  // only a vocabulary with gaps reaches this far
      token.id = model.vocabulary().id_of(token.content).value_or(next_id);
      next_id = std::max(next_id, token.id + 1);
      added_vocabulary.add(token.content, token.id);
      ids.push_back(token.id);
    }
    if (token.normalized) token.content = normalize(normalizer, token.content);
    added_tokens[token.id] = token;
  }
  for (const int32_t id : ids) {
    const AddedToken& token = added_tokens.at(id);
    (token.normalized ? normalized_tokens : raw_tokens).add(token);
    max_added_token_bytes = std::max(max_added_token_bytes, token.content.size());
  }
}

}  // namespace tessera
