// `tessera bench`: times the whole engine, from submission to token delivery, on random prompts.
#include <algorithm>
#include <chrono>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "base/format.h"
#include "base/portable.h"
#include "base/random.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/file.h"
#include "cli/loading.h"
#include "model/spec.h"
#include "protocol/generation.h"

namespace tessera::cli {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds(Clock::duration duration) { return std::chrono::duration<double, std::milli>(duration).count(); }

// The sequences of one request.
int32_t width_of(const BenchArguments& arguments) { return arguments.options.beam_width.value_or(1); }

// `batch` requests start together, and each that ends is replaced until `requests` have run.
struct Load {
  int32_t batch = 0;
  int32_t input_len = 0;
  int32_t output_len = 0;
  int32_t requests = 0;
};

struct Figures {
  double output_tokens_per_s = 0;
  double first_token_ms = 0;             // until every request of the first batch has a token
  std::optional<double> decode_step_ms;  // empty if the whole batch never decoded in one step
  int64_t num_preemptions = 0;
  int64_t num_drafts = 0;
  int64_t num_accepted_drafts = 0;
};

// Collects, from the engine's thread, the steps in which a whole batch decodes.
class DecodeSteps {
 public:
  void restart(int32_t batch) {
    const std::scoped_lock lock(mutex_);
    batch_ = batch;
    count_ = 0;
    total_ = {};
  }

  void record(const StepRecord& step) {
    const std::scoped_lock lock(mutex_);
    if (step.num_decodes != batch_) return;
    ++count_;
    total_ += step.duration;
  }

  std::optional<double> mean_ms() {
    const std::scoped_lock lock(mutex_);
    return count_ == 0 ? std::nullopt : std::optional(milliseconds(total_) / static_cast<double>(count_));
  }

 private:
  std::mutex mutex_;
  int32_t batch_ = 0;
  int64_t count_ = 0;
  Clock::duration total_{};
};

class Bench {
 public:
  Bench(Engine& engine, DecodeSteps& steps, const BenchArguments& arguments, std::vector<AdapterOption> adapters)
      : engine_(engine), steps_(steps), arguments_(arguments), adapters_(std::move(adapters)) {}

  Figures measure(const Load& load) {
    // The warm-up lasts until the whole batch has decoded a few times, so that every graph is captured.
    const int64_t prefill_steps =
        ceil_div(int64_t{load.batch} * load.input_len, engine_.memory_plan().limits.max_tokens);
    const auto warm_up_len = static_cast<int32_t>(std::min<int64_t>(load.output_len, 2 * prefill_steps + 8));
    time({load.batch, load.input_len, arguments_.right_drafts ? load.output_len : warm_up_len, load.batch});
    return time(load);
  }

 private:
  // Each has a salt of its own: the prefix cache does its usual work, and never hits.
  std::vector<GenerationRequest> make_requests(const Load& load, int32_t count) {
    std::vector<GenerationRequest> requests(count);
    for (GenerationRequest& request : requests) {
      request = protocol::generation_request({}, arguments_.options, {.do_sample = false});
      request.max_tokens = load.output_len;
      request.cache_salt = std::to_string(++num_made_);
      if (!adapters_.empty()) request.adapter = adapters_[num_made_ % adapters_.size()].name;
      if (arguments_.right_drafts) {
        // Only a bias makes the answer known beforehand, whatever the weights and the rounding.
        request.logit_bias.push_back({.token = 0, .bias = 100});
        request.draft_tokens.assign(load.output_len, 0);
      }
      for (int32_t i = 0; i < load.input_len; ++i) {
        request.prompt.push_back(static_cast<int32_t>(random_bits(num_made_, 0, i) % engine_.spec().vocab_size));
      }
    }
    return requests;
  }

  Figures time(const Load& load) {
    const auto events = std::make_shared<EventQueue>();
    std::vector<GenerationRequest> first_batch = make_requests(load, load.batch);
    const EngineStatistics before = engine_.statistics();
    steps_.restart(load.batch * width_of(arguments_));

    const Clock::time_point start = Clock::now();
    const std::vector<RequestId> ids = engine_.submit(std::move(first_batch), events);
    std::unordered_set<RequestId> without_token(ids.begin(), ids.end());
    Figures figures;
    int64_t num_tokens = 0;
    for (int32_t num_started = load.batch, num_finished = 0; num_finished < load.requests;) {
      for (const Event& event : events->wait()) {
        if (event.finish == FinishReason::error) throw Error(event.error);
        if (event.token) ++num_tokens;
        if (event.finish != FinishReason::none) ++num_finished;
        if (without_token.erase(event.request) != 0) figures.first_token_ms = milliseconds(event.time - start);
      }
      const int32_t count = std::min(load.batch - (num_started - num_finished), load.requests - num_started);
      if (count > 0) engine_.submit(make_requests(load, count), events);
      num_started += count;
    }
    figures.output_tokens_per_s = static_cast<double>(num_tokens) * 1000 / milliseconds(Clock::now() - start);
    figures.decode_step_ms = steps_.mean_ms();
    const EngineStatistics after = engine_.statistics();
    figures.num_preemptions = after.num_preemptions - before.num_preemptions;
    figures.num_drafts = after.num_draft_tokens - before.num_draft_tokens;
    figures.num_accepted_drafts = after.num_accepted_draft_tokens - before.num_accepted_draft_tokens;
    return figures;
  }

