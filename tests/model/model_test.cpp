// What config.json and a checkpoint's tensors must be, and how weights reach a back end. The maths is checked against
// transformers, in test_logits.py.
#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/format.h"
#include "checkpoint/scratch_folder.h"
#include "cpu/cpu_backend.h"
#include "model/adapters.h"
#include "model/weights.h"

namespace tessera {
namespace {

using testing::HasSubstr;

ModelSpec spec_of(const std::string& model_type, const std::string& settings) {
  const ScratchFolder folder;
  folder.write("config.json", format_text(R"({{"model_type":"{}",{}}})", model_type, settings));
  return read_model_spec(folder.path());
}

TEST(ModelSpec, UnsupportedAndAbsurdSettingsAreRefusedByName) {
  const std::array<const char*, 3> cases[] = {
      {"phimoe", R"("vocab_size":8)", R"(model_type = "phimoe")"},
      {"llama", R"("quantization_config":{"quant_method":"bitsandbytes"})", "quantization_config"},
      {"llama", R"("rope_scaling":{"type":"dynamic","factor":4})", R"(rope_scaling.type = "dynamic")"},
      {"llama", R"("rope_parameters":{"rope_type":"linear"})", "no rope_parameters.factor"},
      {"llama", R"("rope_parameters":{"full_attention":{"rope_theta":5}})", "rope_parameters.full_attention"},
      {"llama", R"("rope_scaling":{"rope_type":"llama3"})", "no rope_scaling.factor"},
      {"llama", R"("rope_scaling":"llama3")", "rope_scaling"},
      {"llama", R"("rope_theta":0)", "rope_theta"},
      {"llama", R"("partial_rotary_factor":0.5)", "partial_rotary_factor"},
      {"llama", R"("rope_parameters":{"partial_rotary_factor":0.5})", "partial_rotary_factor"},
      {"llama", R"("hidden_act":"relu2")", "hidden_act"},
      {"llama", R"("sliding_window":128)", "sliding_window"},
      {"llama", R"("is_causal":false)", "is_causal"},
      {"llama", R"("hidden_size":0)", "hidden_size"},
      {"llama", R"("hidden_size":"4096")", "hidden_size"},
      {"llama", R"("hidden_size":[])", "hidden_size"},
      {"llama", R"("vocab_size":4294967297)", "vocab_size"},
      {"llama", R"("num_hidden_layers":-1)", "num_hidden_layers"},
      {"llama", R"("intermediate_size":1.5)", "intermediate_size"},
      {"llama", R"("num_attention_heads":7)", "num_attention_heads"},
      {"llama", R"("num_key_value_heads":5)", "num_key_value_heads"},
      {"llama", R"("head_dim":63)", "head_dim"},
      {"llama", R"("rms_norm_eps":-1)", "rms_norm_eps"},
      {"llama", R"("tie_word_embeddings":"no")", "tie_word_embeddings"},
      {"qwen2", R"("layer_types":["full_attention"])", "layer_types"},
      {"qwen2", R"("layer_types":["linear_attention"])", "linear_attention"},
      {"mistral", R"("sliding_window":0)", "sliding_window"},
      {"mixtral", R"("num_experts_per_tok":9)", "num_experts_per_tok"},
      {"qwen3_moe", R"("num_experts":100000)", "num_experts"},
      {"phi3", R"("rope_scaling":{"type":"su","short_factor":[1],"long_factor":[1]})", "rope_scaling.short_factor"},
      {"phi3", R"("partial_rotary_factor":0.01)", "partial_rotary_factor"},
      {"gemma2", R"("use_bidirectional_attention":true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("rope_parameters":{"rope_theta":5})", "rope_parameters.rope_theta"},
      {"gemma3", R"("text_config":{"attn_logit_softcapping":50})", "text_config.attn_logit_softcapping"},
      {"gptj", R"("rotary_dim":512)", "rotary_dim"},
      {"gpt_neox", R"("rotary_pct":0)", "rotary_pct"},
      {"falcon", R"("new_decoder_architecture":true,"num_kv_heads":8)", "num_kv_heads"},
      {"falcon", R"("new_decoder_architecture":true,"parallel_attn":false)", "parallel_attn"},
      {"chatglm", R"("quantization_bit":4)", "quantization_bit"},
      {"chatglm", R"("pre_seq_len":128)", "pre_seq_len"},
      {"chatglm", R"("rope_ratio":16)", "Set _name_or_path"},
      {"chatglm", R"("rope_ratio":16,"_name_or_path":"output/checkpoint-500")", "Set _name_or_path"},
      {"chatglm", R"("position_encoding_2d":false)", "position_encoding_2d"},
      {"qwen3", R"("layer_types":["full_attention","sliding_attention"])", "sliding_attention"},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx":true)", "scale_attn_by_inverse_layer_idx"},
      {"gpt2", R"("add_cross_attention":true)", "add_cross_attention"},
      {"gpt2", R"("n_head":5)", "n_head"},
  };
  for (const auto& each : cases) EXPECT_THAT(error_of([&] { spec_of(each[0], each[1]); }), HasSubstr(each[2]));
  EXPECT_THAT(error_of([] { read_model_spec(ScratchFolder().path()); }), HasSubstr("has no config.json"));
}

TEST(ModelSpec, AWindowThatHidesNothingIsNone) {
  constexpr std::array<int32_t, 2> none{};
  EXPECT_EQ(workload_of(spec_of("qwen2", R"("use_sliding_window":false,"sliding_window":16)")).windows, none);
  EXPECT_EQ(workload_of(spec_of("qwen2", R"("use_sliding_window":true,"max_window_layers":32)")).windows, none);
  EXPECT_EQ(workload_of(spec_of("qwen3", R"("use_sliding_window":true,"sliding_window":null)")).windows, none);
  EXPECT_EQ(workload_of(spec_of("phi3", R"("sliding_window":4096)")).windows, none);
}

TEST(ModelSpec, LimitingAttentionOnlyNarrowsWindows) {
  ModelSpec spec = spec_of("gemma2", R"("sliding_window":100)");
  EXPECT_EQ(workload_of(spec).windows, (std::array{100, 0}));
  limit_attention(spec, 200);
  EXPECT_EQ(workload_of(spec).windows, (std::array{100, 200}));
  limit_attention(spec, 50);
  EXPECT_EQ(workload_of(spec).windows, (std::array{50, 50}));
}

TEST(ModelSpec, YarnLengthensTheContext) {
  const std::string yarn = R"("rope_scaling":{"type":"yarn","factor":4,"original_max_position_embeddings":32768})";
  EXPECT_EQ(spec_of("qwen3", R"("max_position_embeddings":40960,)" + yarn).max_context, 131072);
  EXPECT_EQ(spec_of("qwen3", R"("max_position_embeddings":163840,)" + yarn).max_context, 163840);
}

TEST(ModelSpec, ThetaSurvivesAScalingOverrideThatLacksIt) {
  const std::string scaling = R"("rope_scaling":{"type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4})";
  const ModelSpec overridden = spec_of("llama", R"("rope_parameters":{"rope_theta":5e5},)" + scaling);
  EXPECT_EQ(overridden.rope.frequencies, spec_of("llama", R"("rope_theta":5e5,)" + scaling).rope.frequencies);
  EXPECT_FLOAT_EQ(overridden.rope.frequencies.back(), std::pow(5e5, -126.0 / 128) / 8);
}

