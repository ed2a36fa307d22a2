// --deterministic on the GPU. The CPU always is, and its tests are with each feature's.
#include "engine/harness.h"

namespace tessera {
namespace {

class Deterministic : public OnAnyDevice {
 protected:
  // Wide enough, and with contexts long enough, that the default mode would split its sums.
  void use_wide_model(const std::string& family) {
    folder_.write("config.json", format_text(R"({{{}, "vocab_size": 500, "hidden_size": 1024, "intermediate_size": 2048,
        "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 2048, "num_hidden_layers": 2}})",
                                             family));
    options.device = "cuda";
    options.max_batch = 64;
    options.max_context = 1400;
    options.kv_tokens = 32768;
  }

  static Requests requests() {
    Requests all;
    for (const int32_t size : {1300, 1, 63, 129, 1100, 300, 700, 17}) {
      all.push_back(sampled(size, size % 3, 80));
      all.back().generation_logits = true;
    }
    return all;
  }

  static std::vector<std::vector<float>> logits_of(const std::vector<Answer>& answers) {
    std::vector<std::vector<float>> logits;
    logits.reserve(answers.size());
    for (const Answer& answer : answers) logits.push_back(answer.logits);
    return logits;
  }

  std::vector<Answer> each_alone() const {
    EngineOptions cold = options;
    cold.prefix_cache = false;
    Engine engine(folder_.path(), cold);
    std::vector<Answer> answers;
    for (const GenerationRequest& request : requests()) answers.push_back(generate(engine, {request})[0]);
    return answers;
  }

  std::vector<Answer> all_together() const {
    Engine engine(folder_.path(), options);
    return generate(engine, requests());
  }

  void expect_the_same_bits_in_any_company() {
    options.deterministic = true;
    const std::vector<Answer> answers = each_alone();
    const auto alone = logits_of(answers);
    ASSERT_EQ(alone[0].size(), 80 * TinyModel::vocab_size);
    EXPECT_TRUE(logits_of(all_together()) == alone) << "in a batch";

    options.max_step_tokens = 100;
    options.kv_tokens = 1536;
    Engine tight(folder_.path(), options);
    EXPECT_TRUE(logits_of(generate(tight, requests())) == alone) << "in chunks, and preempted";
    EXPECT_GT(tight.statistics().num_preemptions, 0);

    Requests guessed{requests()[0]};
    EXPECT_TRUE(generate(tight, guessed)[0].logits == alone[0]);
    guessed[0].draft_tokens = answers[0].tokens;
    const int64_t num_cached = tight.statistics().num_cached_tokens;
    EXPECT_TRUE(generate(tight, guessed)[0].logits == alone[0]) << "after a prefix hit, with drafts";
    EXPECT_GT(tight.statistics().num_cached_tokens, num_cached + 1000);
    EXPECT_GT(tight.statistics().num_accepted_draft_tokens, 40);
  }

 private:
  ScratchFolder folder_;
};

constexpr const char* llama = R"("model_type": "llama")";

TEST_P(Deterministic, IsNeededForThisModel) {
  use_wide_model(llama);
  EXPECT_FALSE(logits_of(all_together()) == logits_of(each_alone()));
}

TEST_P(Deterministic, GivesTheSameBitsAloneBatchedChunkedPreemptedCachedAndWithDrafts) {
  use_wide_model(llama);
  expect_the_same_bits_in_any_company();
}

TEST_P(Deterministic, HoldsForFp8) {
  use_wide_model(llama);
  options.quantize = options.kv_dtype = "fp8";
  expect_the_same_bits_in_any_company();
}

TEST_P(Deterministic, HoldsForExpertsInFourBitsWithAnInt8Cache) {
  use_wide_model(R"("model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2)");
  options.quantize = "w4a16";
  options.kv_dtype = "int8";
  expect_the_same_bits_in_any_company();
}

INSTANTIATE_TEST_SUITE_P(, Deterministic, testing::Values("cuda"), device_name);

}  // namespace
}  // namespace tessera