  Engine& engine_;
  DecodeSteps& steps_;
  const BenchArguments& arguments_;
  std::vector<AdapterOption> adapters_;  // requests take them in turn
  uint64_t num_made_ = 0;
};

std::vector<Load> combinations(const BenchArguments& arguments) {
  std::vector<Load> loads;
  for (const int32_t batch : arguments.batch) {
    for (const int32_t input_len : arguments.input_len) {
      for (const int32_t output_len : arguments.output_len) {
        for (const int32_t requests : arguments.requests.empty() ? std::vector{batch} : arguments.requests) {
          loads.push_back({batch, input_len, output_len, requests});
        }
      }
    }
  }
  return loads;
}

std::string json_line(const Load& load, const Figures& figures, const MemoryPlan& plan, double load_s) {
  return format_text(R"({{"batch":{},"input_len":{},"output_len":{},"requests":{},"output_tokens_per_s":{:.2f},)"
                     R"("first_token_ms":{:.4f},"decode_step_ms":{},"load_s":{:.4f},"preemptions":{},)"
                     R"("draft_tokens":{},"accepted_draft_tokens":{},"dtype":"{}"}})"
                     "\n",
                     load.batch, load.input_len, load.output_len, load.requests, figures.output_tokens_per_s,
                     figures.first_token_ms,
                     figures.decode_step_ms ? format_text("{:.4f}", *figures.decode_step_ms) : "null", load_s,
                     figures.num_preemptions, figures.num_drafts, figures.num_accepted_drafts, name_of(plan.dtype));
}

constexpr std::string_view table_header =
    "batch  input_len  output_len  requests  output_tokens_per_s  first_token_ms  decode_step_ms  load_s\n";

std::string table_row(const Load& load, const Figures& figures, double load_s) {
  return format_text("{:5}{:11}{:12}{:10}{:21.1f}{:16.2f}{:>16}{:8.2f}\n", load.batch, load.input_len, load.output_len,
                     load.requests, figures.output_tokens_per_s, figures.first_token_ms,
                     figures.decode_step_ms ? format_text("{:.3f}", *figures.decode_step_ms) : "-", load_s);
}

}  // namespace

void check_bench_arguments(const BenchArguments& arguments, const EngineOptions& options) {
  protocol::check_options(arguments.options);
  for (const Load& load : combinations(arguments)) {
    if (load.requests < load.batch) fail("--requests {} cannot fill --batch {}", load.requests, load.batch);
    const int64_t num_sequences = int64_t{load.batch} * width_of(arguments);
    if (const int32_t most = options.max_batch.value_or(INT32_MAX); num_sequences > most) {
      fail("--batch {} makes {} sequences, more than --max-batch {}", load.batch, num_sequences, most);
    }
  }
}

int bench(const ModelArguments& model, const BenchArguments& arguments, bool json) {
  const File output = File::standard_output();
  const int64_t longest = int64_t{std::ranges::max(arguments.input_len)} + std::ranges::max(arguments.output_len);

  DecodeSteps steps;
  EngineOptions options = model.engine;
  options.max_batch = options.max_batch.value_or(std::ranges::max(arguments.batch) * width_of(arguments));
  options.on_step = [&steps](const StepRecord& step) { steps.record(step); };

  const std::filesystem::path folder =
      fetch_weights(model.name, fetch_model(model.name, {.tokenizer = false, .weights = false}), options);
  check_chat_template(folder, model.chat_template);
  const Clock::time_point start = Clock::now();
  const std::unique_ptr<Engine> engine = load_engine(folder, options);
  const double load_s = milliseconds(Clock::now() - start) / 1000;
  const MemoryPlan& plan = engine->memory_plan();
  if (longest > plan.limits.max_context) {
    fail("--input-len and --output-len add up to {} tokens, but the context holds {}. Lower one of them.", longest,
         plan.limits.max_context);
  }

  if (!json) output.write(table_header);
  Bench timer(*engine, steps, arguments, options.adapters);
  for (const Load& load : combinations(arguments)) {
    const Figures figures = timer.measure(load);
    output.write(json ? json_line(load, figures, plan, load_s) : table_row(load, figures, load_s));
    if (int64_t{load.batch} * (int64_t{load.input_len} + load.output_len) > plan.kv_tokens()) {
      print_note(format_text("warning: the KV cache holds {} tokens, too few for that batch. Raise --kv-tokens.",
                             plan.kv_tokens()));
    }
  }
  return exit_success;
}

}  // namespace tessera::cli
