// `tessera info`: a model's architecture, and the memory plan that the engine would follow.
#include <nlohmann/json.hpp>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/file.h"
#include "cli/loading.h"
#include "model/shard.h"
#include "model/spec.h"
#include "model/weights.h"

namespace tessera::cli {
namespace {

Json describe_rank(const ModelSpec& shard, const MemoryPlan& plan) {
  return {
      {"rank", shard.world.rank},          {"first_layer", shard.first_layer},        {"num_layers", shard.num_layers},
      {"weight_bytes", plan.weight_bytes}, {"workspace_bytes", plan.workspace_bytes}, {"kv_bytes", plan.kv_bytes},
      {"total_bytes", plan.total_bytes()}, {"budget_bytes", plan.budget_bytes}};
}

// With several ranks, the sizes at the top are their sums.
void add_ranks(const ModelSpec& spec, const MemoryPlan& plan, const EngineOptions& options, Json& facts) {
  facts["tp"] = options.tp;
  facts["pp"] = options.pp;
  for (int32_t rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    const Json own = describe_rank(shard_of(spec, {options.tp, options.pp, rank}), plan.ranks[rank]);
    facts["ranks"].push_back(own);
    if (rank == 0) continue;
    facts["adapter_bytes"] = facts["adapter_bytes"].get<int64_t>() + plan.ranks[rank].adapter_bytes;
    for (const auto& [name, value] : own.items()) {
      if (name.ends_with("_bytes")) facts[name] = facts[name].get<int64_t>() + value.get<int64_t>();
    }
  }
}

Json describe(const ModelSpec& spec, const MemoryPlan& plan, const EngineOptions& options) {
  Json facts = {
      {"family", spec.family},
      {"num_parameters", count_parameters(spec)},
      {"num_layers", spec.num_layers},
      {"hidden_size", spec.width},
      {"intermediate_size", spec.mlp_width},
      {"num_attention_heads", spec.heads.num_query},
      {"num_key_value_heads", spec.heads.num_kv},
      {"head_dim", spec.heads.size},
      {"vocab_size", spec.vocab_size},
      {"tied_head", spec.tied_head},
      {"model_max_context", spec.max_context},
      {"device", plan.device.name},
      {"dtype", name_of(plan.dtype)},
      {"quantization", spec.quantization.describe()},
      {"kv_dtype", name_of(plan.kv_dtype)},
      {"max_context", plan.limits.max_context},
      {"max_batch", plan.limits.max_slices},
      {"max_step_tokens", plan.limits.max_tokens},
      {"page_size", plan.page_size},
      {"kv_tokens", plan.kv_tokens()},
      {"weight_bytes", plan.weight_bytes},
      {"workspace_bytes", plan.workspace_bytes},
      {"kv_bytes", plan.kv_bytes},
      {"adapter_bytes", plan.adapter_bytes},
      {"draft_bytes", plan.draft_bytes()},
      {"total_bytes", plan.total_bytes()},
      {"budget_bytes", plan.budget_bytes},
      {"fits", plan.fits()},
  };
  if (spec.experts.count > 0) facts["num_experts"] = spec.experts.count;
  if (options.attention_window) facts["attention_window"] = *options.attention_window;
  if (!options.draft.empty()) facts["draft"] = options.draft;
  for (const AdapterOption& adapter : options.adapters) facts["adapters"].push_back(adapter.name);
  if (!spec.notice.empty()) facts["notice"] = spec.notice;
  if (!plan.fits()) facts["shortfall"] = plan.shortfall;
  if (!plan.ranks.empty()) add_ranks(spec, plan, options, facts);
  return facts;
}

std::string text_of(const std::string& name, const Json& value) {
  if (name.ends_with("_bytes")) return format_bytes(value.get<uint64_t>());
  return value.is_string() ? value.get<std::string>() : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// A line for each, under a line of headings.
std::string ranks_as_table(const Json& ranks) {
  std::string table;
  for (const auto& [name, value] : ranks.front().items()) table += "  " + name;
  table = '\n' + table.substr(2) + '\n';
  for (const Json& rank : ranks) {
    std::string line;
    for (const auto& [name, value] : rank.items()) line += format_text("  {:>{}}", text_of(name, value), name.size());
    table += line.substr(2) + '\n';
  }
  return table;
}

std::string as_table(const Json& facts) {
  std::string table;
  for (const auto& [name, value] : facts.items()) {
    table += name == "ranks" ? ranks_as_table(value) : format_text("{:21}{}\n", name, text_of(name, value));
  }
  return table;
}

}  // namespace

int info(const ModelArguments& model, bool json) {
  const std::filesystem::path folder = fetch_model(model.name, {.tokenizer = false, .weights = false});
  check_chat_template(folder, model.chat_template);
  const ModelSpec spec = read_model_spec(folder, {model.engine.quantize, model.engine.group_size});
  const Json facts = describe(spec, plan_for(folder, model.engine), model.engine);
  File::standard_output().write(json ? facts.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n'
                                     : as_table(facts));
  return exit_success;
}

}  // namespace tessera::cli
