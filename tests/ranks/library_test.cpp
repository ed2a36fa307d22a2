// A program that uses the library is rank 0 of processes that it starts. They last as long as it, so one test has them.
#include <gtest/gtest.h>

#include "base/error.h"
#include "runner/tiny_model.h"
#include "tessera/engine.h"

namespace tessera {
namespace {

std::vector<float> logits_of(Engine& engine) {
  const GenerationRequest request{
      .prompt = TinyModel::prompt(20, 1), .max_tokens = 4, .temperature = 0, .generation_logits = true};
  return engine.submit(request).wait().choices.at(0).logits;
}

TEST(Ranks, ServeOneEngineAfterAnotherAndSurviveOneThatCannotLoad) {
  const TinyModel model({.dtype = "float32", .vocab_size = 501});
  const auto engine = [&](int32_t tp, int32_t pp, double memory_fraction = 0.9) {
    return Engine(model.folder().string(), {.device = "cpu",
                                            .kv_tokens = 256,
                                            .memory_fraction = memory_fraction,
                                            .threads = 1,
                                            .random_weights = true,
                                            .tp = tp,
                                            .pp = pp});
  };
  Engine whole = engine(1, 1);
  const std::vector<float> expected = logits_of(whole);
  ASSERT_EQ(expected.size(), 4u * 501);

  EXPECT_THROW(engine(2, 1, 1e-9), Error);
  {
    Engine shared = engine(2, 1);
    EXPECT_EQ(shared.config().heads.num_query, 4);
    EXPECT_THROW(engine(1, 2), Error);
    const std::vector<float> logits = logits_of(shared);
    ASSERT_EQ(logits.size(), expected.size());
    for (size_t i = 0; i < logits.size(); ++i) ASSERT_NEAR(logits[i], expected[i], 1e-5) << i;
  }
  EXPECT_THROW(engine(2, 2), Error);
  Engine staged = engine(1, 2);
  EXPECT_EQ(logits_of(staged), expected);
}

}  // namespace
}  // namespace tessera
