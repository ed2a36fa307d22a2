// Names and describes each metric.
#include "server/metrics.h"

#include <algorithm>

#include "base/format.h"
#include "engine/engine.h"

namespace tessera::server {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return format_text("# HELP tessera_{0} {2}\n# TYPE tessera_{0} {1}\n", name, type, help);
}

template <class Number>
std::string sample(std::string_view name, std::string_view help, Number value) {
  return heading(name, name.ends_with("_total") ? "counter" : "gauge", help) +
         format_text("tessera_{} {}\n", name, value);
}

}  // namespace

void Histogram::observe(Clock::duration duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  ++counts_[std::ranges::lower_bound(bounds_s, seconds) - bounds_s.begin()];
  sum_s_ += seconds;
}

std::string Histogram::text(std::string_view name, std::string_view help) const {
  std::string text = heading(name, "histogram", help);
  int64_t count = 0;
  for (size_t i = 0; i < counts_.size(); ++i) {
    count += counts_[i];
    const std::string bound = i < bounds_s.size() ? format_text("{}", bounds_s[i]) : "+Inf";
    text += format_text("tessera_{}_bucket{{le=\"{}\"}} {}\n", name, bound, count);
  }
  return text + format_text("tessera_{0}_sum {1}\ntessera_{0}_count {2}\n", name, sum_s_.load(), count);
}

std::string Metrics::text(const Engine* engine) const {
  const EngineStatistics now = engine != nullptr ? engine->statistics() : EngineStatistics{};
  const double kv_usage =
      engine != nullptr ? static_cast<double>(now.num_used_pages) / engine->memory_plan().num_pages : 0;

  std::string text = sample("sequences_open", "Sequences from arrival to last byte.", num_open_sequences.load());
  text += sample("sequences_waiting", "Sequences in the engine's queue.", now.num_waiting);
  text += sample("sequences_running", "Sequences in the batch.", now.num_running);
  text += sample("kv_cache_usage_ratio", "Share of the KV cache that sequences hold.", kv_usage);
  text += sample("steps_total", "Steps of the engine.", now.num_steps);
  text += sample("prompt_tokens_total", "Prompt tokens, cached or not.", now.num_prompt_tokens);
  text += sample("cached_tokens_total", "Prompt tokens found in the prefix cache.", now.num_cached_tokens);
  text += sample("generated_tokens_total", "Generated tokens.", now.num_generated_tokens);
  text += sample("draft_tokens_total", "Draft tokens that were checked.", now.num_draft_tokens);
  text += sample("accepted_draft_tokens_total", "Draft tokens that were kept.", now.num_accepted_draft_tokens);
  text += sample("preemptions_total", "Times that a sequence lost its KV pages to older ones.", now.num_preemptions);
  text += heading("errors_total", "counter", "Error objects sent, by HTTP status.");
  for (const auto& [status, count] : errors_by_status) {
    text += format_text("tessera_errors_total{{status=\"{}\"}} {}\n", status, count);
  }
  text += first_token.text("first_token_seconds", "Time from a request's arrival to a sequence's first token.");
  return text + token_gap.text("token_gap_seconds", "Time between two tokens of a sequence.");
}

}  // namespace tessera::server