TEST(ModelSpec, SmallSettingsAreRead) {
  EXPECT_EQ(spec_of("llama", R"("torch_dtype":"float16")").stored_dtype, DType::fp16);
  EXPECT_EQ(spec_of("llama", R"("dtype":"bfloat16","torch_dtype":"float16")").stored_dtype, DType::bf16);
  EXPECT_EQ(spec_of("gpt2", R"("scale_attn_weights":false)").attention_scale, 1);
}

TEST(ModelSpec, FamiliesThatOverflowFp16AreNotGivenIt) {
  for (const char* family : {"gemma2", "gemma3_text", "glm4"}) {
    EXPECT_EQ(spec_of(family, R"("torch_dtype":"float16")").stored_dtype, DType::bf16) << family;
  }
  EXPECT_EQ(spec_of("gemma3", R"("dtype":"float16","text_config":{"vocab_size":8})").stored_dtype, DType::bf16);
}

TEST(ModelSpec, OnlyChatGlm2DividesPositionsByItsRopeRatio) {
  const auto fastest = [](const std::string& settings) { return spec_of("chatglm", settings).rope.frequencies[0]; };
  EXPECT_EQ(fastest(R"("rope_ratio":16,"_name_or_path":"ZhipuAI/ChatGLM2-6B-32K")"), 1.0f / 16);
  EXPECT_EQ(fastest(R"("rope_ratio":50,"_name_or_path":"ZhipuAI/ChatGLM3-6B-32K")"), 1);
  EXPECT_EQ(fastest(R"("rope_ratio":500,"padded_vocab_size":151552)"), 1);
  EXPECT_EQ(fastest(R"("rope_ratio":1)"), 1);
}

