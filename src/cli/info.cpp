// `tessera info`: a model's architecture, and the memory plan that the engine would follow.
#include <nlohmann/json.hpp>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/file.h"
#include "cli/loading.h"
#include "model/spec.h"

namespace tessera::cli {
namespace {

Json describe(const ModelSpec& spec, const MemoryPlan& plan) {
  Json facts = {
      {"family", spec.family},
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
      {"kv_dtype", name_of(plan.kv_dtype)},
      {"max_context", plan.limits.max_context},
      {"max_batch", plan.limits.max_slices},
      {"max_step_tokens", plan.limits.max_tokens},
      {"page_size", plan.page_size},
      {"kv_tokens", plan.kv_tokens()},
      {"weight_bytes", plan.weight_bytes},
      {"workspace_bytes", plan.workspace_bytes},
      {"kv_bytes", plan.kv_bytes},
      {"total_bytes", plan.total_bytes()},
      {"budget_bytes", plan.budget_bytes},
      {"fits", plan.fits()},
  };
  if (!plan.fits()) facts["shortfall"] = plan.shortfall;
  return facts;
}

std::string as_table(const Json& facts) {
  std::string table;
  for (const auto& [name, value] : facts.items()) {
    std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (name.ends_with("_bytes")) text = format_bytes(value.get<uint64_t>());
    table += format_text("{:21}{}\n", name, text);
  }
  return table;
}

}  // namespace

int info(const ModelArguments& model, bool json) {
  const std::filesystem::path folder = fetch_model(model.name, {.tokenizer = false, .weights = false});
  check_chat_template(folder, model.chat_template);
  const Json facts = describe(read_model_spec(folder), plan_for(folder, model.engine));
  File::standard_output().write(json ? facts.dump() + '\n' : as_table(facts));
  return exit_success;
}

}  // namespace tessera::cli
