// Finds the longest context that fits, and gives the memory that is left to the KV cache.
#include "runner/memory_plan.h"

#include <algorithm>
#include <limits>

#include "base/format.h"
#include "runner/step_memory.h"

namespace tessera {
namespace {

// The driver takes memory for graphs and for kernels that it loads on first use.
constexpr int64_t gpu_headroom_bytes = int64_t{768} << 20;
// The prefix cache comes to touch every page, and a CPU's memory is shared with other programs.
constexpr int64_t cpu_kv_bytes = int64_t{2} << 30;
// Slots, and indices into a step's pages, are 32-bit.
constexpr int64_t max_index = std::numeric_limits<int32_t>::max();

int64_t usable_bytes(const DeviceInfo& device) {
  return std::max<int64_t>(0, device.free_bytes - (device.is_gpu ? gpu_headroom_bytes : 0));
}

class Planner {
 public:
  Planner(const ModelSpec& spec, const Backend& backend, const MemoryOptions& options)
      : spec_(spec), backend_(backend), options_(options) {
    base_.device = backend.info();
    base_.dtype = options.dtype;
    base_.kv_dtype = backend.activation_dtype(options.dtype);
    base_.page_size = options.page_size;
    base_.weight_bytes = weights_bytes(spec, backend, options.dtype);
    const double share_bytes = static_cast<double>(base_.device.free_bytes) * options.memory_fraction;
    base_.budget_bytes = std::min(static_cast<int64_t>(share_bytes), usable_bytes(base_.device));
  }

  MemoryPlan plan() const {
    int32_t longest = spec_.max_context;
    if (options_.kv_tokens) longest = static_cast<int32_t>(std::min<int64_t>(longest, *options_.kv_tokens));
    if (options_.max_context) longest = *options_.max_context;
    const bool is_free = !options_.max_context && !options_.kv_tokens;
    int32_t shortest = is_free ? std::min(longest, std::max(options_.page_size, 2)) : longest;
    check_indices(longest);

    MemoryPlan best = least_for(shortest);
    if (!is_affordable(best)) {
      best.shortfall = describe_shortfall(best);
      return best;
    }
    while (shortest < longest) {
      const int32_t middle = longest - (longest - shortest) / 2;
      if (is_affordable(least_for(middle))) {
        shortest = middle;
      } else {
        longest = middle - 1;
      }
    }
    best = least_for(shortest);
    if (!options_.kv_tokens) grow_cache(best);
    return best;
  }

 private:
  static bool is_affordable(const MemoryPlan& plan) { return plan.total_bytes() <= plan.budget_bytes; }

  int64_t pages_for(int64_t num_tokens) const { return ceil_div<int64_t>(num_tokens, options_.page_size); }

  int64_t page_bytes() const { return spec_.num_layers * kv_page_bytes(spec_.heads, base_.page_size, base_.kv_dtype); }

  void set_pages(MemoryPlan& plan, int64_t num_pages) const {
    plan.num_pages = static_cast<int32_t>(num_pages);
    plan.kv_bytes = num_pages * page_bytes();
  }

  void check_indices(int32_t context) const {
    if (options_.max_batch * pages_for(context) > max_index || pages_for(context) > max_index / options_.page_size) {
      fail(
          "{} sequences of {} tokens in pages of {} are more than a step can describe. Lower --max-batch or "
          "--max-context, or raise --page-size.",
          options_.max_batch, context, options_.page_size);
    }
  }

  // The smallest plan that serves this context.
  MemoryPlan least_for(int32_t context) const {
    MemoryPlan plan = base_;
    const int64_t batch_tokens = int64_t{options_.max_batch} * context;
    plan.limits = {.max_tokens = static_cast<int32_t>(std::min<int64_t>(options_.max_step_tokens, batch_tokens)),
                   .max_slices = std::min(options_.max_batch, options_.max_step_tokens),
                   .max_context = context};
    plan.limits.max_samples = plan.limits.max_slices;
    Workspace measure;
    carve_step_memory(measure, spec_, backend_, workload_of(spec_, plan));
    plan.workspace_bytes = measure.used_bytes();
    set_pages(plan, pages_for(options_.kv_tokens.value_or(context)));
    return plan;
  }

  // Up to what a full batch can use.
  void grow_cache(MemoryPlan& plan) const {
    int64_t bytes = plan.budget_bytes - plan.weight_bytes - plan.workspace_bytes;
    if (!plan.device.is_gpu) bytes = std::min(bytes, std::max(plan.kv_bytes, cpu_kv_bytes));
    const int64_t full_batch = int64_t{plan.limits.max_slices} * plan.num_pages;
    set_pages(plan, std::min({bytes / page_bytes(), full_batch, max_index / plan.page_size}));
  }

  const char* way_out(const MemoryPlan& plan) const {
    if (plan.weight_bytes > plan.budget_bytes) {
      if (plan.total_bytes() <= usable_bytes(plan.device)) return "Raise --memory-fraction.";
      return plan.dtype == DType::fp32 ? "Use --dtype bf16, a smaller model or a device with more free memory."
                                       : "Use a smaller model or a device with more free memory.";
    }
    if (plan.weight_bytes + plan.workspace_bytes + page_bytes() <= plan.budget_bytes) {
      if (options_.kv_tokens) return "Lower --kv-tokens, or leave it out.";
      if (options_.max_context) return "Lower --max-context, or leave it out to get the longest that fits.";
    }
    return "Lower --max-step-tokens or --max-batch, or raise --memory-fraction.";
  }

  std::string describe_shortfall(const MemoryPlan& plan) const {
    return format_text(
        "the model does not fit on {}: it needs {} ({} of {} weights, {} of workspace, {} of KV cache for {} tokens), "
        "but may use {} of the {} that are free (--memory-fraction {}). {}",
        plan.device.name, format_bytes(plan.total_bytes()), format_bytes(plan.weight_bytes), name_of(plan.dtype),
        format_bytes(plan.workspace_bytes), format_bytes(plan.kv_bytes), plan.kv_tokens(),
        format_bytes(plan.budget_bytes), format_bytes(plan.device.free_bytes), options_.memory_fraction, way_out(plan));
  }

  const ModelSpec& spec_;
  const Backend& backend_;
  const MemoryOptions& options_;
  MemoryPlan base_;  // the parts that do not depend on the context
};

}  // namespace

MemoryPlan plan_memory(const ModelSpec& spec, const Backend& backend, const MemoryOptions& options) {
  if (options.max_context && *options.max_context > spec.max_context) {
    fail("--max-context is {}, but the model was made for at most {} tokens. Lower it, or leave it out.",
         *options.max_context, spec.max_context);
  }
  if (options.max_context && options.kv_tokens && *options.kv_tokens < *options.max_context) {
    fail("--kv-tokens is {}, too few for one sequence of --max-context {}. Raise the first or lower the second.",
         *options.kv_tokens, *options.max_context);
  }
  return Planner(spec, backend, options).plan();
}

}  // namespace tessera