// DeepSeek-R1-0528-Qwen3-8B has one, which cancels YaRN's own factor.
TEST(ModelSpec, AnAttnFactorThatIsNotAppliedIsAnnounced) {
  const std::string yarn = R"("rope_scaling":{"rope_type":"yarn","factor":4,"attn_factor":0.8782488562869419)";
  EXPECT_THAT(spec_of("qwen3", yarn + "}").notice, HasSubstr("attention_factor = 1.0000"));
  EXPECT_EQ(spec_of("qwen3", yarn + R"(,"attention_factor":1})").notice, "");
}

TEST(ModelSpec, AByteOrderMarkAndCrlfChangeNothing) {
  const ScratchFolder folder;
  folder.write("config.json", "\xEF\xBB\xBF{\r\n\r\n\"model_type\": \"gpt2\"\r\n}\r\n\r\n");
  EXPECT_EQ(count_parameters(read_model_spec(folder.path())), 124'439'808);
}

// A one-layer GPT-2 whose files a test may alter. Tensors hold zeros, apart from the first byte.
class StoredModel : public testing::Test {
 protected:
  struct Tensor {
    std::vector<int64_t> shape;
    char first_byte = 0;
    std::string dtype = "F32";
  };

  Checkpoint open(int64_t vocab_size = 5) {
    folder_.write("config.json", format_text(R"({{"model_type":"gpt2","n_layer":1,"n_head":1,"n_embd":64,)"
                                             R"("n_inner":32,"n_positions":3,"vocab_size":{}}})",
                                             vocab_size));
    std::string header;
    std::map<int64_t, char> first_bytes;
    int64_t end = 0;
    for (const auto& [name, tensor] : tensors_) {
      std::string shape;
      int64_t bytes = 4;
      for (const int64_t size : tensor.shape) {
        shape += format_text("{}{}", shape.empty() ? "" : ",", size);
        bytes *= size;
      }
      header += format_text(R"({}"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", end == 0 ? "{" : ",",
                            name, tensor.dtype, shape, end, end + bytes);
      first_bytes[end] = tensor.first_byte;
      end += bytes;
    }
    const std::string start = safetensors_file(header + "}", "");
    {
      std::ofstream file(folder_.path() / single_weights_file, std::ios::binary);
      file << start;
      for (const auto& [offset, value] : first_bytes) file.seekp(std::ssize(start) + offset).put(value);
    }
    std::filesystem::resize_file(folder_.path() / single_weights_file, start.size() + end);
    return open_checkpoint(folder_.path());
  }

  std::string opening_error() {
    return error_of([&] { open(); });
  }

  ScratchFolder folder_;
  std::map<std::string, Tensor> tensors_{
      {"wte.weight", {{5, 64}}},
      {"wpe.weight", {{3, 64}}},
      {"ln_f.weight", {{64}}},
      {"ln_f.bias", {{64}}},
      {"h.0.ln_1.weight", {{64}}},
      {"h.0.ln_1.bias", {{64}}},
      {"h.0.ln_2.weight", {{64}}},
      {"h.0.ln_2.bias", {{64}}},
      {"h.0.attn.c_attn.weight", {{64, 192}}},
      {"h.0.attn.c_attn.bias", {{192}}},
      {"h.0.attn.c_proj.weight", {{64, 64}}},
      {"h.0.attn.c_proj.bias", {{64}}},
      {"h.0.mlp.c_fc.weight", {{64, 32}}},
      {"h.0.mlp.c_fc.bias", {{32}}},
      {"h.0.mlp.c_proj.weight", {{32, 64}}},
      {"h.0.mlp.c_proj.bias", {{64}}},
  };
};

TEST_F(StoredModel, AnyMissingMisshapenOrQuantizedTensorIsNamed) {
  const std::map<std::string, Tensor> whole = tensors_;
  for (const auto& [name, tensor] : whole) {
    tensors_.erase(name);
    EXPECT_THAT(opening_error(), HasSubstr("lacks the tensor transformer." + name));
    tensors_[name] = tensor;
    ++tensors_[name].shape[0];
    EXPECT_THAT(opening_error(), HasSubstr(name + " with shape"));
    tensors_[name] = {tensor.shape, 0, "I32"};
    EXPECT_THAT(opening_error(), HasSubstr(name + R"( as "I32")"));
    tensors_ = whole;
  }
}

TEST_F(StoredModel, AnUnusedTensorIsNamedUnlessItIsASavedMask) {
  tensors_["h.0.attn.bias"] = {{1, 1, 3, 3}, 0, "BOOL"};
  tensors_["h.0.attn.masked_bias"] = {};
  EXPECT_EQ(opening_error(), "no error");
  tensors_["h.1.attn.c_attn.bias"] = {{192}};
  EXPECT_THAT(opening_error(), HasSubstr(R"("h.1.attn.c_attn.bias", which this model does not use)"));
}

TEST_F(StoredModel, AHeadStaysTiedUnlessTheFilesHoldADifferentOne) {
  tensors_["lm_head.weight"] = {{5, 64}};
  EXPECT_TRUE(open().spec.tied_head);
  tensors_["lm_head.weight"].first_byte = 1;
  EXPECT_FALSE(open().spec.tied_head);
  tensors_.erase("wte.weight");
  EXPECT_TRUE(open().spec.tied_head);
}

int64_t peak_memory_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

TEST_F(StoredModel, LoadingReportsProgressAndKeepsLittleOfTheFileInMemory) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer's shadow memory counts as resident, and is many times what it shadows";
#endif
  constexpr int64_t vocab_size = 1 << 20;  // 256 MiB in the file, and half that when packed
  tensors_["wte.weight"].shape[0] = vocab_size;
  const Checkpoint checkpoint = open(vocab_size);
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  const int64_t peak_before = peak_memory_bytes();
  std::vector<double> fractions;
  const Weights weights = load_weights(checkpoint, *backend, DType::bf16, [&](auto, int64_t done, int64_t total) {
    fractions.push_back(static_cast<double>(done) / static_cast<double>(total));
  });
  EXPECT_LT(peak_memory_bytes() - peak_before, weights_bytes(checkpoint.spec, *backend, DType::bf16) + (96 << 20));
  EXPECT_LT(fractions.front(), 0.5);
  EXPECT_TRUE(std::ranges::is_sorted(fractions));
  EXPECT_EQ(fractions.back(), 1);
}

