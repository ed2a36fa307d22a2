// Reads the settings of compressed-tensors, AutoAWQ, GPTQ, ModelOpt, and transformers' own FP8 formats.
#include "checkpoint/quantization_rules.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "base/format.h"
#include "checkpoint/settings.h"
#include "text/tokenizer/pattern.h"

namespace tessera {
namespace {

using Rules = std::vector<QuantizationRule>;
using Matcher = std::function<bool(std::string_view)>;

constexpr Quantization fp8{Codes::fp8, InputCodes::fp8};

bool any_module(std::string_view /*module*/) { return true; }

// Makers spell their choices in either case.
std::string choice(const Settings& settings, const char* key, std::string_view fallback) {
  std::string text = settings.text(key).value_or(std::string(fallback));
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

// As Python's re.match.
Matcher starts_like(const Settings& settings, const char* key, std::string_view source) {
  try {
    return [pattern = Pattern::regex(format_text("\\A(?:{})", source))](std::string_view module) {
      return pattern.occurs_in(module);
    };
  } catch (const Error& error) {
    settings.refuse(key, format_text("but {:?} cannot be used: {}", source, error.what()));
  }
}

// Whole parts of a name, anywhere in it: "mlp.gate" is in "layers.0.mlp.gate", but not in "layers.0.mlp.gate_proj".
Matcher has_parts(const std::string& parts) {
  return [parts](std::string_view module) {
    for (size_t at = module.find(parts); at != std::string_view::npos; at = module.find(parts, at + 1)) {
      const size_t end = at + parts.size();
      if ((at == 0 || module[at - 1] == '.' || parts.starts_with('.')) &&
          (end == module.size() || module[end] == '.' || parts.ends_with('.'))) {
        return true;
      }
    }
    return false;
  };
}

// transformers' lists of modules to leave plain hold names, parts of names and regular expressions.
void skip(const Settings& settings, const char* key, Rules& rules) {
  for (const std::string& entry : settings.texts(key)) {
    const bool is_regex = entry.find_first_of("*+?[(|\\^$") != std::string::npos;
    rules.push_back({is_regex ? starts_like(settings, key, entry) : has_parts(entry), {}});
  }
}

void check_supported(const Settings& settings, const char* key, const Quantization& quantization) {
  if (const std::string_view reason = why_unsupported(quantization); !reason.empty()) {
    settings.refuse(key, format_text("but {}", reason));
  }
}

int32_t read_group_size(const Settings& settings, int32_t fallback) {
  return std::max(0, settings.integer("group_size", -1, max_group_size).value_or(fallback));
}

void read_block(const Settings& settings, const char* key, ModuleFormat& format) {
  const std::vector<int32_t> block = settings.integers(key, 1, max_group_size);
  if (block.size() != 2) settings.refuse(key, "but it must be a block's rows and columns");
  format.scale_rows = block[0];
  format.quantization.group_size = block[1];
}

// compressed-tensors

bool is_fp8(const Settings& arguments) {
  const std::string type = choice(arguments, "type", "int");
  if (type != "int" && type != "float") arguments.refuse("type", "but it must be int or float");
  return type == "float";
}

void read_weight_arguments(const Settings& weights, ModuleFormat& format) {
  Quantization& how = format.quantization;
  const int32_t bits = weights.integer("num_bits", 1, 64).value_or(8);
  if (bits != 8 && (bits != 4 || is_fp8(weights))) {
    weights.refuse("num_bits", "but only FP8, INT8 and INT4 weights are supported");
  }
  how.codes = is_fp8(weights) ? Codes::fp8 : bits == 8 ? Codes::int8 : Codes::int4;
  how.zero_points = !weights.flag("symmetric").value_or(true);
  if (weights.flag("dynamic").value_or(false)) weights.refuse("dynamic", "but weights need stored scales");

  const int32_t group_size = weights.integer("group_size", -1, max_group_size).value_or(0);
  const std::string strategy = choice(weights, "strategy",
                                      group_size > 0   ? "group"
                                      : group_size < 0 ? "channel"
                                                       : "tensor");
  if (strategy == "tensor") {
    format.scale_rows = 0;
  } else if (strategy == "group") {
    if (group_size <= 0) weights.refuse("group_size", "but groups need a size");
    how.group_size = group_size;
    format.ordered = weights.equals("actorder", "true") || weights.equals("actorder", R"("group")") ||
                     weights.equals("actorder", R"("dynamic")");
  } else if (strategy == "block") {
    read_block(weights, "block_structure", format);
  } else if (strategy != "channel") {
    weights.refuse("strategy", "but only tensor, channel, group and block are supported");
  }
}

void read_input_arguments(const Settings& inputs, ModuleFormat& format) {
  if (inputs.integer("num_bits", 1, 64).value_or(8) != 8)
    inputs.refuse("num_bits", "but only 8-bit inputs are supported");
  if (!inputs.flag("symmetric").value_or(true))
    inputs.refuse("symmetric", "but inputs with zero points are not supported");
  format.quantization.input = is_fp8(inputs) ? InputCodes::fp8 : InputCodes::int8;
  format.static_inputs = !inputs.flag("dynamic").value_or(false);
  if (format.static_inputs && choice(inputs, "strategy", "tensor") != "tensor") {
    inputs.refuse("strategy", "but static inputs must have one scale for the whole tensor");
  }
}

ModuleFormat read_scheme(const Settings& config, const Settings& scheme) {
  const std::optional<Settings> weights = scheme.section("weights");
  if (!weights) scheme.refuse("weights", "but quantizing activations alone is not supported");
  if (scheme.has("output_activations")) scheme.refuse("output_activations", "which is not supported");
  ModuleFormat format;
  read_weight_arguments(*weights, format);
  if (const std::optional<Settings> inputs = scheme.section("input_activations")) read_input_arguments(*inputs, format);
  check_supported(scheme, "weights", format.quantization);

  const Settings& owner = scheme.has("format") ? scheme : config;
  const std::string name = choice(owner, "format", "");
  if (name == "pack-quantized" && format.quantization.codes != Codes::fp8) {
    format.storage = Storage::packed;
  } else if (name == "float-quantized" || name == "int-quantized" || name == "naive-quantized") {
    format.storage = Storage::bytes;
  } else {
    owner.refuse("format", "but only float-, int-, naive- and pack-quantized are supported");
  }
  return format;
}

Rules read_compressed_tensors(const Settings& config) {
  if (const auto sparsity = config.section("sparsity_config");
      sparsity && choice(*sparsity, "format", "dense") != "dense") {
    sparsity->refuse("format", "but sparse storage is not supported");
  }
  if (config.has("transform_config")) config.refuse("transform_config", "but transforms are not supported");
  if (const std::optional<Settings> cache = config.section("kv_cache_scheme")) {
    if (!is_fp8(*cache) || cache->integer("num_bits", 1, 64).value_or(8) != 8 ||
        choice(*cache, "strategy", "tensor") != "tensor") {
      config.refuse("kv_cache_scheme", "but only FP8 with one scale for each layer is supported");
    }
  }

  const std::optional<Settings> groups = config.section("config_groups");
  if (!groups) return {};
  Rules rules, by_regex, by_class;
  const auto add = [&](const char* key, const std::string& target, const ModuleFormat& format, Rules& regexes) {
    if (target.starts_with("re:")) {
      regexes.push_back({starts_like(config, key, target.substr(3)), format});
    } else if (target == "Linear") {
      by_class.push_back({any_module, format});
    } else {
      rules.push_back({[target](std::string_view module) { return module == target; }, format});
    }
  };
  for (const std::string& target : config.texts("ignore")) add("ignore", target, {}, rules);

  // A target belongs to the last group that lists it. Names come first, then regular expressions in sorted order, and
  // then classes.
  std::map<std::string, ModuleFormat> targets;
  for (const std::string& name : groups->keys()) {
    const std::optional<Settings> scheme = groups->section(name.c_str());
    if (!scheme || !scheme->has("targets")) groups->refuse(name.c_str(), "but a group needs targets");
    for (const std::string& target : scheme->texts("targets")) targets[target] = read_scheme(config, *scheme);
  }
  for (const auto& [target, format] : targets) add("config_groups", target, format, by_regex);
  rules.insert(rules.end(), by_regex.begin(), by_regex.end());
  rules.insert(rules.end(), by_class.begin(), by_class.end());
  return rules;
}

// The other makers

Rules read_awq(const Settings& config) {
  if (config.integer("bits", 1, 64).value_or(4) != 4) config.refuse("bits", "but only 4-bit AWQ is supported");
  for (const char* key : {"version", "format"}) {
    if (choice(config, key, "gemm") != "gemm") config.refuse(key, "but only AWQ's gemm packing is supported");
  }
  if (choice(config, "backend", "") == "llm-awq") config.refuse("backend", "but only AutoAWQ's packing is supported");
  const Quantization how{Codes::int4, InputCodes::none, true, read_group_size(config, 128)};
  check_supported(config, "group_size", how);
  Rules rules;
  skip(config, "modules_to_not_convert", rules);
  rules.push_back({any_module, {how, Storage::awq}});
  return rules;
}

// `settings` are the checkpoint's own, or those that override them for some modules.
ModuleFormat read_gptq_format(const Settings& config, const Settings& settings, Storage storage) {
  const auto owner = [&](const char* key) -> const Settings& { return settings.has(key) ? settings : config; };
  const int32_t bits = owner("bits").integer("bits", 1, 64).value_or(0);
  if (bits != 4 && bits != 8) owner("bits").refuse("bits", "but only 4-bit and 8-bit GPTQ are supported");
  const Quantization how{bits == 4 ? Codes::int4 : Codes::int8, InputCodes::none,
                         !owner("sym").flag("sym").value_or(true), read_group_size(owner("group_size"), 128)};
  check_supported(owner("group_size"), "group_size", how);
  return {.quantization = how,
          .storage = storage,
          .ordered = how.group_size != 0 && owner("desc_act").flag("desc_act").value_or(false) &&
                     !config.flag("static_groups").value_or(false)};
}

Rules read_gptq(const Settings& config) {
  const char* format_key = config.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string name = choice(config, format_key, "gptq");
  if (name != "gptq" && name != "gptq_v2") config.refuse(format_key, "but only gptq and gptq_v2 are supported");
  for (const char* key : {"is_marlin_format", "lm_head"}) {
    if (config.flag(key).value_or(false)) config.refuse(key, "which is not supported");
  }
  if (choice(config, "pack_dtype", "int32") != "int32") config.refuse("pack_dtype", "but only int32 is supported");
  const Storage storage = name == "gptq" ? Storage::gptq : Storage::gptq_v2;

  Rules rules;
  if (const std::optional<Settings> overrides = config.section("dynamic")) {
    std::vector<std::string> keys = overrides->keys();
    std::ranges::stable_partition(keys, [](const std::string& key) { return key.starts_with("-:"); });  // skips win
    for (const std::string& key : keys) {
      const bool skips = key.starts_with("-:");
      const Settings settings = overrides->section(key.c_str()).value_or(config);
      rules.push_back({starts_like(config, "dynamic", key.substr(skips || key.starts_with("+:") ? 2 : 0)),
                       skips ? ModuleFormat{} : read_gptq_format(config, settings, storage)});
    }
  }
  const ModuleFormat format = read_gptq_format(config, config, storage);
  const std::vector<std::string> listed = config.nested_texts("modules_in_block_to_quantize");
  for (const std::string& parts : listed) rules.push_back({has_parts(parts), format});
  if (listed.empty()) rules.push_back({any_module, format});
  return rules;
}

Rules read_fp8(const Settings& config) {
  if (choice(config, "fmt", "e4m3") != "e4m3") config.refuse("fmt", "but only e4m3 is supported");
  const std::string scheme = choice(config, "activation_scheme", "dynamic");
  if (scheme != "dynamic" && scheme != "static") config.refuse("activation_scheme", "but it must be dynamic or static");
  ModuleFormat format{fp8, Storage::bytes, 0, scheme == "static"};
  if (config.has("weight_block_size")) read_block(config, "weight_block_size", format);
  check_supported(config, "weight_block_size", format.quantization);
  Rules rules;
  skip(config, "modules_to_not_convert", rules);
  skip(config, "ignored_layers", rules);
  rules.push_back({any_module, format});
  return rules;
}

Rules read_fbgemm(const Settings& config) {
  Rules rules;
  skip(config, "modules_to_not_convert", rules);
  rules.push_back({any_module, {fp8, Storage::bytes}});
  return rules;
}

Rules read_modelopt(const Settings& config) {
  if (choice(config, "kv_cache_quant_algo", "fp8") != "fp8") {
    config.refuse("kv_cache_quant_algo", "but only FP8 is supported");
  }
  if (!config.has("quant_algo")) return {};
  const std::string algorithm = choice(config, "quant_algo", "");
  if (algorithm != "fp8" && algorithm != "fp8_per_channel_per_token") {
    config.refuse("quant_algo", "but only FP8 and FP8_PER_CHANNEL_PER_TOKEN are supported");
  }
  Rules rules;
  for (const char* key : {"exclude_modules", "ignore"}) {
    for (const std::string& glob : config.texts(key)) {
      std::string source;
      for (const char letter : glob) source += letter == '*' ? ".*" : letter == '.' ? "\\." : std::string(1, letter);
      rules.push_back(
          {glob.find('*') == std::string::npos ? has_parts(glob) : starts_like(config, key, source + "$"), {}});
    }
  }
  const bool per_tensor = algorithm == "fp8";
  rules.push_back({any_module, {fp8, Storage::bytes, per_tensor ? 0 : 1, per_tensor}});
  return rules;
}

}  // namespace

Rules read_quantization_rules(const std::filesystem::path& folder) {
  const Settings model(folder / "config.json");
  if (model.has("quantization")) model.refuse("quantization", "but MLX's quantized models are not supported");
  std::optional<Settings> config = model.section("quantization_config");
  if (!config) config = model.section("compression_config");
  if (!config) {
    if (!std::filesystem::exists(folder / modelopt_settings_file)) return {};
    const Settings file(folder / modelopt_settings_file);
    return read_modelopt(file.section("quantization").value_or(file));
  }
  const std::string method = choice(*config, "quant_method", config->has("quant_algo") ? "modelopt" : "");
  if (method == "compressed-tensors") return read_compressed_tensors(*config);
  if (method == "awq") return read_awq(*config);
  if (method == "gptq") return read_gptq(*config);
  if (method == "fp8") return read_fp8(*config);
  if (method == "fbgemm_fp8") return read_fbgemm(*config);
  if (method == "modelopt") return read_modelopt(*config);
  config->refuse("quant_method", "but only compressed-tensors, awq, gptq, fp8, fbgemm_fp8 and modelopt are supported");
}

}  // namespace tessera
