// A reply is a small state machine on the server's thread. Whatever can take long, it hands to a worker.
#include "server/service.h"

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "protocol/responder.h"

namespace tessera::server {
namespace {

using protocol::Failure;
using protocol::RequestError;

constexpr size_t max_logged_fields = 256;
constexpr size_t large_body_bytes = 1 << 20;

unsigned num_workers() { return std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U); }

std::string event(std::string_view data) { return format_text("data: {}\n\n", data); }

class FixedReply final : public Reply {
 public:
  explicit FixedReply(HttpResponse response) : response_(std::move(response)) {}

  std::optional<HttpResponse> response() override { return std::move(response_); }
  bool read(std::string& /*bytes*/) override { return false; }

 private:
  HttpResponse response_;
};

}  // namespace

Failure unavailable(std::string message) {
  return {.message = std::move(message), .status = 503, .type = "server_error", .code = "unavailable"};
}

Failure overloaded(std::string message) {
  return {.message = std::move(message), .status = 429, .type = "rate_limit_error", .code = "rate_limit_exceeded"};
}

// A request's share of the bounded queue.
class Service::Places {
 public:
  Places(std::atomic<int64_t>& num_open, int64_t capacity) : num_open_(num_open), capacity_(capacity) {}
  Places(const Places&) = delete;
  ~Places() { num_open_ -= count_; }

  // One free place is enough, so that a request with more choices than the queue has places can still run.
  void grow_to(int64_t count) {
    if (count <= count_) return;
    int64_t open = num_open_;
    do {
      if (open - count_ >= capacity_) {
        throw RequestError(overloaded(format_text("the server is full, with {} open sequences. Try again.", open)));
      }
    } while (!num_open_.compare_exchange_weak(open, open - count_ + count));
    count_ = count;
  }

 private:
  std::atomic<int64_t>& num_open_;
  int64_t capacity_;
  int64_t count_ = 0;
};

// Shared by a reply and its task, of which only one uses it at a time. The last to let go cancels the answer.
struct Service::Job {
  Job(std::atomic<int64_t>& num_open, int64_t capacity) : places(num_open, capacity) {}

  Places places;
  std::shared_ptr<const std::string> body;  // counts against the limit on bodies for as long as what was parsed from it
  Clock::time_point arrived_at = Clock::now();
  std::atomic<bool> grown = true;  // since a worker was last asked for chunks
  std::optional<protocol::Answer> answer;
  bool streamed = false;
  bool large_chunks = false;  // log-probabilities and echoes can run to megabytes
  std::optional<std::string> response;
  std::optional<protocol::Chunks> chunks;
};

class Service::JobReply final : public Reply {
 public:
  JobReply(Service& service, std::shared_ptr<Job> job, Task<void> beginning, Wake wake)
      : service_(service), job_(std::move(job)), task_(std::move(beginning)), wake_(std::move(wake)) {}

  std::optional<HttpResponse> response() override {
    try {
      if (!has_job()) return {};
      if (job_->response) return HttpResponse{.body = std::move(*job_->response)};
      if (job_->streamed) {
        return HttpResponse{.content_type = "text/event-stream; charset=utf-8",
                            .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}},
                            .streamed = true};
      }
      if (job_->answer->finished()) {
        task_ = service_.writers_.start([job = job_, &name = name()] { job->response = job->answer->response(name); },
                                        wake_);
      }
      return {};
    } catch (const std::exception& error) {
      return service_.error_response(protocol::failure_of(error));
    }
  }

  bool read(std::string& bytes) override {
    try {
      if (!has_job()) return true;
      if (!job_->large_chunks) return write(job_->answer->take_chunks(name()), bytes);
      if (job_->chunks) {
        if (job_->grown) wake_();  // its own wake may have come while the worker had the job
        const bool more = write(*job_->chunks, bytes);
        job_->chunks.reset();
        return more;
      }
      if (job_->grown.exchange(false)) {
        task_ = service_.writers_.start([job = job_, &name = name()] { job->chunks = job->answer->take_chunks(name); },
                                        wake_);
      }
      return true;
    } catch (const std::exception& error) {
      return write({.finished = true, .failure = protocol::failure_of(error)}, bytes);
    }
  }

 private:
  const std::string& name() const { return service_.options_.model_name; }

  // False while a worker has it. Throws if that failed, or if the server is stopping.
  bool has_job() {
    if (service_.abort_) throw RequestError(*service_.abort_);
    if (task_.ready()) task_.take();
    return !task_.pending();
  }

  bool write(const protocol::Chunks& chunks, std::string& bytes) {
    for (const std::string& object : chunks.objects) bytes += event(object);
    if (chunks.failure) bytes += event(service_.error_response(*chunks.failure).body);
    if (chunks.finished) bytes += event("[DONE]");
    return !chunks.finished;
  }

  Service& service_;
  std::shared_ptr<Job> job_;
  Task<void> task_;
  Wake wake_;
};