TEST(RandomWeights, FillThePlannedAllocationWithUnitGainsAndDistinctMatrices) {
  const ModelSpec spec = spec_of("qwen2", R"("vocab_size":9,"hidden_size":64,"intermediate_size":64,)"
                                          R"("num_hidden_layers":2,"num_attention_heads":1,"num_key_value_heads":1)");
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  const Weights weights = random_weights(spec, *backend, DType::fp32);
  const auto bytes_of = [&](const Weight& weight) {
    return std::span(static_cast<const std::byte*>(weight.data), backend->weight_bytes(weight));
  };
  EXPECT_EQ(weights.token_table.data, weights.memory.get());
  EXPECT_EQ(&bytes_of(weights.head).back() + 1, weights.memory.get() + weights_bytes(spec, *backend, DType::fp32));
  EXPECT_EQ(weights.layers[1].mlp_norm.gain[63], 1);
  EXPECT_EQ(weights.layers[1].qkv.bias[191], 0);
  EXPECT_EQ(weights.rope.frequencies[31], spec.rope.frequencies[31]);

  EXPECT_FALSE(std::ranges::equal(bytes_of(weights.layers[0].qkv.weight), bytes_of(weights.layers[1].qkv.weight)));
  const Weights again = random_weights(spec, *backend, DType::fp32);
  EXPECT_TRUE(std::ranges::equal(bytes_of(weights.layers[1].mlp_in.weight), bytes_of(again.layers[1].mlp_in.weight)));
}

