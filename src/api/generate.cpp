// Submits a batch on one queue, and writes its events into the output's tensors.
#include "tessera/generate.h"

#include <algorithm>
#include <utility>

#include "api/batch_input.h"
#include "base/format.h"

namespace tessera {
namespace {

using Requests = std::vector<GenerationRequest>;

int32_t filler_of(const GenerationInput& input, const Engine& engine) {
  const int32_t end_id = input.end_id.value_or(engine.end_tokens().empty() ? -1 : engine.end_tokens().front());
  return end_id >= 0 ? end_id : input.pad_id.value_or(-1);
}

class OutputWriter {
 public:
  OutputWriter(const Requests& requests, const Engine& engine, int32_t filler)
      : vocab_size_(engine.config().vocab_size) {
    for (const GenerationRequest& request : requests) {
      num_choices_ = std::max<int64_t>(num_choices_, request.num_choices);
      longest_ = std::max(longest_, std::ssize(request.prompt));
      max_new_ = std::max<int64_t>(max_new_, engine.max_new_tokens(request));
      prompt_sizes_.push_back(static_cast<int32_t>(request.prompt.size()));
      num_open_ += request.num_choices;
    }
    num_waiting_at_.resize(max_new_ + 1);
    num_waiting_at_[0] = num_open_;
    allocate(requests);
    std::ranges::fill(output_.ids.values<int32_t>(), filler);
    for (int64_t row = 0; row < std::ssize(requests); ++row) {
      for (int64_t slot = row * num_choices_; slot < row * num_choices_ + requests[row].num_choices; ++slot) {
        std::ranges::copy(requests[row].prompt, output_.ids.data<int32_t>() + slot * (longest_ + max_new_));
        output_.lengths.data<int32_t>()[slot] = prompt_sizes_[row];
      }
    }
  }

  void write(int64_t row, const Event& event) {
    const int64_t slot = row * num_choices_ + event.choice;
    int32_t& length = output_.lengths.data<int32_t>()[slot];
    const int64_t step = length - prompt_sizes_[row];
    if (event.context_logits) {
      std::ranges::copy(*event.context_logits, output_.context_logits.data<float>() + row * longest_ * vocab_size_);
    }
    if (event.prompt_scores) {
      std::ranges::transform(*event.prompt_scores, output_.prompt_logprobs.data<float>() + row * longest_ + 1,
                             &TokenScores::logprob);
    }
    output_.finish[slot] = event.finish;
    --num_waiting_at_[step];
    if (event.token) {
      output_.ids.data<int32_t>()[slot * (longest_ + max_new_) + length++] = *event.token;
      num_steps_ = std::max(num_steps_, step + 1);
      write_scores(slot, step, event);
    }
    if (event.finish == FinishReason::none) {
      ++num_waiting_at_[step + 1];
    } else {
      --num_open_;
    }
  }

  bool is_finished() const { return num_open_ == 0; }
  // Whether every choice has this step's token or has ended, given that it holds for the steps before.
  bool has_step(int64_t step) const { return step < num_steps_ && num_waiting_at_[step] == 0; }
  int64_t num_steps() const { return num_steps_; }
  GenerationOutput& output() { return output_; }

 private:
  void allocate(const Requests& requests) {
    const int64_t batch = std::ssize(requests);
    const auto zeros = [](DType dtype, Shape shape) {
      Tensor tensor(dtype, std::move(shape));
      tensor.zero();
      return tensor;
    };
    const auto floats_if = [&](auto is_wanted, Shape shape) {
      const auto wants = [&](const GenerationRequest& request) { return !!std::invoke(is_wanted, request); };
      return std::ranges::any_of(requests, wants) ? zeros(DType::fp32, std::move(shape)) : Tensor();
    };
    using Request = GenerationRequest;
    output_ = {
        .ids = Tensor(DType::int32, {batch, num_choices_, longest_ + max_new_}),
        .lengths = zeros(DType::int32, {batch, num_choices_}),
        .logprobs = floats_if(&Request::logprobs, {batch, num_choices_, max_new_}),
        .cumulative_logprobs = floats_if(&Request::logprobs, {batch, num_choices_}),
        .beam_scores = floats_if([](const Request& request) { return request.beam_width > 1; }, {batch, num_choices_}),
        .prompt_logprobs = floats_if(&Request::prompt_logprobs, {batch, longest_}),
        .context_logits = floats_if(&Request::context_logits, {batch, longest_, vocab_size_}),
        .generation_logits = floats_if(&Request::generation_logits, {batch, num_choices_, max_new_, vocab_size_}),
        .finish = std::vector<FinishReason>(batch * num_choices_)};
  }

  void write_scores(int64_t slot, int64_t step, const Event& event) {
    const int64_t place = slot * max_new_ + step;
    if (event.scores) {
      output_.logprobs.data<float>()[place] = event.scores->logprob;
      output_.cumulative_logprobs.data<float>()[slot] = static_cast<float>(event.cumulative_logprob);
    }
    if (event.beam_score) output_.beam_scores.data<float>()[slot] = *event.beam_score;
    if (!event.logits.empty()) {
      std::ranges::copy(event.logits, output_.generation_logits.data<float>() + place * vocab_size_);
    }
  }

  int64_t vocab_size_;
  int64_t num_choices_ = 0;
  int64_t longest_ = 0;
  int64_t max_new_ = 0;
  std::vector<int32_t> prompt_sizes_;
  std::vector<int64_t> num_waiting_at_;  // for each step, the open choices whose next token is its
  int64_t num_open_ = 0;
  int64_t num_steps_ = 0;  // of the longest answer so far
  GenerationOutput output_;
};

}  // namespace

GenerationOutput generate(Engine& engine, const GenerationInput& input) {
  Requests requests = requests_of(input, engine);
  OutputWriter writer(requests, engine, filler_of(input, engine));
  const auto events = std::make_shared<EventQueue>();
  const std::vector<RequestId> ids = engine.submit(std::move(requests), events);  // consecutive
  try {
    for (int32_t step = 0; !writer.is_finished();) {
      for (const Event& event : events->wait()) {
        const auto row = static_cast<int64_t>(event.request - ids.front());
        if (event.finish == FinishReason::error) fail("row {}: {}", row, event.error);
        writer.write(row, event);
        for (; input.on_step && writer.has_step(step); ++step) {
          input.on_step(writer.output(), step, writer.is_finished() && step + 1 == writer.num_steps());
        }
      }
    }
  } catch (...) {
    for (const RequestId id : ids) engine.cancel(id);
    throw;
  }
  return std::move(writer.output());
}

}  // namespace tessera
