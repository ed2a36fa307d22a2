#include "model/shard.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <string>

#include "base/format.h"
#include "model/layout.h"

namespace tessera {
namespace {

// A group that two ranks share becomes several smaller ones, each with its scale.
int32_t shared_group_size(const Quantization& how, int32_t num_inputs) {
  return how.group_size == 0 ? 0 : std::gcd(how.group_size, num_inputs);
}

// Empty if a rank can hold its part of the projection's inputs.
std::string why_inputs_stay_whole(const ProjectionFormat& format, int32_t num_inputs, int32_t tp) {
  const Quantization& how = format.quantization;
  if (format.ordered && how.input != InputCodes::none) return "its weights have both an act-order and 8-bit inputs";
  const int32_t unit = how.input == InputCodes::fp8 && how.group_size % 128 == 0 ? 128 : 32;
  if (shared_group_size(how, num_inputs / tp) % unit == 0) return {};
  return format_text("a projection's {} inputs, quantized in groups of {}, must fall in parts that are multiples of {}",
                     num_inputs, how.group_size, unit);
}

// Empty if the layers can be shared by so many ranks.
std::string why_not_shared(const ModelSpec& whole, int32_t tp) {
  if (tp == 1) return {};
  const Heads heads = whole.heads;
  if (heads.num_query % tp != 0) return format_text("it has {} attention heads", heads.num_query);
  if (heads.num_kv % tp != 0 && tp % heads.num_kv != 0) return format_text("it has {} KV heads", heads.num_kv);
  if ((tp - 1) * ceil_div(whole.vocab_size, tp) >= whole.vocab_size) {
    return format_text("it has only {} token ids", whole.vocab_size);
  }
  for (const LayerSpec& layer : whole.layers) {
    for (const Site site : {Site::attention_out, Site::mlp_out}) {
      const int32_t num_inputs = shape_of(whole, layer, site).num_inputs;
      if (num_inputs % tp != 0) return format_text("its feed-forward layers have {} columns", num_inputs);
      if (std::string reason = why_inputs_stay_whole(layer.formats[site], num_inputs, tp); !reason.empty()) {
        return reason;
      }
    }
  }
  return {};
}

int64_t bits_of(const Weight& weight) {
  const Codes codes = weight.quantization.codes;
  const int64_t each = codes == Codes::none ? 16 : codes == Codes::int4 ? 4 : 8;
  return each * weight.num_experts * weight.num_outputs * weight.num_inputs;
}

}  // namespace

void check_split(const ModelSpec& whole, int32_t tp, int32_t pp) {
  if (const std::string reason = why_not_shared(whole, tp); !reason.empty()) {
    std::string choices = "1";
    for (int32_t other = 2; other <= std::min(whole.heads.num_query, max_ranks); ++other) {
      if (why_not_shared(whole, other).empty()) choices += format_text(", {}", other);
    }
    fail("--tp {} does not divide this model: {}. Use --tp {}; --pp can be up to {} with any of these.", tp, reason,
         choices, whole.num_layers);
  }
  if (pp > whole.num_layers) {
    fail("--pp {} does not divide this model: it has {} layers. Use --pp 1 to {}.", pp, whole.num_layers,
         whole.num_layers);
  }
}

std::vector<int32_t> stage_bounds(const ModelSpec& whole, int32_t pp) {
  const int64_t table = bits_of({.num_outputs = whole.vocab_size, .num_inputs = whole.width});
  std::vector<int64_t> before{table};  // each layer
  for (const LayerSpec& layer : whole.layers) {
    int64_t sum = before.back();
    for (const Site site : sites) sum += bits_of(shape_of(whole, layer, site));
    before.push_back(sum);
  }
  const int64_t total = before.back() + table;
  std::vector<int32_t> bounds{0};
  for (int32_t stage = 1; stage < pp; ++stage) {
    const auto miss = [&](int64_t bits) { return std::abs(bits - total / pp * stage); };
    const auto best =
        std::ranges::min_element(before.begin() + bounds.back() + 1, before.end() - (pp - stage), {}, miss);
    bounds.push_back(static_cast<int32_t>(best - before.begin()));
  }
  bounds.push_back(whole.num_layers);
  return bounds;
}

ModelSpec shard_of(const ModelSpec& whole, const World& world) {
  ModelSpec spec = whole;
  spec.world = world;
  if (world.size() == 1) return spec;
  spec.whole = std::make_shared<const ModelSpec>(whole);

  const std::vector<int32_t> bounds = stage_bounds(whole, world.pp);
  spec.first_layer = bounds[world.pipeline_rank()];
  spec.num_layers = bounds[world.pipeline_rank() + 1] - spec.first_layer;
  const auto first_layer = whole.layers.begin() + spec.first_layer;
  spec.layers.assign(first_layer, first_layer + spec.num_layers);
  if (world.tp == 1) return spec;

  spec.heads.num_query /= world.tp;
  spec.heads.num_kv = std::max(1, whole.heads.num_kv / world.tp);
  spec.mlp_width /= world.tp;
  spec.experts.mlp_width /= world.tp;
  if (!whole.slopes.empty()) {
    const auto first_slope = whole.slopes.begin() + world.tensor_rank() * spec.heads.num_query;
    spec.slopes.assign(first_slope, first_slope + spec.heads.num_query);
  }
  for (LayerSpec& layer : spec.layers) {
    for (const Site site : {Site::attention_out, Site::mlp_out}) {
      Quantization& how = layer.formats[site].quantization;
      how.group_size = shared_group_size(how, shape_of(spec, layer, site).num_inputs);
    }
  }
  return spec;
}

IdRange ids_of(const ModelSpec& spec) {
  const int32_t each = ceil_div(spec.vocab_size, spec.world.tp);
  const int32_t first = spec.world.tensor_rank() * each;
  return {.first = first, .count = std::min(each, spec.vocab_size - first), .padded_count = each};
}

}  // namespace tessera
