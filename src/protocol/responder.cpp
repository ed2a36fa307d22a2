// Prepares and submits requests, and routes the engine's events to their answers.
#include "protocol/responder.h"

#include <algorithm>
#include <condition_variable>
#include <iterator>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <utility>

#include "engine/timeout.h"
#include "grammar/compiler.h"
#include "model/spec.h"
#include "protocol/generation.h"
#include "protocol/transcript.h"

namespace tessera::protocol {
namespace {

using Clock = std::chrono::steady_clock;

// Of prompts' tokens and their alternatives. Each choice repeats its prompt's, at no cost to the one who asks.
constexpr size_t max_repeated_tokens = size_t{1} << 22;

void check_repetition(const Request& request, const std::vector<GenerationRequest>& generations) {
  size_t count = 0;
  for (const GenerationRequest& generation : generations) {
    const bool is_repeated =
        request.options.echo || generation.prompt_logprobs || (request.return_token_ids && generations.size() > 1);
    if (!is_repeated) return;
    count += generation.prompt.size() * generation.num_choices * (1 + generation.prompt_logprobs.value_or(0));
  }
  if (count > max_repeated_tokens) {
    fail("the response would list {} tokens and alternatives of the prompts, but may list at most {}. Ask for fewer.",
         count, max_repeated_tokens);
  }
}

}  // namespace

struct Answer::State {
  State(Engine& engine, Request given, std::optional<Tokenizer> given_tokenizer, Transcript empty,
        Clock::time_point began_at)
      : engine(engine),
        request(std::move(given)),
        tokenizer(std::move(given_tokenizer)),
        transcript(std::move(empty)),
        writer(request, tokenizer),
        waiting_since(transcript.completion().choices.size(), began_at) {}

  void add(size_t prompt_index, const Event& event) {
    const std::scoped_lock lock(mutex);
    const size_t index = prompt_index * request.options.n + event.choice;
    if (transcript.finished(index)) return;
    if (event.token && listener.on_token) {
      listener.on_token(transcript.completion().choices[index].token_ids.empty(),
                        event.time - std::exchange(waiting_since[index], event.time));
    }
    constraint_failed = constraint_failed || event.constraint_failed;
    transcript.add(index, event);
    // After a stop string or its one tool call, it is still running.
    if (transcript.finished(index) && event.finish == FinishReason::none) engine.cancel(event.request, event.choice);
    announce();
  }

  void cancel() {
    const std::scoped_lock lock(mutex);
    if (transcript.finished()) return;
    transcript.cancel();
    announce();
  }

  void announce() {
    if (transcript.is_cut_short()) {
      for (const RequestId id : ids) engine.cancel(id);
    }
    changed.notify_all();
    const bool has_news = transcript.finished() || (request.stream && !std::exchange(is_announced, true));
    if (has_news && listener.on_change) listener.on_change();
  }

  std::optional<Failure> failure() const {
    if (!transcript.is_cut_short()) return {};
    if (constraint_failed) {
      // Without a grammar, it is a beam search whose bans left too few hypotheses.
      const bool has_tools = request.chat() != nullptr && request.chat()->tools && !(request.options.beam_width > 1);
      return Failure{.message = transcript.error(),
                     .param = request.format ? request.format->field
                              : has_tools    ? "tools"
                                             : "n"};
    }
    if (!transcript.error().empty()) return server_failure(transcript.error());
    return Failure{.message = "the request was cancelled before it finished.", .status = 503, .type = "server_error"};
  }

  void throw_if_failed() const {
    if (!transcript.error().empty()) throw RequestError(*failure());
  }

  Engine& engine;
  const Request request;
  const std::optional<Tokenizer> tokenizer;
  std::vector<RequestId> ids;  // one for each prompt, set before the first event

  std::mutex mutex;  // guards the rest; a finished transcript no longer changes
  std::condition_variable changed;
  Transcript transcript;
  ResponseWriter writer;
  Listener listener;
  std::vector<Clock::time_point> waiting_since;  // for each choice
  bool is_announced = false;
  bool constraint_failed = false;
};

bool Answer::finished() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->transcript.finished();
}

bool Answer::wait_for(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, within_clock(timeout), [&] { return state_->transcript.finished(); });
}