// An adapter for a two-layer model of width 8, whose tensors hold ones.
class StoredAdapter : public testing::Test {
 protected:
  AdapterFiles open(const std::string& settings) {
    folder_.write("adapter_config.json", "{" + settings + "}");
    std::string header;
    std::vector<float> values;
    for (const auto& [name, shape] : tensors_) {
      const size_t begin = values.size();
      values.resize(begin + shape[0] * shape[1], 1);
      header += format_text(R"({}"{}":{{"dtype":"F32","shape":[{},{}],"data_offsets":[{},{}]}})", begin == 0 ? "" : ",",
                            name, shape[0], shape[1], 4 * begin, 4 * values.size());
    }
    const std::string data(reinterpret_cast<const char*>(values.data()), 4 * values.size());
    // Earlier adapters still map the old file.
    std::filesystem::remove(folder_.path() / "adapter_model.safetensors");
    folder_.write("adapter_model.safetensors", safetensors_file("{" + header + "}", data));
    return open_adapter(folder_.path(), spec_);
  }

  void adapt(const std::string& module, size_t rank) {
    tensors_["base_model.model." + module + ".lora_A.weight"] = {rank, 8};
    tensors_["base_model.model." + module + ".lora_B.weight"] = {8, rank};
  }

  std::string lora_error(const std::string& settings) {
    return error_of([&] { open(R"("peft_type":"LORA",)" + settings); });
  }

  const ModelSpec spec_ =
      spec_of("qwen3_moe", R"("vocab_size":50,"hidden_size":8,"num_hidden_layers":2,"num_attention_heads":1,)"
                           R"("num_key_value_heads":1,"moe_intermediate_size":8,"num_experts":8)");
  ScratchFolder folder_;
  std::map<std::string, std::array<size_t, 2>> tensors_;
};

