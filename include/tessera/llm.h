// An engine with its tokenizer, chat template and grammars. It answers the JSON requests of `tessera batch`.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/engine.h"

namespace tessera {

// Named as the command line's flags.
struct ChatOptions {
  std::optional<std::filesystem::path> chat_template;  // a file that replaces the checkpoint's template
  std::optional<std::string> tool_format;              // by default, the one that the template shows
};

// One request in flight. It runs whether or not anybody reads it, and may outlive its LLM. Dropping it cancels it.
// One thread at a time may read it.
class Answer {
 public:
  struct Chunks {
    std::vector<std::string> objects;  // each is one line of JSON
    bool is_finished = false;          // no more will come
    std::string error;                 // why, if it failed or was cancelled
  };

  Answer(Answer&& other) noexcept;
  Answer& operator=(Answer&& other) noexcept;
  ~Answer();

  // Whether it is over, waiting at most this long for that.
  bool wait_for(std::chrono::milliseconds timeout) const;

  // Waits, and gives OpenAI's completion or chat completion object. Throws an Error if the request failed or was
  // cancelled.
  std::string response();

  // Waits for the next piece of the first choice's text, which is valid UTF-8; nothing once the answer is over. Throws
  // an Error if the request failed.
  std::optional<std::string> next_text();

  // OpenAI's chunks for all that is new, without waiting.
  Chunks take_chunks();

  // Ends the answer where it stands. Any thread may call it.
  void cancel();

 private:
  friend class LLM;
  struct State;
  explicit Answer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Every method may be called from any thread.
class LLM {
 public:
  // As Engine's. A model without tokenizer.json takes only prompts of token ids.
  explicit LLM(const std::string& model, const EngineOptions& options = {}, const ChatOptions& chat = {});
  // Cancels the answers that are open.
  ~LLM();

  // For requests of token ids, which share steps with the others.
  Engine& engine();

  // `request` is a JSON object with `prompt` or `messages`; its `model`, if it has one, is this one's name or an
  // adapter's. Throws an Error for a bad one.
  //
  // `on_change` is called when the answer is over and, if the request has `stream`, when there are chunks for the first
  // time since `take_chunks`. It runs on any thread, with the answer locked: it must be quick, not throw, and not call
  // an Answer or the LLM. It is not called once the Answer is destroyed.
  [[nodiscard]] Answer submit(std::string_view request, std::function<void()> on_change = {});

  // Both throw an Error if the model has no tokenizer.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true) const;
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens = true) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
