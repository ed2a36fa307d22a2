// Finds the longest context that fits, and gives the memory that is left to the KV cache.
#include "runner/memory_plan.h"

#include <algorithm>
#include <limits>
#include <map>
#include <span>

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

// Splits the layers of each window into groups of one size, so that any page can serve any group. Larger groups mean
// shorter page tables, and are worth leaving up to an eighth of a window's places empty. All stages of a pipeline have
// the whole model's groups, and deal their own layers out among them.
void group_layers(std::span<const int32_t> layer_windows, const ModelSpec& spec, MemoryPlan& plan) {
  std::map<int32_t, int32_t> counts;
  for (const int32_t window : layer_windows) ++counts[window];
  auto size = static_cast<int32_t>(layer_windows.size());
  const auto wastes_much = [&](const auto& each) {
    return round_up(each.second, size) - each.second > each.second / 8;
  };
  while (std::ranges::any_of(counts, wastes_much)) --size;

  plan.group_windows.clear();
  std::map<int32_t, int32_t> first_group, num_dealt;
  for (const auto& [window, count] : counts) {
    first_group[window] = static_cast<int32_t>(plan.group_windows.size());
    plan.group_windows.insert(plan.group_windows.end(), ceil_div(count, size), window);
  }
  for (const int32_t window : layer_windows.subspan(spec.first_layer, spec.num_layers)) {
    const int32_t place = num_dealt[window]++, num_groups = ceil_div(counts[window], size);
    plan.layer_places.push_back({.group = first_group[window] + place % num_groups, .index = place / num_groups});
    plan.layers_per_group = std::max(plan.layers_per_group, place / num_groups + 1);
  }
}

class Planner {
 public:
  // A draft model keeps the pages behind its windows, since each rejected draft sends it back.
  Planner(const ModelSpec& spec, const Backend& backend, const MemoryOptions& options, bool is_draft = false)
      : spec_(spec), backend_(backend), options_(options) {
    base_.device = backend.info();
    base_.device.free_bytes = options.free_bytes.value_or(base_.device.free_bytes);
    base_.dtype = options.dtype;
    base_.deterministic = options.deterministic;
    base_.kv_dtype = options.kv_dtype.value_or(options.dtype);
    base_.page_size = options.page_size;
    base_.max_adapter_rank = options.max_adapter_rank;
    base_.weight_bytes = weights_bytes(spec, backend, options.dtype);
    base_.adapter_bytes = options.adapter_bytes;
    const double share_bytes = static_cast<double>(base_.device.free_bytes) * options.memory_fraction;
    base_.budget_bytes = std::min(static_cast<int64_t>(share_bytes), usable_bytes(base_.device));

    std::vector<int32_t> windows;
    windows.reserve(spec.whole_model().layers.size());
    for (const LayerSpec& layer : spec.whole_model().layers) {
      windows.push_back(!is_draft && layer.window < options.max_context.value_or(spec.max_context) ? layer.window : 0);
    }
    group_layers(windows, spec, base_);
    layout_ = base_.layout();
    if (options.draft == nullptr) return;
    const MemoryOptions of_draft{.dtype = options.dtype,
                                 .max_batch = std::clamp(options.max_speculative_tokens / 2, 1, options.max_batch),
                                 .max_step_tokens = options.max_step_tokens,
                                 .page_size = options.page_size,
                                 .kv_dtype = options.kv_dtype};
    draft_ = std::make_unique<Planner>(*options.draft, backend, of_draft, true);
  }

  MemoryPlan plan() const {
    int32_t longest = spec_.max_context;
    if (options_.kv_tokens) longest = static_cast<int32_t>(std::min<int64_t>(longest, context_in(*options_.kv_tokens)));
    if (options_.max_context > longest) {
      fail("--kv-tokens is {}, too few for one sequence of --max-context {}. Raise the first or lower the second.",
           *options_.kv_tokens, *options_.max_context);
    }
    if (options_.max_context) longest = *options_.max_context;
    const bool is_free = !options_.max_context && !options_.kv_tokens;
    int32_t shortest = is_free ? std::min(longest, std::max(options_.page_size, 2)) : longest;
    check_indices(longest);
    if (options_.shared_context) shortest = longest = *options_.shared_context;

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
    if (options_.shared_pages) {
      set_pages(best, *options_.shared_pages);
    } else if (!options_.kv_tokens) {
      grow_cache(best);
    }
    return best;
  }

 private:
  static bool is_affordable(const MemoryPlan& plan) { return plan.total_bytes() <= plan.budget_bytes; }

  int64_t page_bytes() const {
    return base_.layers_per_group * kv_page_bytes(spec_.heads, base_.page_size, base_.kv_dtype);
  }

  // The longest sequence that a cache of this size holds.
  int64_t context_in(int64_t kv_tokens) const {
    const int64_t each = layout_.pages_for(kv_tokens);
    const int64_t one_window = layout_.pages_for(layout_.widest_window()) + 1;
    if (layout_.widest_window() == 0 || each < one_window) return kv_tokens;
    const int64_t num_full = layout_.num_full_groups();
    if (num_full == 0) return max_index;
    return (each + (layout_.num_groups() - num_full) * (each - one_window) / num_full) * layout_.page_size;
  }

