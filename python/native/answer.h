// A request in flight, as Python reads it. No method waits for the engine.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "interpreter.h"
#include "protocol/responder.h"

namespace tessera::python {

// What it takes to read a request's answer. It stays valid when the model has been closed.
struct Reading {
  std::string model_name;
  std::optional<Tokenizer> tokenizer;
  size_t vocab_size = 0;
  std::optional<int32_t> num_logprobs;
  std::optional<int32_t> num_prompt_logprobs;
};

class Answer {
 public:
  Answer(protocol::Answer answer, Reading reading) : answer_(std::move(answer)), reading_(std::move(reading)) {}

  static void bind(nb::module_& module);

 private:
  std::string response();
  nb::tuple take_chunks();
  std::vector<int32_t> prompt_token_ids() const;
  nb::object logprobs(size_t choice, size_t first, size_t count) const;
  nb::object prompt_logprobs();
  nb::list scores_of(std::span<const protocol::TokenReport> reports, size_t num_top) const;
  nb::object view_of(std::span<const float> logits);

  protocol::Answer answer_;
  Reading reading_;
};

}  // namespace tessera::python
