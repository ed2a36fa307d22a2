// `tessera batch`: one thread reads and starts requests, while another writes their responses in the same order.
#include <fcntl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/format.h"
#include "cli/batch_output.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/text_model.h"

namespace tessera::cli {
namespace {

constexpr std::chrono::seconds report_interval{10};

// A request that has been read and not yet written.
struct Job {
  Line line;
  std::optional<protocol::Answer> answer;  // empty if the request was refused
  protocol::Failure refusal;
};

// The jobs between the reader and the writer. Its limits bound the memory of a batch of any length.
class Window {
 public:
  // Deep enough that the engine has work while one long answer holds up those after it.
  explicit Window(int32_t max_batch) : max_jobs_(size_t{16} * max_batch) {}

  void push(Job job, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    text_bytes_ += job.line.text.size();
    jobs_.push_back(std::move(job));
    changed_.notify_all();
    changed_.wait(lock, stop, [this] { return jobs_.size() < max_jobs_ && text_bytes_ < max_text_bytes; });
  }

  void close(std::exception_ptr failure) {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    failure_ = std::move(failure);
    changed_.notify_all();
  }

  // Nothing after the last job. If the reader failed, its error is thrown there.
  std::optional<Job> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !jobs_.empty(); });
    if (jobs_.empty()) {
      if (failure_) std::rethrow_exception(failure_);
      return std::nullopt;
    }
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    text_bytes_ -= job.line.text.size();
    changed_.notify_all();
    return job;
  }

 private:
  static constexpr size_t max_text_bytes = size_t{64} << 20;

  size_t max_jobs_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Job> jobs_;
  size_t text_bytes_ = 0;
  bool closed_ = false;
  std::exception_ptr failure_;
};

Job start(Line line, const protocol::Responder& responder, std::string_view model_name) {
  Job job{.line = std::move(line)};
  try {
    protocol::Request request = job.line.request();
    request.return_token_ids = true;
    // Otherwise a misspelt adapter would silently be the model itself.
    if (request.model && !responder.adapters().empty()) responder.check_model(*request.model, model_name);
    job.answer = responder.start(std::move(request));
  } catch (const Error& error) {
    job.refusal = protocol::failure_of(error);
  }
  return job;
}

void start_all(const std::stop_token& stop, LineReader& reader, const protocol::Responder& responder,
               std::string_view model_name, Window& window) {
  try {
    while (std::optional<Line> line = reader.next_nonblank(stop)) {
      window.push(start(std::move(*line), responder, model_name), stop);
    }
    window.close(nullptr);
  } catch (...) {
    window.close(std::current_exception());
  }
}

// Throws the Error for which the request was refused or failed.
std::string response_to(Job& job, std::string_view model_name) {
  if (!job.answer) throw protocol::RequestError(job.refusal);
  return job.answer->response(model_name);
}

}  // namespace

int batch(const ModelArguments& model, const BatchArguments& arguments) {
  const File input = arguments.input == "-" ? File::standard_input() : File(arguments.input, O_RDONLY);
  if (S_ISDIR(input.status().st_mode)) fail("{} is a folder, but a file of requests is needed", input.name());
  const File output =
      arguments.output ? File(*arguments.output, O_WRONLY | O_CREAT | O_APPEND) : File::standard_output();
  check_distinct(input, output);
  if (arguments.output) claim_output(output, arguments.resume);

  TextModel text_model(model);
  LineReader reader(input);
  Tally tally;
  if (arguments.resume) {
    tally = skip_answered(output, reader, text_model.prompter());
    print_note(format_text("Resuming after response {}", tally.num_responses()));
  }

  const protocol::Responder& responder = text_model.load();
  Window window(text_model.engine().memory_plan().limits.max_slices);
  const std::jthread reading(
      [&](const std::stop_token& stop) { start_all(stop, reader, responder, model.name, window); });
  auto reported_at = std::chrono::steady_clock::now();
  while (std::optional<Job> job = window.pop()) {
    std::string response;
    try {
      response = response_to(*job, model.name);
      tally.add_success();
    } catch (const Error& error) {
      // A failed device is not the request's fault: its line stays unwritten, for --resume.
      text_model.engine().check_health();
      response = protocol::error_response(protocol::failure_of(error), job->line.text);
      tally.add_error(job->line.number, error.what());
    }
    output.write(response + '\n');
    if (const auto now = std::chrono::steady_clock::now(); arguments.output && now - reported_at > report_interval) {
      print_note(format_text("Responses written: {}", tally.num_responses()));
      reported_at = now;
    }
  }
  text_model.report_drafts();
  return tally.conclude();
}

}  // namespace tessera::cli
