// Engines over a tiny random model, made and read through the public API alone.
#pragma once

#include <gmock/gmock.h>

#include <fstream>

#include "cuda/cuda_backend.h"
#include "runner/tiny_model.h"
#include "tessera/tessera.h"

namespace tessera {

using Tokens = std::vector<int32_t>;

// Long enough that a request which runs to its end is still open whenever a test looks.
inline constexpr int32_t tiny_context = 1 << 15;

inline EngineOptions tiny_options() {
  return {.device = "cpu", .max_batch = 16, .kv_tokens = tiny_context, .threads = 1, .random_weights = true};
}

inline void write_file(const TinyModel& model, const std::string& name, const std::string& contents) {
  std::ofstream(model.folder() / name, std::ios::binary) << contents;
}

inline GenerationRequest greedy(int32_t prompt_size, uint64_t prompt_seed, int32_t max_tokens) {
  return {.prompt = TinyModel::prompt(prompt_size, prompt_seed), .max_tokens = max_tokens, .temperature = 0};
}

inline std::shared_ptr<std::vector<float>> random_table(int32_t num_tokens, uint64_t seed) {
  auto table = std::make_shared<std::vector<float>>(num_tokens * 256);
  for (int32_t i = 0; i < std::ssize(*table); ++i) (*table)[i] = random_weight(seed, 0, i, 0.1f);
  return table;
}

inline Tokens tokens_of(Engine& engine, const GenerationRequest& request) {
  return engine.submit(request).wait().choices.at(0).tokens;
}

class OnEachDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !gpu_present()) GTEST_SKIP() << "no GPU";
    options.device = GetParam();
  }

  Engine& start() { return engine_.emplace(model.folder(), options); }
  Engine& engine() { return *engine_; }
  void stop() { engine_.reset(); }

  TinyModel model{{.max_context = tiny_context}};
  EngineOptions options = tiny_options();

 private:
  std::optional<Engine> engine_;
};

inline std::string device_name(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace tessera
