// Builds one request's completion from the engine's events. It has no thread, lock or engine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/event_queue.h"
#include "protocol/response.h"
#include "text/detokenizer.h"
#include "text/stop_strings.h"

namespace tessera::protocol {

class Transcript {
 public:
  // Without a tokenizer, the text is the ids with spaces between them.
  Transcript(const Request& request, Prompt prompt, const std::optional<Tokenizer>& tokenizer);

  // Events after the end, such as the tokens that follow a stop string, change nothing.
  void add(const Event& event);

  bool finished() const { return finished_; }
  // Its text only ever grows.
  const Completion& completion() const { return completion_; }
  // Empty unless the request failed.
  const std::string& error() const { return error_; }

 private:
  std::string decode(int32_t token);

  std::optional<Detokenizer> detokenizer_;
  StopStrings stops_;
  Completion completion_;
  std::string error_;
  bool finished_ = false;
};

}  // namespace tessera::protocol
