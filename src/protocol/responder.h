// Runs requests on an engine, and turns the tokens that come back into text.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/generation_config.h"
#include "engine/engine.h"
#include "protocol/prompter.h"
#include "protocol/request.h"
#include "protocol/response.h"

namespace tessera::protocol {

// What the engine is asked: the options, then the checkpoint's defaults, then OpenAI's.
GenerationRequest generation_request(std::vector<int32_t> prompt, const Options& options,
                                     const GenerationConfig& defaults);

// One request in flight. It runs, and meets its stop strings, whether or not anybody reads it. Dropping it cancels it.
class Answer {
 public:
  // Waits for the next piece of text, which is valid UTF-8; nothing once the answer is over. Throws Error if the
  // request failed.
  std::optional<std::string> next();

  // Waits for the whole answer, whatever next() has returned. Throws Error if the request failed.
  const Completion& wait();

  // Ends the answer where it stands. Any thread may call it, but not a signal handler.
  void cancel();

 private:
  friend class Responder;
  struct State;

  struct Canceller {
    std::shared_ptr<State> owner;
    void operator()(State* state) const;
  };

  explicit Answer(const std::shared_ptr<State>& state) : state_(state.get(), Canceller{state}) {}

  std::unique_ptr<State, Canceller> state_;
  size_t num_bytes_read_ = 0;
};

// Any number of threads may use one at once. A thread of its own decodes the tokens of all its answers.
class Responder {
 public:
  // The engine must outlive this, and every answer.
  Responder(Engine& engine, Prompter prompter, GenerationConfig defaults);
  // Cancels the answers that are still open.
  ~Responder();

  const Prompter& prompter() const { return prompter_; }

  // Returns once the request is queued. Throws Error for a bad one.
  Answer start(const Request& request) const;

 private:
  class Dispatcher;

  Engine& engine_;
  Prompter prompter_;
  GenerationConfig defaults_;
  std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace tessera::protocol
