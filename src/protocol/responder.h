// Runs requests on an engine, and turns the tokens that come back into text.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "checkpoint/generation_config.h"
#include "engine/engine.h"
#include "protocol/prompter.h"
#include "protocol/request.h"
#include "protocol/response.h"

namespace tessera::protocol {

// One request in flight. It runs, and meets its stop strings, whether or not anybody reads it. Dropping it cancels it.
class Answer {
 public:
  Answer(Answer&&) noexcept;
  Answer& operator=(Answer&&) noexcept;
  ~Answer();

  // Waits for the next piece of text, which is valid UTF-8; nothing once the answer is over. Throws Error if the
  // request failed.
  std::optional<std::string> next();

  // Whether wait() would return at once.
  bool finished() const;

  // Waits for the whole answer, whatever next() has returned. Throws Error if the request failed.
  const Completion& wait();

  // Ends the answer where it stands. Any thread may call it, but not a signal handler.
  void cancel();

 private:
  friend class Responder;
  struct State;

  explicit Answer(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

class Responder {
 public:
  // The engine must outlive this, and every answer.
  Responder(Engine& engine, Prompter prompter, GenerationConfig defaults);

  const Prompter& prompter() const { return prompter_; }

  // Returns once the request is queued. Throws Error for a bad one.
  Answer start(const Request& request) const;

 private:
  Engine& engine_;
  Prompter prompter_;
  GenerationConfig defaults_;
};

}  // namespace tessera::protocol
