// Runs requests on an engine, and turns the tokens that come back into responses.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/generation_config.h"
#include "engine/engine.h"
#include "protocol/failure.h"
#include "protocol/prompter.h"
#include "protocol/request.h"
#include "protocol/response.h"

namespace tessera::grammar {
class Compiler;
}

namespace tessera::protocol {

// Either may be empty. They are called on the responder's thread, or on one that reads or cancels, so they must be
// quick, and must not call the answer or the responder. Neither is called once the Answer has been destroyed.
struct Listener {
  // The answer is over or, if the request asked for a stream, has grown for the first time since take_chunks().
  std::function<void()> on_change;
  // A choice got a token, this long after its previous one or, for its first, after Responder::prepare began.
  std::function<void(bool is_first, std::chrono::steady_clock::duration wait)> on_token;
};

struct Chunks {
  std::vector<std::string> objects;  // each is one line of JSON, the data of one server-sent event
  bool finished = false;             // no more will come
  std::optional<Failure> failure;    // why it finished, if it failed or was cancelled; it follows the objects
};

// One request in flight. It runs, and meets its stop strings, whether or not anybody reads it. Dropping it cancels it.
// One thread at a time may read it.
class Answer {
 public:
  bool finished() const;
  // The same, waiting at most this long for it.
  bool wait_for(std::chrono::milliseconds timeout) const;

  // OpenAI's chunks for all that is new, without waiting. Nothing queues for a slow reader: its chunks are longer.
  // A long backlog of log-probabilities comes in parts, with a call of on_change after each.
  // `model_name` stands in for a request without `model`.
  Chunks take_chunks(std::string_view model_name);

  // Waits until finished(), and gives OpenAI's response. Throws RequestError if the request failed or was cancelled.
  std::string response(std::string_view model_name);

  // Waits for the next piece of the first choice's text, which is valid UTF-8; nothing once the answer is over. Throws
  // RequestError if the request failed.
  std::optional<std::string> next();

  // Waits for the whole answer, whatever has been read. Throws RequestError if the request failed.
  const Completion& wait();

  // Shows `read` what there is so far, without waiting. Like a Listener, it must be quick.
  void inspect(const std::function<void(const Completion&)>& read) const;

  // Ends the answer where it stands. Any thread may call it, but not a signal handler.
  void cancel();

 private:
  friend class Responder;
  friend class PreparedRequest;
  struct State;

  struct Canceller {
    std::shared_ptr<State> owner;
    void operator()(State* state) const;
  };

  explicit Answer(const std::shared_ptr<State>& state) : state_(state.get(), Canceller{state}) {}

  std::unique_ptr<State, Canceller> state_;
  size_t num_bytes_read_ = 0;
};

// A request that has passed every check, and has not started.
class PreparedRequest {
 public:
  // The sequences that it will add to the engine's queue: its prompts times n, or times its beams.
  int32_t num_sequences() const;

 private:
  friend class Responder;

  std::shared_ptr<Answer::State> state_;
  std::vector<GenerationRequest> generations_;
};

// Any number of threads may use one at once. A thread of its own decodes the tokens of all its answers.
class Responder {
 public:
  // The engine must outlive this; answers may outlive both. `adapters` are the names of its adapters.
  Responder(Engine& engine, Prompter prompter, GenerationConfig defaults, std::vector<std::string> adapters = {});
  // Cancels the answers that are still open.
  ~Responder();

  const Prompter& prompter() const { return prompter_; }
  const std::vector<std::string>& adapters() const { return adapters_; }

  // Throws RequestError, with status 404, unless `name` is `base_name` or an adapter's.
  void check_model(std::string_view name, std::string_view base_name) const;

  // The slow part: renders, tokenizes and compiles a grammar. Throws Error for a bad request; see failure_of.
  PreparedRequest prepare(Request request) const;

  // Quick: returns once the request is queued. Throws RequestError if the device has failed.
  Answer submit(PreparedRequest prepared, Listener listener = {}) const;
  // All or none, with a listener for each. They reach the scheduler together, so the same batch runs the same steps.
  std::vector<Answer> submit(std::vector<PreparedRequest> batch, std::vector<Listener> listeners) const;

  Answer start(Request request) const { return submit(prepare(std::move(request))); }

 private:
  class Dispatcher;

  void validate(const GenerationRequest& generation, bool is_chat) const;

  Engine& engine_;
  Prompter prompter_;
  GenerationConfig defaults_;
  std::vector<std::string> adapters_;
  std::unique_ptr<grammar::Compiler> compiler_;  // null without a tokenizer
  std::unique_ptr<Dispatcher> dispatcher_;
};

}  // namespace tessera::protocol