Service::Service(const Options& options, Metrics& metrics, const Log& log)
    : options_(options),
      metrics_(metrics),
      log_(log),
      readers_(num_workers()),
      large_reader_(1),
      writers_(num_workers()) {}

std::unique_ptr<Reply> Service::start(const Model& model, Operation operation, std::shared_ptr<const std::string> body,
                                      Wake wake) {
  const int64_t capacity = int64_t{model.engine.memory_plan().limits.max_slices} + options_.max_queue;
  const auto job = std::make_shared<Job>(metrics_.num_open_sequences, capacity);
  try {
    job->places.grow_to(1);
  } catch (const RequestError& error) {
    return refuse(error.failure());
  }
  job->body = std::move(body);
  Workers& readers = job->body->size() > large_body_bytes ? large_reader_ : readers_;
  Task<void> beginning = readers.start([=, this] { begin(*job, model, operation, *job->body, wake); }, wake);
  return std::make_unique<JobReply>(*this, job, std::move(beginning), std::move(wake));
}

HttpResponse Service::error_response(const Failure& failure) {
  ++metrics_.errors_by_status[failure.status];
  if (failure.status == 500 && !abort_) log_(format_text("warning: a request failed: {}", failure.message));
  HttpResponse response{.status = failure.status, .body = protocol::error_response(failure)};
  if (failure.status == 429 || failure.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

std::unique_ptr<Reply> Service::refuse(const Failure& failure) {
  return std::make_unique<FixedReply>(error_response(failure));
}

void Service::begin(Job& job, const Model& model, Operation operation, std::string_view body, const Wake& wake) {
  const protocol::Prompter& prompter = model.responder.prompter();
  if (operation == Operation::detokenize) {
    job.response =
        protocol::detokenize_response(body, prompter, [&](std::string_view name) { check_model(model, name); });
    return;
  }
  if (operation == Operation::tokenize) {
    job.response = protocol::tokenize_response(read_request(model, body, protocol::Route::tokenize), prompter,
                                               model.engine.memory_plan().limits.max_context);
    return;
  }
  protocol::Request request =
      read_request(model, body, operation == Operation::chat ? protocol::Route::chat : protocol::Route::completions);
  job.streamed = request.stream;
  job.large_chunks = request.options.logprobs || request.options.prompt_logprobs || request.options.echo;

  const auto on_token = [this, earlier = Clock::now() - job.arrived_at](bool is_first, Clock::duration wait) {
    is_first ? metrics_.first_token.observe(earlier + wait) : metrics_.token_gap.observe(wait);
  };
  const auto on_change = [&job, wake] {
    job.grown = true;
    wake();
  };
  protocol::PreparedRequest prepared = model.responder.prepare(std::move(request));
  job.places.grow_to(prepared.num_sequences());
  job.answer = model.responder.submit(std::move(prepared), {.on_change = on_change, .on_token = on_token});
}

void Service::check_model(const Model& model, std::string_view name) const {
  if (!name.empty()) model.responder.check_model(name, options_.model_name);
}

protocol::Request Service::read_request(const Model& model, std::string_view body, protocol::Route route) {
  protocol::Request request = protocol::parse_request(body, "the request", route);
  if (request.model && request.model->empty()) request.model.reset();
  check_model(model, request.model.value_or(""));
  for (const std::string& field : request.unknown_fields) {
    const std::scoped_lock lock(mutex_);
    if (logged_fields_.size() < max_logged_fields && logged_fields_.insert(field).second) {
      log_(format_text("warning: requests have the unknown field '{}', which is ignored", field));
    }
  }
  return request;
}

}  // namespace tessera::server