Chunks Answer::take_chunks(std::string_view model_name) {
  const std::scoped_lock lock(state_->mutex);
  Chunks chunks{.objects = state_->writer.chunks(state_->transcript.completion(), model_name)};
  state_->is_announced = state_->writer.is_behind();
  if (state_->writer.is_behind()) {
    if (state_->listener.on_change) state_->listener.on_change();
  } else {
    chunks.finished = state_->transcript.finished();
    chunks.failure = state_->failure();
  }
  return chunks;
}

std::string Answer::response(std::string_view model_name) {
  const Completion& completion = wait();
  if (const std::optional<Failure> failure = state_->failure()) throw RequestError(*failure);
  return state_->writer.whole(completion, model_name);
}

std::optional<std::string> Answer::next() {
  std::unique_lock lock(state_->mutex);
  const std::string& text = state_->transcript.completion().choices.front().reply.content;
  state_->changed.wait(lock, [&] { return text.size() > num_bytes_read_ || state_->transcript.finished(); });
  if (text.size() > num_bytes_read_) return text.substr(std::exchange(num_bytes_read_, text.size()));
  state_->throw_if_failed();
  return {};
}

const Completion& Answer::wait() {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return state_->transcript.finished(); });
  state_->throw_if_failed();
  return state_->transcript.completion();
}

void Answer::inspect(const std::function<void(const Completion&)>& read) const {
  const std::scoped_lock lock(state_->mutex);
  read(state_->transcript.completion());
}

void Answer::cancel() { state_->cancel(); }

void Answer::Canceller::operator()(State* state) const {
  Listener retired;
  {
    const std::scoped_lock lock(state->mutex);
    std::swap(retired, state->listener);
  }
  state->cancel();
}

int32_t PreparedRequest::num_sequences() const {
  return std::ssize(generations_) * std::max(generations_.front().num_choices, generations_.front().beam_width);
}

class Responder::Dispatcher {
 public:
  ~Dispatcher() {
    thread_.request_stop();
    events_->wake();
    thread_.join();
    for (const auto& [id, route] : open_) route.answer->cancel();
  }

  void submit(Engine& engine, std::span<PreparedRequest> batch) {
    std::vector<GenerationRequest> generations;
    for (PreparedRequest& one : batch) std::ranges::move(one.generations_, std::back_inserter(generations));
    const std::scoped_lock lock(mutex_);  // so that a first event finds its answer
    const std::vector<RequestId> ids = engine.submit(std::move(generations), events_);
    auto id = ids.begin();
    for (const PreparedRequest& one : batch) {
      for (size_t i = 0; i < one.generations_.size(); ++i, ++id) {
        one.state_->ids.push_back(*id);
        open_[*id] = {one.state_, i, one.state_->request.options.n};
      }
    }
  }

 private:
  struct Destination {
    std::shared_ptr<Answer::State> answer;
    size_t prompt_index = 0;
    int32_t num_open_choices = 0;  // in the engine
  };

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      for (const Event& event : events_->wait()) {
        const Destination destination = destination_of(event);
        destination.answer->add(destination.prompt_index, event);
      }
    }
  }

  Destination destination_of(const Event& event) {
    const std::scoped_lock lock(mutex_);
    Destination& destination = open_.at(event.request);
    if (event.finish == FinishReason::none || --destination.num_open_choices > 0) return destination;
    return std::move(open_.extract(event.request).mapped());
  }

  std::shared_ptr<EventQueue> events_ = std::make_shared<EventQueue>();
  std::mutex mutex_;
  std::unordered_map<RequestId, Destination> open_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

Responder::Responder(Engine& engine, Prompter prompter, GenerationConfig defaults, std::vector<std::string> adapters)
    : engine_(engine),
      prompter_(std::move(prompter)),
      defaults_(std::move(defaults)),
      adapters_(std::move(adapters)),
      dispatcher_(std::make_unique<Dispatcher>()) {
  // An end token that the model cannot produce is no fault of a request's.
  std::erase_if(defaults_.end_tokens, [&](int32_t id) { return id < 0 || id >= engine.spec().vocab_size; });
  if (const auto& tokenizer = prompter_.tokenizer()) {
    compiler_ = std::make_unique<grammar::Compiler>(*tokenizer, defaults_.end_tokens);
  }
}

Responder::~Responder() = default;

