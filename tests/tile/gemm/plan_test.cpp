// The GEMM's index maths and its refusals, none of which needs a GPU.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <string>
#include <tuple>

#include "tessera/tile/gemm/checks.h"
#include "tessera/tile/gemm/stage_layout.h"
#include "tessera/tile/layout/fragment.h"

namespace tessera::tile::detail {
namespace {

// How many turns shared memory takes, beyond the fewest possible, when each lane moves `bytes` at its offset.
template <class Offset>
int extra_turns(int bytes, Offset offset) {
  int extra = 0;
  for (int first = 0; first < 32; first += 128 / bytes) {
    std::map<int, std::set<int>> words_by_bank;
    for (int lane = first; lane < first + 128 / bytes; ++lane) {
      for (int word = offset(lane) / 4; word < (offset(lane) + bytes) / 4; ++word)
        words_by_bank[word % 32].insert(word);
    }
    size_t most = 0;
    for (const auto& [bank, words] : words_by_bank) most = std::max(most, words.size());
    extra += static_cast<int>(most) - 1;
  }
  return extra;
}

template <class Stage, int threads, int unit, bool along_depth>
void expect_sound_copies() {
  using Copy = StageCopy<Stage, threads, unit, along_depth>;
  constexpr int bytes = unit * Stage::bits / 8;
  std::set<int> offsets;
  for (int pass = 0; pass < Copy::num_passes; ++pass) {
    for (int thread = 0; thread < threads; ++thread) {
      const int offset = Stage::offset(Copy::at(thread, pass));
      ASSERT_EQ(Stage::advance(Stage::offset(Copy::at(thread, 0)), Copy::at(0, pass)), offset);
      ASSERT_TRUE(offset % bytes == 0 && offset + bytes <= Stage::bytes);
      offsets.insert(offset);
    }
    EXPECT_EQ(extra_turns(bytes, [&](int lane) { return Stage::offset(Copy::at(lane, pass)); }), 0);
  }
  EXPECT_EQ(offsets.size() * unit, Stage::rows * Stage::depth);
}

template <int bits, bool along_depth, bool is_b>
void expect_sound_mma_stage() {
  SCOPED_TRACE(std::to_string(bits) + (along_depth ? " bits, along the depth" : " bits, across it"));
  using Stage = MmaStage<128, bits, along_depth>;
  expect_sound_copies<Stage, 256, bits == 64 ? 1 : 128 / bits, along_depth>();
  for (int row = 0; row < 64; row += 16) {
    for (int column = 0; column < Stage::depth; column += 256 / bits) {
      const auto offset = [&](int lane) {
        const Coord own = fragment_lane<Stage, is_b>(lane) + Coord{64, 0}, by{row, column};
        EXPECT_EQ(Stage::advance(Stage::offset(own), by), Stage::offset(own + by));
        return Stage::offset(own + by);
      };
      EXPECT_EQ(extra_turns(Stage::is_swizzled ? 16 : bits / 8, offset), 0);
    }
  }
}

TEST(GemmStages, AreCopiedAndReadWithoutBankConflicts) {
  expect_sound_mma_stage<1, true, false>();
  expect_sound_mma_stage<4, true, true>();
  expect_sound_mma_stage<8, true, false>();
  expect_sound_mma_stage<16, true, true>();
  expect_sound_mma_stage<16, false, false>();
  expect_sound_mma_stage<16, false, true>();
  expect_sound_mma_stage<32, true, false>();
  expect_sound_mma_stage<32, false, true>();
  expect_sound_mma_stage<64, true, false>();
  expect_sound_mma_stage<64, false, true>();
  expect_sound_copies<SimtStage<256, 32>, 256, 1, true>();
  expect_sound_copies<SimtStage<64, 32>, 128, 1, false>();
}

TEST(GemmStages, WouldConflictWithoutTheirSwizzle) {
  EXPECT_GT(extra_turns(16, [](int lane) { return fragment_lane<MmaStage<128, 16, true>, false>(lane).row * 128; }), 0);
}

TEST(GemmChunks, TakeAccumulatorsWithoutBankConflicts) {
  for (int index = 0; index < 16; index += 2) {
    EXPECT_EQ(extra_turns(8, [&](int lane) { return 4 * RowMajor{chunk_stride}(accumulator_coord(lane, index)); }), 0);
  }
}

TEST(GemmSchedule, CoversEveryStepOfEveryTileOnceWithEarlierSplitsFirst) {
  for (const int32_t num_splits : {1, 3, 9}) {
    const GemmSchedule schedule = GemmSchedule::of({2200, 700}, 300, {128, 256}, 64, 2, num_splits);
    std::map<std::tuple<int, int, int>, int32_t> steps_done;
    for (int32_t index = 0; index < schedule.size(); ++index) {
      const GemmWork work = schedule[index];
      ASSERT_TRUE(work.batch < 2 && work.origin.row < 2200 && work.origin.column < 700);
      int32_t& done = steps_done[{work.batch, work.origin.row, work.origin.column}];
      ASSERT_EQ(work.steps.begin, done);
      done = work.steps.end;
    }
    EXPECT_EQ(steps_done.size(), 2 * 18 * 3);
    for (const auto& [tile, done] : steps_done) EXPECT_EQ(done, 5);
  }
}

struct GemmArguments : testing::Test {
  alignas(16) int32_t memory[8] = {};
  TensorView<int4_t, RowMajor> a{reinterpret_cast<int4_t*>(memory), {30}, {10, 30}}, b{a.data, {20}, {30, 20}};
  TensorView<int32_t, RowMajor> c{}, d{memory, {20}, {10, 20}};

