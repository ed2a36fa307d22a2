// Hands each of the engine's events to its answer, on one thread.
#include "protocol/responder.h"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "model/spec.h"
#include "protocol/transcript.h"

namespace tessera::protocol {

GenerationRequest generation_request(std::vector<int32_t> prompt, const Options& options,
                                     const GenerationConfig& defaults) {
  const float usual_temperature = defaults.do_sample.value_or(true) ? defaults.temperature.value_or(1) : 0;
  GenerationRequest request{.prompt = std::move(prompt),
                            .max_tokens = options.max_tokens,
                            .temperature = options.temperature.value_or(usual_temperature),
                            .top_k = options.top_k.value_or(defaults.top_k.value_or(0)),
                            .top_p = options.top_p.value_or(defaults.top_p.value_or(1)),
                            .seed = options.seed,
                            .stop_tokens = options.stop_token_ids,
                            .cache_salt = options.cache_salt};
  if (!options.ignore_eos) {
    request.stop_tokens.insert(request.stop_tokens.end(), defaults.end_tokens.begin(), defaults.end_tokens.end());
  }
  return request;
}

struct Answer::State {
  State(Engine& engine, Transcript transcript) : engine(engine), transcript(std::move(transcript)) {}

  // Returns whether the answer is over.
  bool add(const Event& event) {
    const std::scoped_lock lock(mutex);
    if (transcript.finished()) return true;
    transcript.add(event);
    changed.notify_all();
    if (transcript.finished()) engine.cancel(id);  // after a stop string or a cancellation, it is still running
    return transcript.finished();
  }

  void cancel() { add({.finish = FinishReason::cancelled}); }

  void throw_if_failed() const {
    if (!transcript.error().empty()) throw Error(transcript.error());
  }

  Engine& engine;
  RequestId id = 0;
  std::mutex mutex;  // guards the transcript
  std::condition_variable changed;
  Transcript transcript;
};

std::optional<std::string> Answer::next() {
  std::unique_lock lock(state_->mutex);
  const std::string& text = state_->transcript.completion().text;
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

void Answer::cancel() { state_->cancel(); }

void Answer::Canceller::operator()(State* state) const { state->cancel(); }

class Responder::Dispatcher {
 public:
  ~Dispatcher() {
    thread_.request_stop();
    events_->wake();
    thread_.join();
    for (const auto& [id, answer] : open_) answer->cancel();
  }

  void submit(GenerationRequest request, const std::shared_ptr<Answer::State>& answer) {
    const std::scoped_lock lock(mutex_);  // so that its first event finds it
    answer->id = answer->engine.submit(std::move(request), events_);
    open_[answer->id] = answer;
  }

 private:
  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const std::vector<Event> events = events_->wait();
      const std::scoped_lock lock(mutex_);
      for (const Event& event : events) {
        const auto entry = open_.find(event.request);
        if (entry != open_.end() && entry->second->add(event)) open_.erase(entry);
      }
    }
  }

  std::shared_ptr<EventQueue> events_ = std::make_shared<EventQueue>();
  std::mutex mutex_;
  std::unordered_map<RequestId, std::shared_ptr<Answer::State>> open_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

Responder::Responder(Engine& engine, Prompter prompter, GenerationConfig defaults)
    : engine_(engine),
      prompter_(std::move(prompter)),
      defaults_(std::move(defaults)),
      dispatcher_(std::make_unique<Dispatcher>()) {
  // An end token that the model cannot produce is no fault of a request's.
  std::erase_if(defaults_.end_tokens, [&](int32_t id) { return id < 0 || id >= engine.spec().vocab_size; });
}

Responder::~Responder() = default;

Answer Responder::start(const Request& request) const {
  check_options(request.options);
  Prompt prompt = prompter_.prepare(request, engine_.memory_plan().limits.max_context);
  GenerationRequest generation = generation_request(prompt.token_ids, request.options, defaults_);
  const auto state =
      std::make_shared<Answer::State>(engine_, Transcript(request, std::move(prompt), prompter_.tokenizer()));
  dispatcher_->submit(std::move(generation), state);
  return Answer(state);
}

}  // namespace tessera::protocol
