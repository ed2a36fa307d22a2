// Walks a trie from each byte that could open an added token.
#include "text/tokenizer/added_tokens.h"

#include "text/tokenizer/utf8.h"

namespace tessera {

void AddedTokenMatcher::add(const AddedToken& token) {
  if (token.content.empty()) return;
  opens_token_[static_cast<unsigned char>(token.content[0])] = true;
  size_t node = 0;
  for (const unsigned char byte : token.content) {
    const auto [child, is_new] = children_.try_emplace(node << 8 | byte, token_at_node_.size());
    if (is_new) token_at_node_.emplace_back();
    node = child->second;
  }
  if (!token_at_node_[node]) token_at_node_[node] = token;
}

const AddedToken* AddedTokenMatcher::longest_prefix(std::string_view text) const {
  if (!opens_token_[static_cast<unsigned char>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (const unsigned char byte : text) {
    const auto child = children_.find(node << 8 | byte);
    if (child == children_.end()) break;
    node = child->second;
    if (token_at_node_[node]) longest = &*token_at_node_[node];
  }
  return longest;
}

bool AddedTokenMatcher::stands_alone(std::string_view text, size_t begin, size_t end) const {
  return (begin == 0 || !word_character_.occurs_in(utf8::last_character(text.substr(0, begin)))) &&
         (end == text.size() || !word_character_.occurs_in(utf8::first_character(text.substr(end))));
}

std::vector<AddedTokenMatcher::Segment> AddedTokenMatcher::split(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  size_t spaces_end = 0;  // of the last run stripped, so that no run is scanned twice
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    const size_t begin = at;
    at += token->content.size();
    if (token->single_word && !stands_alone(text, begin, at)) continue;

    std::string_view before = begin > done ? text.substr(done, begin - done) : "";
    if (token->lstrip) before = utf8::without_trailing_spaces(before);
    if (!before.empty()) segments.push_back({.text = before});
    segments.push_back({.id = token->id});
    // As in `tokenizers`, the search goes on inside the spaces that a token strips.
    if (token->rstrip && at > spaces_end)
      spaces_end = text.size() - utf8::without_leading_spaces(text.substr(at)).size();
    done = token->rstrip ? spaces_end : at;
  }
  if (done < text.size()) segments.push_back({.text = text.substr(done)});
  return segments;
}

}  // namespace tessera
