// The public face of the classes that serve the command line and the server.
#include "tessera/llm.h"

#include <utility>

#include "base/format.h"
#include "protocol/text_model.h"

namespace tessera {

struct Answer::State {
  protocol::Answer answer;
  std::string model_name;
};

Answer::Answer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Answer::Answer(Answer&& other) noexcept = default;
Answer& Answer::operator=(Answer&& other) noexcept = default;
Answer::~Answer() = default;

bool Answer::wait_for(std::chrono::milliseconds timeout) const { return state_->answer.wait_for(timeout); }

std::string Answer::response() { return state_->answer.response(state_->model_name); }

std::optional<std::string> Answer::next_text() { return state_->answer.next(); }

Answer::Chunks Answer::take_chunks() {
  protocol::Chunks chunks = state_->answer.take_chunks(state_->model_name);
  return {.objects = std::move(chunks.objects),
          .is_finished = chunks.finished,
          .error = chunks.failure ? chunks.failure->message : ""};
}

void Answer::cancel() { state_->answer.cancel(); }

struct LLM::State {
  State(const std::string& name, const EngineOptions& options, const ChatOptions& chat)
      : model(name, options, chat.chat_template,
              chat.tool_format ? std::optional(tool_format_named(*chat.tool_format)) : std::nullopt),
        responder(model.load()) {}

  const Tokenizer& tokenizer() const {
    const std::optional<Tokenizer>& tokenizer = model.prompter().tokenizer();
    if (!tokenizer) fail("{} has no tokenizer.json. Add one to its folder, or work with token ids.", model.name());
    return *tokenizer;
  }

  protocol::TextModel model;
  const protocol::Responder& responder;
};

LLM::LLM(const std::string& model, const EngineOptions& options, const ChatOptions& chat)
    : state_(std::make_unique<State>(model, options, chat)) {}

LLM::~LLM() = default;

Engine& LLM::engine() { return state_->model.engine(); }

Answer LLM::submit(std::string_view request, std::function<void()> on_change) {
  const protocol::Responder& responder = state_->responder;
  const std::string& name = state_->model.name();
  protocol::Request parsed = protocol::parse_request(request, "the request", protocol::Route::library);
  if (parsed.model) responder.check_model(*parsed.model, name);
  protocol::Answer answer = responder.submit(responder.prepare(std::move(parsed)), {.on_change = std::move(on_change)});
  return Answer(std::make_unique<Answer::State>(Answer::State{std::move(answer), name}));
}

std::vector<int32_t> LLM::encode(std::string_view text, bool add_special_tokens) const {
  return state_->tokenizer().encode(text, add_special_tokens);
}

std::string LLM::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  return state_->tokenizer().decode(ids, skip_special_tokens);
}

}  // namespace tessera