TEST_F(StoredAdapter, SettingsThatAreNotSupportedAreRefusedByName) {
  EXPECT_THAT(error_of([&] { open_adapter(folder_.path(), spec_); }), HasSubstr("has no adapter_config.json"));
  adapt("model.layers.0.self_attn.q_proj", 8);
  EXPECT_EQ(lora_error(R"("use_dora":false,"modules_to_save":null,"bias":"none","init_lora_weights":true)"),
            "no error");
  for (const std::string setting :
       {R"("use_dora":true)", R"("modules_to_save":["lm_head"])", R"("bias":"all")", R"("lora_bias":true)",
        R"("init_lora_weights":"pissa")", R"("target_parameters":["x"])", R"("layer_replication":[[0,1]])",
        R"("alora_invocation_tokens":[1])", R"("task_type":"SEQ_CLS")", R"("alpha_pattern":{"(":1})", R"("r":"8")",
        R"("kasa_config":{"beta":0.0001})"}) {
    EXPECT_THAT(lora_error(setting), HasSubstr("has " + setting.substr(1, setting.find('"', 1) - 1) + " = "));
  }
  EXPECT_THAT(error_of([&] { open(R"("peft_type":"PREFIX_TUNING")"); }), HasSubstr("PREFIX_TUNING"));
}

TEST_F(StoredAdapter, TensorsThatDoNotFitTheModelAreNamed) {
  for (const char* module : {"lm_head", "model.embed_tokens", "model.layers.0.mlp.gate",
                             "model.layers.2.self_attn.q_proj", "model.layers.0.mlp.experts.0.up_proj"}) {
    adapt(module, 8);
    EXPECT_THAT(lora_error(R"("r":8)"), HasSubstr(module));
    tensors_.clear();
  }
  EXPECT_THAT(lora_error(R"("r":8)"), HasSubstr("adapts none"));
  adapt("model.layers.1.self_attn.o_proj", 4);
  EXPECT_THAT(lora_error(R"("r":8)"), HasSubstr("[8, 8]"));
  EXPECT_THAT(lora_error(R"("r":100000)"), HasSubstr("ranks from 1 to"));
  tensors_.erase(tensors_.begin());
  EXPECT_THAT(lora_error(R"("r":4)"), HasSubstr("o_proj.lora_A.weight"));
}

TEST_F(StoredAdapter, PatternsOverrideTheRankAndAlphaOfTheModulesThatEndInThem) {
  adapt("model.layers.0.self_attn.q_proj", 4);
  adapt("model.layers.1.self_attn.q_proj", 16);
  adapt("model.layers.1.self_attn.v_proj", 4);
  const std::string settings = R"("peft_type":"LORA","r":4,"lora_alpha":8,"rank_pattern":{"1.self_attn.q_proj":16},)"
                               R"("alpha_pattern":{"proj":1000,"[kv]_proj":2})";
  const auto scales = [](const AdapterFiles& adapter) {
    std::vector<float> values;
    values.reserve(adapter.updates.size());
    for (const auto& [module, update] : adapter.updates) values.push_back(update.scale);
    return values;
  };
  EXPECT_EQ(scales(open(settings)), (std::vector{2.0f, 0.5f, 0.5f}));
  EXPECT_EQ(scales(open(settings + R"(,"use_rslora":true)")), (std::vector{4.0f, 2.0f, 1.0f}));
}

TEST_F(StoredAdapter, EachPromptHasIdsOfItsOwnAndNoLoraSlot) {
  std::vector<AdapterFiles> files;
  tensors_ = {{"prompt_embeddings", {2, 8}}};
  files.push_back(open(R"("peft_type":"PROMPT_TUNING","num_virtual_tokens":2)"));
  files.push_back(open(R"("peft_type":"PROMPT_TUNING","num_virtual_tokens":2)"));
  tensors_.clear();
  adapt("model.layers.1.self_attn.k_proj", 9);
  files.push_back(open(R"("peft_type":"LORA","r":9)"));

  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  const Adapters adapters = load_adapters(spec_, files, *backend, DType::fp32);
  EXPECT_EQ(adapters.uses[0].virtual_ids, (std::vector{50, 51}));
  EXPECT_EQ(adapters.uses[1].virtual_ids, (std::vector{52, 53}));
  EXPECT_EQ(static_cast<const float*>(adapters.virtual_tokens.row(3))[7], 1);
  EXPECT_EQ(adapters.uses[1].slice_adapter, no_adapter);
  EXPECT_EQ(adapters.uses[2].slice_adapter, 0);
  EXPECT_EQ(adapters.layers[0].qkv.rank, 0);
  EXPECT_EQ(adapters.layers[1].qkv.rank, 16);
}

}  // namespace
}  // namespace tessera
