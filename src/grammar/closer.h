// Brings a reply to the end of its grammar before its tokens run out.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

namespace xgrammar {
class Grammar;
}

namespace tessera::grammar {

// No character holds this byte, so only a rule that names a special token can match it.
inline constexpr std::string_view special_spelling = "\xFF";

// A model's tokens as a grammar sees them. End tokens are spelled with nothing.
class Spellings {
 public:
  Spellings(std::vector<std::string> by_id, bool has_end_tokens);
  Spellings(const Spellings&) = delete;
  Spellings& operator=(const Spellings&) = delete;

  const std::vector<std::string>& by_id() const { return by_id_; }
  // A bit for each token that can lead out of a string.
  std::span<const uint32_t> leavers() const { return leavers_; }

  // The longest token that opens `text`, or else its first byte.
  std::string_view first_token(std::string_view text) const;
  // How many of those spell `text` and then end the reply.
  int64_t num_tokens_to_end(std::string_view text) const;

 private:
  std::vector<std::string> by_id_;
  bool has_end_tokens_;
  std::unordered_set<std::string_view> known_;
  std::vector<uint32_t> leavers_;
};

// As in a Grammar, but a special token is `special_spelling`.
struct ReasoningMarks {
  std::string start;
  std::string end;
};

// Follows one reply, and always knows the shortest text that would complete it.
class Closer {
 public:
  // At the start of a reply. This is the slow part, which copies share.
  Closer(const xgrammar::Grammar& compiled, std::shared_ptr<const Spellings> spellings, ReasoningMarks marks);
  Closer(const Closer& other);
  Closer& operator=(const Closer&) = delete;
  ~Closer();

  // The grammar must allow the token.
  void accept(int32_t token);
  void rollback(int32_t num_tokens);

  // Takes out of the grammar's mask the tokens after which the reply could not end within `num_tokens_left`, the next
  // one included. Takes out nothing if it cannot end in time whatever comes, nor while it reasons: an answer forced on
  // it then would hold only values that the model never chose.
  void narrow(std::span<uint32_t> mask, int64_t num_tokens_left);

 private:
  class Parser;

  bool is_reasoning() const;

  std::shared_ptr<const Spellings> spellings_;
  std::unique_ptr<Parser> parser_;
  ReasoningMarks marks_;
  std::string text_;
  std::vector<int32_t> num_rows_;  // that each token added to the parser, and bytes to the text
};

}  // namespace tessera::grammar