  void set_pages(MemoryPlan& plan, int64_t num_pages) const {
    plan.num_pages = static_cast<int32_t>(num_pages);
    plan.kv_bytes = num_pages * page_bytes();
    if (!draft_) return;
    MemoryPlan draft = draft_->least_for(std::min(plan.limits.max_context, draft_->spec_.max_context));
    draft_->set_pages(draft, num_pages / layout_.num_groups());
    plan.draft = std::make_shared<const MemoryPlan>(std::move(draft));
  }

  void check_indices(int32_t context) const {
    const auto pages_for = [this](int64_t tokens) { return int64_t{layout_.num_groups()} * layout_.pages_for(tokens); };
    if (options_.max_batch * pages_for(context) > max_index ||
        pages_for(options_.kv_tokens.value_or(context)) > max_index / options_.page_size) {
      fail(
          "{} sequences of {} tokens in pages of {} are more than a step can describe. Lower --max-batch or "
          "--max-context{}, or raise --page-size.",
          options_.max_batch, context, options_.page_size, options_.kv_tokens ? " and --kv-tokens" : "");
    }
  }

  // The smallest plan that serves this context.
  MemoryPlan least_for(int32_t context) const {
    MemoryPlan plan = base_;
    const int64_t batch_tokens = int64_t{options_.max_batch} * context;
    plan.limits = {.max_tokens = static_cast<int32_t>(std::min<int64_t>(options_.max_step_tokens, batch_tokens)),
                   .max_slices = std::min(options_.max_batch, options_.max_step_tokens),
                   .max_context = context};
    plan.limits.max_samples =
        std::max(plan.limits.max_slices, std::min(options_.max_speculative_tokens, plan.limits.max_tokens));
    Workspace measure;
    carve_step_memory(measure, spec_, backend_, plan);
    plan.workspace_bytes = measure.used_bytes();
    set_pages(plan, options_.kv_tokens ? int64_t{layout_.num_groups()} * layout_.pages_for(*options_.kv_tokens)
                                       : layout_.pages_needed(context, plan.limits.max_tokens));
    return plan;
  }

  // Up to what a full batch can use. It grows by a page for each group and one for the draft model at a time.
  void grow_cache(MemoryPlan& plan) const {
    int64_t spare_bytes = plan.budget_bytes - plan.total_bytes();
    if (!plan.device.is_gpu) spare_bytes = std::clamp<int64_t>(cpu_kv_bytes - plan.kv_bytes, 0, spare_bytes);
    const int64_t round_bytes = layout_.num_groups() * page_bytes() + (draft_ ? draft_->page_bytes() : 0);
    const int64_t affordable = plan.num_pages + spare_bytes / round_bytes * layout_.num_groups();
    const int64_t full_batch = int64_t{plan.limits.max_slices} * plan.num_pages;
    set_pages(plan, std::min({affordable, full_batch, max_index / plan.page_size}));
  }

  const char* way_out(const MemoryPlan& plan) const {
    if (plan.weight_bytes > plan.budget_bytes) {
      if (plan.total_bytes() <= usable_bytes(plan.device)) return "Raise --memory-fraction.";
      return plan.dtype == DType::fp32
                 ? "Use --dtype bf16, a smaller model or a device with more free memory."
                 : "Use --quantize, a smaller model or a device with more free memory, or divide it with --tp or --pp.";
    }
    const int64_t extra_bytes = plan.adapter_bytes + (plan.draft ? plan.draft->weight_bytes : 0);
    if (plan.weight_bytes + extra_bytes > plan.budget_bytes) return "Use fewer adapters or a smaller --draft.";
    if (plan.weight_bytes + extra_bytes + plan.workspace_bytes + page_bytes() <= plan.budget_bytes) {
      if (options_.kv_tokens) return "Lower --kv-tokens, or leave it out.";
      if (options_.max_context) return "Lower --max-context, or leave it out to get the longest that fits.";
    }
    return "Lower --max-step-tokens or --max-batch, or raise --memory-fraction.";
  }

  std::string describe_shortfall(const MemoryPlan& plan) const {
    std::string extras;
    if (plan.adapter_bytes > 0) extras += format_text(", {} of adapters", format_bytes(plan.adapter_bytes));
    if (plan.draft) extras += format_text(", {} for the draft model", format_bytes(plan.draft_bytes()));
    return format_text(
        "the model does not fit on {}: it needs {} ({} of {} weights, {} of workspace, {} of KV cache for {} "
        "tokens{}), "
        "but may use {} of the {} that are free (--memory-fraction {}). {}",
        plan.device.name, format_bytes(plan.total_bytes()), format_bytes(plan.weight_bytes), name_of(plan.dtype),
        format_bytes(plan.workspace_bytes), format_bytes(plan.kv_bytes), plan.kv_tokens(), extras,
        format_bytes(plan.budget_bytes), format_bytes(plan.device.free_bytes), options_.memory_fraction, way_out(plan));
  }

  const ModelSpec& spec_;
  const Backend& backend_;
  MemoryOptions options_;
  MemoryPlan base_;  // the parts that do not depend on the context
  PageLayout layout_;
  std::unique_ptr<Planner> draft_;
};

}  // namespace

MemoryPlan plan_memory(const ModelSpec& spec, const Backend& backend, const MemoryOptions& options) {
  if (options.max_context && *options.max_context > spec.max_context) {
    fail("--max-context is {}, but the model was made for at most {} tokens. Lower it, or leave it out.",
         *options.max_context, spec.max_context);
  }
  return Planner(spec, backend, options).plan();
}

}  // namespace tessera