void Responder::check_model(std::string_view name, std::string_view base_name) const {
  if (name == base_name || std::ranges::count(adapters_, name) > 0) return;
  std::string message = format_text("the model '{:.200}' does not exist. Choose '{}'", name, base_name);
  for (const std::string& adapter : adapters_) message += format_text(" or '{}'", adapter);
  throw RequestError({.message = message + '.', .status = 404, .param = "model", .code = "model_not_found"});
}

void Responder::validate(const GenerationRequest& generation, bool is_chat) const {
  try {
    engine_.validate(generation);
  } catch (const Error& error) {
    if (engine_.max_new_tokens({.prompt = generation.prompt, .adapter = generation.adapter}) > 0) throw;
    throw RequestError(overflow_failure(engine_.memory_plan().limits.max_context, error.what(), is_chat));
  }
}

PreparedRequest Responder::prepare(Request request) const {
  const Clock::time_point began_at = Clock::now();
  check_options(request.options);
  const Chat* chat = request.chat();
  PreparedRequest prepared;
  const int32_t context = engine_.memory_plan().limits.max_context;
  std::vector<Prompt> prompts = prompter_.prepare_each(request, context);
  GenerationRequest common = generation_request({}, request.options, defaults_for(request, defaults_));
  std::ranges::move(blaming("bad_words", [&] { return tokenize_bad_words(request.options, prompter_.tokenizer()); }),
                    std::back_inserter(common.bad_words));
  common.generation_logits = request.generation_logits;
  common.context_logits = request.context_logits;
  if (std::ranges::count(adapters_, request.model) > 0) common.adapter = request.model.value_or("");
  for (const Prompt& prompt : prompts) {
    prepared.generations_.emplace_back(common).prompt = prompt.token_ids;
    validate(prepared.generations_.back(), chat != nullptr);
  }
  check_repetition(request, prepared.generations_);

  ReplySyntax syntax = reply_syntax(request, prompter_, prompts.front().text);
  if (const std::optional<grammar::Grammar> rules = grammar_of(request, syntax)) {
    const std::string field = chat != nullptr && chat->must_call() ? "tools" : request.format->field;
    if (!compiler_) refuse(field, "{} needs a tokenizer, and the model has no tokenizer.json.", field);
    const auto constraint = blaming(field, [&] { return compiler_->compile(*rules); });
    for (GenerationRequest& generation : prepared.generations_) {
      generation.constraint = constraint->within(engine_.max_new_tokens(generation));
      blaming(field, [&] { engine_.validate(generation); });  // some options cannot have a constraint
    }
  } else if (const std::optional<grammar::Grammar> strict = strict_grammar_of(request, syntax)) {
    // Clients mark tools as strict unasked, so one that cannot be enforced must not cost them the answer.
    try {
      GenerationRequest held = prepared.generations_.front();
      if (request.options.ignore_eos || held.min_tokens > 0) fail("ignore_eos or min_tokens leaves a call no end.");
      held.constraint = compiler_->compile(*strict);
      engine_.validate(held);
      prepared.generations_.front() = std::move(held);
    } catch (const Error& error) {
      std::string& warning = prompts.front().warning;
      warning += format_text("{}strict tools are not enforced: {}", warning.empty() ? "" : "; ", error.what());
    }
  }
  Transcript transcript(request, std::move(prompts), prompter_.tokenizer(), std::move(syntax),
                        prepared.generations_.front().stop_tokens);
  prepared.state_ = std::make_shared<Answer::State>(engine_, std::move(request), prompter_.tokenizer(),
                                                    std::move(transcript), began_at);
  return prepared;
}

Answer Responder::submit(PreparedRequest prepared, Listener listener) const {
  std::vector<PreparedRequest> batch;
  batch.push_back(std::move(prepared));
  return std::move(submit(std::move(batch), {std::move(listener)}).front());
}

std::vector<Answer> Responder::submit(std::vector<PreparedRequest> batch, std::vector<Listener> listeners) const {
  for (size_t i = 0; i < batch.size(); ++i) batch[i].state_->listener = std::move(listeners.at(i));
  try {
    dispatcher_->submit(engine_, batch);
  } catch (const Error& error) {
    throw RequestError(server_failure(error.what()));  // the requests themselves have been checked
  }
  std::vector<Answer> answers;
  answers.reserve(batch.size());
  for (const PreparedRequest& prepared : batch) answers.push_back(Answer(prepared.state_));
  return answers;
}

}  // namespace tessera::protocol
