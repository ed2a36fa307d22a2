// A step is one upload, the page copies, the forward pass, the sampling and one download.
#include "runner/runner.h"

#include <algorithm>

namespace tessera {
namespace {

template <class T>
void copy_padded(const std::vector<T>& from, T* to, int32_t padded_size) {
  std::fill(std::copy(from.begin(), from.end(), to), to + padded_size, T{});
}

}  // namespace

Runner::Runner(Backend& backend, const ModelSpec& spec, const Weights& weights, const MemoryPlan& memory,
               const RunnerOptions& options)
    : backend_(backend),
      spec_(spec),
      weights_(weights),
      memory_(memory),
      options_(options),
      workspace_(backend.allocate(memory.workspace_bytes)),
      kv_memory_(backend.allocate(memory.kv_bytes)) {
  const Workload workload = workload_of(spec, memory);
  Workspace pieces(workspace_.get());
  step_ = carve_step_memory(pieces, spec, backend, workload);
  backend.configure(workload, step_.scratch);

  const int64_t layer_bytes = memory.kv_bytes / spec.num_layers;
  for (int32_t layer = 0; layer < spec.num_layers; ++layer) {
    cache_.push_back({kv_memory_.get() + layer * layer_bytes, memory.kv_dtype, memory.num_pages});
  }
  for (Staging& staging : staging_) {
    staging.inputs = backend.allocate_staging(step_.input_bytes);
    staging.sampled = backend.allocate_staging(memory.limits.max_slices * int64_t{sizeof(int32_t)});
  }
}

void Runner::launch(const StepPlan& plan) {
  const int slot = static_cast<int>(num_launched_ % max_outstanding);
  Staging& staging = staging_[slot];

  const StepShape exact = exact_shape(plan);
  const bool padded = memory_.device.is_gpu && exact.num_tokens <= max_graph_tokens;
  const Batch batch = upload(plan, padded ? graph_shape(exact, memory_.limits) : exact, staging);
  for (const PageCopy& copy : plan.copies) copy_page(copy);

  const auto enqueue = [&] {
    backend_.prepare(batch);
    forward(backend_, spec_, weights_, step_.activations, cache_, batch);
  };
  if (padded && options_.graphs) {
    backend_.run_graph({batch.num_tokens, batch.num_samples, batch.single_tokens}, enqueue);
  } else {
    enqueue();
  }

  staging.num_samples = exact.num_samples;
  if (exact.num_samples > 0) {
    Matrix logits = step_.activations.logits.first_rows(batch.num_samples);
    logits.num_columns = std::min(spec_.vocab_size, options_.num_token_ids.value_or(spec_.vocab_size));
    backend_.sample({.logits = logits, .batch = batch, .out = step_.sampled});
    backend_.download(staging.sampled.get(), step_.sampled, exact.num_samples * int64_t{sizeof(int32_t)});
  }
  backend_.mark(slot);
  ++num_launched_;
}

StepResult Runner::wait() {
  const int slot = static_cast<int>(num_finished_++ % max_outstanding);
  backend_.wait(slot);
  const auto* tokens = reinterpret_cast<const int32_t*>(staging_[slot].sampled.get());
  return {.tokens = {tokens, tokens + staging_[slot].num_samples}};
}

std::vector<float> Runner::read_logits() {
  const int64_t num_rows = staging_[(num_launched_ + max_outstanding - 1) % max_outstanding].num_samples;
  std::vector<float> logits(num_rows * spec_.vocab_size);
  for (int64_t row = 0; row < num_rows; ++row) {
    backend_.download(&logits[row * spec_.vocab_size], step_.activations.logits.row(row),
                      spec_.vocab_size * int64_t{sizeof(float)});
  }
  return logits;
}

// Steps share one input block on the device: the upload is ordered after the step before it.
Batch Runner::upload(const StepPlan& plan, const StepShape& shape, Staging& staging) {
  const StepInputs host = carve_inputs(staging.inputs.get(), shape, std::ssize(plan.pages));
  copy_padded(plan.slices, host.slices, shape.num_slices);
  copy_padded(plan.samples, host.samples, shape.num_samples);
  copy_padded(plan.tokens, host.tokens, shape.num_tokens);
  std::copy(plan.pages.begin(), plan.pages.end(), host.pages);
  backend_.upload(step_.inputs, staging.inputs.get(), host.size_bytes);

  const StepInputs device = carve_inputs(step_.inputs, shape, std::ssize(plan.pages));
  return {.num_tokens = shape.num_tokens,
          .num_slices = shape.num_slices,
          .num_samples = shape.num_samples,
          .page_size = memory_.page_size,
          .single_tokens = shape.single_tokens,
          .slices = device.slices,
          .samples = device.samples,
          .tokens = device.tokens,
          .pages = device.pages,
          .positions = step_.positions,
          .slots = step_.slots,
          .sampled_from = step_.sampled_from,
          .rows = step_.rows};
}

void Runner::copy_page(const PageCopy& copy) {
  const int64_t page_bytes = kv_page_bytes(spec_.heads, memory_.page_size, memory_.kv_dtype);
  for (const KvLayer& layer : cache_) {
    auto* pages = static_cast<std::byte*>(layer.data);
    backend_.copy(pages + copy.to * page_bytes, pages + copy.from * page_bytes, page_bytes);
  }
}

}  // namespace tessera
