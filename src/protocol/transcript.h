// Builds one request's completion from the engine's events. It has no thread, lock or engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "protocol/completion.h"
#include "protocol/prompter.h"
#include "tessera/events.h"
#include "text/detokenizer.h"
#include "text/reply_parser.h"
#include "text/stop_strings.h"

namespace tessera::protocol {

class Transcript {
 public:
  // Without a tokenizer, the text is the ids with spaces between them.
  Transcript(const Request& request, std::vector<Prompt> prompts, const std::optional<Tokenizer>& tokenizer,
             ReplySyntax syntax, std::vector<int32_t> stop_tokens);

  // `index` counts the choices of all the prompts. Events after a choice's end, such as the tokens that follow a stop
  // string, change nothing. A choice that fails or is cancelled ends them all.
  void add(size_t index, const Event& event);
  // Ends the choices that are open where they stand.
  void cancel();

  bool finished() const { return num_finished_ == finished_.size(); }
  bool finished(size_t index) const { return finished_[index]; }
  // By a failure or a cancellation.
  bool is_cut_short() const { return is_cut_short_; }
  const Completion& completion() const { return completion_; }
  // Empty unless the request failed.
  const std::string& error() const { return error_; }

 private:
  // A prompt as `echo` prints it.
  struct Echo {
    std::string text;
    std::vector<size_t> offsets;  // of each token, in characters
  };

  // Only a choice that is running has one, so many that wait cost little.
  struct Decoding {
    std::optional<Detokenizer> detokenizer;
    StopStrings stops;
    ReplyParser parser;
    size_t num_characters = 0;
  };

  Echo echo_of(const Prompt& prompt) const;
  void begin(size_t index, const Event& event);
  void add_token(size_t index, const Event& event);
  std::string decode(Decoding& decoding, int32_t token) const;
  void end(size_t index, FinishReason reason);

  std::optional<Tokenizer> tokenizer_;
  std::shared_ptr<const ReplySyntax> syntax_;
  std::vector<int32_t> marker_ids_;  // special tokens that the parser must see
  std::vector<std::string> stops_;
  std::vector<int32_t> stop_tokens_;
  bool stands_alone_;
  size_t choices_per_prompt_;
  std::vector<Echo> echoes_;  // for each prompt, if it was asked for
  std::vector<std::unique_ptr<Decoding>> decodings_;
  std::vector<bool> finished_;
  size_t num_finished_ = 0;
  bool is_cut_short_ = false;
  Completion completion_;
  std::string error_;
};

}  // namespace tessera::protocol
