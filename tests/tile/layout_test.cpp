// tile's index maths, on the host and at every coordinate.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <vector>

#include "tessera/tile/gemm/schedule.h"
#include "tessera/tile/layout/fragment.h"
#include "tessera/tile/tensors.h"

namespace tessera::tile::detail {
namespace {

// Whether no two coordinates share an offset, and all lie in [0, capacity).
bool is_injective(Layout auto layout, int num_rows, int num_columns, int64_t capacity) {
  std::set<int64_t> offsets;
  for (int row = 0; row < num_rows; ++row) {
    for (int column = 0; column < num_columns; ++column) offsets.insert(layout(Coord{row, column}));
  }
  return std::ssize(offsets) == num_rows * num_columns && *offsets.begin() >= 0 && *offsets.rbegin() < capacity;
}

// The inverse undoes the map, so no two coordinates share an offset; and the capacity holds them all.
template <class L>
bool obeys_laws(CoordOf<L> extent, L layout) {
  const int64_t capacity = layout.capacity(extent);
  for (int64_t index = 0; index < volume(extent); ++index) {
    const auto at = nth_coord(index, extent);
    if (layout(at) < 0 || layout(at) >= capacity || layout.inverse(layout(at)) != at) return false;
  }
  return true;
}

template <class... Ls>
void expect_laws_when_packed(Coord extent) {
  const std::vector<bool> obeyed{obeys_laws(extent, Ls::packed(extent))...};
  EXPECT_EQ(obeyed, std::vector(sizeof...(Ls), true)) << extent.row << " x " << extent.column;
}

TEST(Layout, EveryMatrixLayoutHasAnInverseAndFitsItsCapacity) {
  for (const int rows : {0, 1, 7, 8, 24}) {
    for (const int columns : {0, 1, 5, 64, 131}) {
      const Coord extent{rows, columns};
      expect_laws_when_packed<RowMajor, ColumnMajor, AnyMajor, Strided, RowMajorInterleaved<4>,
                              ColumnMajorInterleaved<32>, BlockLinear<4, 6>, Swizzled<24, 1>, Swizzled<24, 2, 64>,
                              Swizzled<24, 4, 32>, Swizzled<24, 8>>(extent);
      EXPECT_TRUE(obeys_laws(extent, RowMajor{140}) && obeys_laws(extent, AnyMajor{29, Major::column}));
      EXPECT_TRUE(obeys_laws(extent, Strided{3, 77}) && obeys_laws(extent, RowMajorInterleaved<4>{530}));
      EXPECT_TRUE(obeys_laws({columns, rows}, PitchLinear{133}));
      EXPECT_EQ(ColumnMajor::packed(extent).capacity(extent), rows * columns);
    }
  }
}

TEST(Layout, LayoutsOfOtherRanksObeyTheSameLaws) {
  for (const CoordN<4> extent : {CoordN<4>{2, 3, 5, 7}, {3, 1, 1, 4}, {1, 2, 3, 1}, {2, 0, 3, 4}}) {
    EXPECT_TRUE(obeys_laws(extent, Nhwc::packed(extent)) && obeys_laws(extent, Nhwc{200, 50, 8}));
    EXPECT_TRUE(obeys_laws(extent, StridedN<4>{7, 2, 200, 25}));
    EXPECT_EQ(Nhwc::packed(extent).capacity(extent), volume(extent));
  }
  EXPECT_TRUE(obeys_laws({9}, StridedN<1>{3}));
  EXPECT_TRUE(obeys_laws({2, 3, 1, 2, 3, 2}, StridedN<6>::packed({2, 3, 1, 2, 3, 2})));
}

TEST(Layout, EachLayoutPutsElementsWhereItsNameSays) {
  EXPECT_EQ((ColumnMajor{10}({3, 2})), 23);
  EXPECT_EQ((AnyMajor{10, Major::row}({3, 2})), 32);
  EXPECT_EQ((AnyMajor::packed({10, 4}, Major::column)({3, 2})), 23);
  EXPECT_EQ((RowMajorInterleaved<4>{100}({6, 3})), 100 + 3 * 4 + 2);
  EXPECT_EQ((ColumnMajorInterleaved<4>{100}({6, 3})), 6 * 4 + 3);
  EXPECT_EQ((PitchLinear{10}({3, 2})), 23);
  EXPECT_EQ((Nhwc::packed({9, 10, 10, 10})({1, 2, 3, 4})), 1234);
}

TEST(Layout, ReferencesReadTheElementThatTheLayoutNames) {
  const std::vector<int> data{0, 1, 2, 10, 11, 12};
  EXPECT_EQ((TensorRef<const int, RowMajor>{data.data(), {3}}(1, 2)), 12);
  EXPECT_EQ((TensorRef<const int, Strided>{data.data(), {1, 3}}(2, 0)), 2);
  EXPECT_EQ((TensorRef<const int, Strided>{data.data(), {1, 3}}(0, 1)), 10);
}

TEST(Layout, OffsetsDoNotWrapAt32Bits) {
  EXPECT_EQ((RowMajor{34816}({65535, 34815})), int64_t{65536} * 34816 - 1);
  EXPECT_EQ((ColumnMajor{34816}.inverse(int64_t{65536} * 34816 - 1)), (Coord{34815, 65535}));
  EXPECT_EQ((RowMajorInterleaved<32>::packed({64, 1 << 30})({63, (1 << 30) - 1})), (int64_t{1} << 36) - 1);
  EXPECT_EQ((Nhwc::packed({4096, 256, 256, 256}).capacity({4096, 256, 256, 256})), int64_t{1} << 36);
  EXPECT_EQ((BlockLinear<64, 64>{16384}({262143, 16383})), (int64_t{1} << 32) - 1);
}

TEST(Layout, BlockLinearFitsRaggedMatricesAndKeepsBlocksContiguous) {
  const BlockLinear<64, 64> layout{136};
  EXPECT_EQ(layout.capacity(70), 128 * 192);
  EXPECT_TRUE(is_injective(layout, 70, 136, layout.capacity(70)));
  EXPECT_EQ(layout({1, 0}), 64);
  EXPECT_EQ(layout({0, 64}), 4096);
  EXPECT_EQ(layout({64, 0}), 3 * 4096);
}

TEST(Layout, The128ByteSwizzleXorsEachPieceWithItsRow) {
  const Swizzled<24, 2> layout;
  for (int row = 0; row < 24; ++row) {
    for (int column = 0; column < 128; ++column) {
      const int piece = (column % 64 / 8) ^ (row % 8);
      ASSERT_EQ(layout({row, column}), column / 64 * 24 * 64 + row * 64 + piece * 8 + column % 8);
    }
  }
}

template <int element_bytes, int panel_bytes>
void expect_no_bank_conflicts() {
  const Swizzled<64, element_bytes, panel_bytes> layout;
  EXPECT_TRUE(is_injective(layout, 64, 128, 64 * 128));
  for (int first_row = 0; first_row < 64; first_row += 8) {
    for (int column = 0; column < 128; column += 16 / element_bytes) {
      std::set<int> bank_groups;
      for (int row = first_row; row < first_row + 8; ++row)
        bank_groups.insert(layout({row, column}) * element_bytes / 16 % 8);
      ASSERT_EQ(bank_groups.size(), 8) << panel_bytes << "-byte panels, at " << first_row << ", " << column;
    }
  }
}

TEST(Layout, EverySwizzleSpreadsEightRowsOverAllBanks) {
  expect_no_bank_conflicts<1, 32>();
  expect_no_bank_conflicts<2, 32>();
  expect_no_bank_conflicts<4, 32>();
  expect_no_bank_conflicts<1, 64>();
  expect_no_bank_conflicts<2, 64>();
  expect_no_bank_conflicts<4, 64>();
  expect_no_bank_conflicts<1, 128>();
  expect_no_bank_conflicts<2, 128>();
  expect_no_bank_conflicts<4, 128>();
}

TEST(Fragment, AWarpgroupHoldsEachElementOnce) {
  const auto element_of = [](Coord at) {
    const Coord held = accumulator_coord(at.row, at.column);
    return held.row * 256 + held.column;
  };
  EXPECT_TRUE(is_injective(element_of, warpgroup_threads, 128, mma_rows * 256));
  EXPECT_EQ(accumulator_coord(37, 7), (Coord{25, 11}));
}

TEST(GemmSchedule, AGateAndItsValueMeetInOneThread) {
  for (int thread = 0; thread < warpgroup_threads; ++thread) {
    const int low = accumulator_coord(thread, 0).row, high = accumulator_coord(thread, 2).row;
    ASSERT_EQ(gated_column(gated_index(low), false), low);
    ASSERT_EQ(gated_column(gated_index(low), true), high);
  }
}

TEST(GemmSchedule, TileOrderVisitsEveryTileOnce) {
  for (int num_rows = 1; num_rows < 20; ++num_rows) {
    for (int num_columns = 1; num_columns < 12; ++num_columns) {
      const TileOrder order{num_rows, num_columns};
      std::set<std::pair<int, int>> seen;
      for (int index = 0; index < order.size(); ++index) {
        const auto [row, column] = order[index];
        ASSERT_TRUE(row < num_rows && column < num_columns && seen.emplace(row, column).second);
      }
    }
  }
}

TEST(GemmSchedule, SplitsCoverTheDepthAndNoneIsEmpty) {
  for (int total = 1; total < 70; ++total) {
    for (int count = 1; count <= std::min(total, max_gemm_splits); ++count) {
      int next = 0;
      for (int index = 0; index < count; ++index) {
        const Range part = even_part(total, index, count);
        ASSERT_TRUE(part.begin == next && part.end > part.begin);
        next = part.end;
      }
      ASSERT_EQ(next, total);
    }
  }
}

TEST(GemmSchedule, FewerWorkersNeverCostARound) {
  EXPECT_EQ(balanced_workers(224, 132), 112);
  for (int num_items = 1; num_items < 2000; ++num_items) {
    const int workers = balanced_workers(num_items, 132);
    ASSERT_TRUE(workers <= std::min(num_items, 132) && ceil_div(num_items, workers) == ceil_div(num_items, 132));
  }
}

}  // namespace
}  // namespace tessera::tile::detail