  std::string refusal(const GemmOptions& options = {}) const {
    const GemmStatus status = check_arguments<int32_t, int32_t>(a, b, c, d, options);
    return status ? "" : status.error;
  }
};

TEST_F(GemmArguments, NeedNoCUnlessBetaReadsIt) {
  EXPECT_EQ(refusal(), "");
  EXPECT_EQ(refusal({.beta = 1}), "C must have D's rows and columns, unless beta is 0.");
}

TEST_F(GemmArguments, MustHaveExtentsThatFit) {
  b.extent.row = 31;
  EXPECT_EQ(refusal(), "A must have as many columns as B has rows.");
  b.extent = {30, 19};
  EXPECT_EQ(refusal(), "D must have A's rows and B's columns.");
  b.extent.column = -1;
  EXPECT_EQ(refusal(), "An operand's rows and columns must each number from 0 to 2,147,475,456.");
}

TEST_F(GemmArguments, MustNotBeNullOrOverlap) {
  EXPECT_EQ(refusal({.batch = {.count = 2}}), "Each product of a batch needs a D of its own: set batch.d.");
  EXPECT_EQ(refusal({.batch = {.count = 2, .a = {301}, .d = {200}}}),
            "A batch's stride must be a whole number of bytes.");
  a.data = nullptr;
  EXPECT_EQ(refusal(), "An operand's data is null.");
  d.layout.stride = 19;
  EXPECT_EQ(refusal(), "D's stride is too short, so that its elements overlap.");
}

TEST_F(GemmArguments, NeverLoseAPartOfAFactor) {
  EXPECT_TRUE(refusal({.alpha = 0.5}).starts_with("alpha and beta must be 32-bit whole numbers"));
  EXPECT_EQ(refusal({.alpha = Complex<float>{1, 1}}), "alpha and beta must be real, since D is.");
}

TEST_F(GemmArguments, NeedAWorkspaceForASplit) {
  GemmOptions options{.split = {2, true}, .workspace = memory, .workspace_bytes = 2 * 32 * 32 * 4};
  EXPECT_EQ(refusal(options), "");
  --options.workspace_bytes;
  EXPECT_EQ(refusal(options), "A split needs a workspace of gemm_workspace_bytes().");
  EXPECT_TRUE(refusal({.split = {0}}).starts_with("A split's count must be from 1 to 1,024"));
}

}  // namespace
}  // namespace tessera::tile::detail
