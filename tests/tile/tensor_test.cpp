// References, views, tile copies and the utilities, on the host.
#include <gtest/gtest.h>

#include "tessera/tile/tensors.h"
#include "tessera/tile/utilities.h"

namespace tessera::tile {
namespace {

template <class T, class L = RowMajor>
HostTensor<T, L> filled(CoordOf<L> extent, const auto& pattern) {
  HostTensor<T, L> tensor(extent);
  fill(tensor.view(), pattern);
  return tensor;
}

template <class T>
HostTensor<T> matrix(Coord extent, std::initializer_list<ValueOf<T>> values) {
  return filled<T>(extent, [&](Coord, int64_t index) { return values.begin()[index]; });
}

template <class T, class L>
bool subviews_see_the_same_elements() {
  auto tensor = filled<T, L>({16, 70}, Uniform{1, -7, 7, true});
  const auto part = tensor.view().subview({1, 3}, {99, 99}).subview({2, 2}, {5, 99});
  const auto expected = filled<T>({5, 65}, [&](Coord at, int64_t) { return tensor.view().load(at + Coord{3, 5}); });
  return equal(part, expected.view()) && part.layout.inverse(part.layout({4, 9})) == Coord{4, 9};
}

TEST(TensorView, AnyOriginWorksInAnyLayout) {
  EXPECT_TRUE((subviews_see_the_same_elements<float, ColumnMajor>()));
  EXPECT_TRUE((subviews_see_the_same_elements<float, Swizzled<16, 4>>()));
  EXPECT_TRUE((subviews_see_the_same_elements<int4_t, RowMajor>()));
  EXPECT_TRUE((subviews_see_the_same_elements<Planar<float>, RowMajor>()));
}

TEST(TensorView, GainsConstAndNeverLosesIt) {
  static_assert(std::is_convertible_v<TensorView<int4_t, ColumnMajor>, TensorRef<const int4_t, Strided>>);
  static_assert(!std::is_convertible_v<TensorRef<const float, RowMajor>, TensorRef<float, RowMajor>>);
  static_assert(!std::is_convertible_v<TensorRef<float, RowMajor>, TensorRef<float, ColumnMajor>>);
  float real[12] = {}, imag[12] = {};
  const TensorView view{PlanarPointer<float>{real, imag}, StridedN<3>{6, 3, 1}, {2, 2, 3}};
  view(1, 0, 2) = Complex<float>{4, 5};
  view(0, 0, 0) = view(1, 0, 2);
  const TensorView<const Planar<float>, StridedN<3>> read_only = view;
  EXPECT_EQ(read_only(0, 0, 0), (Complex<float>{4, 5}));
  EXPECT_TRUE(real[8] == 4 && imag[8] == 5);
  EXPECT_TRUE(view.contains({1, 1, 2}) && !view.contains({1, 2, 0}) && !view.contains({0, 0, -1}));
  EXPECT_EQ(view.subview({0, 5, 0}, {1, 1, 1}).size(), 0);
}

TEST(TensorRef, WritingAPackedElementLeavesItsNeighbours) {
  uint8_t bytes[] = {0x21, 0x43, 0x65};
  const TensorRef nibbles{reinterpret_cast<int4_t*>(bytes), RowMajor{3}};
  nibbles(1, 0) = int4_t(-1);
  nibbles(0, 0) = nibbles(1, 2);
  EXPECT_TRUE(bytes[0] == 0x26 && bytes[1] == 0xf3 && bytes[2] == 0x65);
  EXPECT_EQ(nibbles.load({1, 0}), -1);
}

TEST(Alignment, CountsThePointerTheStridesAndTheOrigin) {
  alignas(64) float data[64] = {};
  EXPECT_TRUE(is_aligned(TensorRef{data, RowMajor{12}}, 16));
  EXPECT_FALSE(is_aligned(TensorRef{data, RowMajor{12}}, 16, 0));
  EXPECT_FALSE(is_aligned(TensorRef{data, RowMajor{12}}, 32));
  EXPECT_FALSE(is_aligned(TensorRef{data + 2, ColumnMajor{12}}, 16));
  EXPECT_FALSE(is_aligned(TensorRef{data, Strided{8, 4}}, 16));
  EXPECT_TRUE(is_aligned(TensorRef{data, Strided{8, 4}}, 4));
  EXPECT_FALSE(is_aligned(TensorRef{data, Nhwc{64, 18, 4}}, 16));
  EXPECT_TRUE(is_aligned(TensorRef{data, RowMajorInterleaved<4>{20}}, 16, 0));
  EXPECT_FALSE(is_aligned(TensorRef{data, Swizzled<8, 4>{}}, 32));
  const TensorRef nibbles{reinterpret_cast<int4_t*>(data), RowMajor{96}};
  EXPECT_TRUE(is_aligned(nibbles.offset({1, 32}), 16));
  EXPECT_FALSE(is_aligned(nibbles.offset({1, 16}), 16));
}

template <class T, class L, class TileT, class TileLayout>
void expect_predicated_copies(int64_t stride) {
  for (const Coord origin : {Coord{0, 0}, {32, 64}, {-4, -32}, {39, 5}, {64, 0}}) {
    HostTensor<T, L> source({45, 83}, {stride});
    fill(source.view(), Uniform{1, 1, 7, true});
    auto tile = filled<TileT, TileLayout>({16, 64}, Constant{-1});
    for (int thread = 0; thread < 5; ++thread) load_tile<16, 64>(tile.view().ref(), source.view(), origin, {thread, 5});
    const auto expected = filled<int>({16, 64}, [&](Coord at, int64_t) {
      return source.view().contains(origin + at) ? convert<int>(source.view().load(origin + at)) : 0;
    });
    EXPECT_TRUE(equal(tile.view(), expected.view())) << origin.row << ", " << origin.column;

    HostTensor<T, L> around({96, 96}, {stride});
    fill(around.view(), Constant{-2});
    store_tile<16, 64>(TensorView<T, L>{around.view().data, {stride}, {45, 83}}, origin, tile.view().ref());
    const auto stored = filled<int>({96, 96}, [&](Coord at, int64_t) {
      return source.view().contains(at) && tile.view().contains(at - origin) ? convert<int>(source.view().load(at))
                                                                             : -2;
    });
    EXPECT_TRUE(equal(around.view(), stored.view())) << origin.row << ", " << origin.column;
  }
}

TEST(TileCopy, LoadsZerosAndStoresNothingPastTheEdges) {
  for (const int64_t stride : {96, 97}) {
    expect_predicated_copies<float, RowMajor, float, Swizzled<16, 4>>(stride);
    expect_predicated_copies<float, ColumnMajor, float, ColumnMajor>(stride);
    expect_predicated_copies<int4_t, RowMajor, int4_t, RowMajor>(stride);
    expect_predicated_copies<float, ColumnMajor, int, RowMajor>(stride);
  }
}

TEST(Fill, PlainPatternsGiveTheirValues) {
  const auto holds = [](const auto& pattern, std::initializer_list<float> values) {
    return equal(filled<float, ColumnMajor>({2, 3}, pattern).view(), matrix<float>({2, 3}, values).view());
  };
  EXPECT_TRUE(holds(Identity{}, {1, 0, 0, 0, 1, 0}));
  EXPECT_TRUE(holds(Diagonal{3, -1}, {3, -1, -1, -1, 3, -1}));
  EXPECT_TRUE(holds(Ramp<2>{1, {10, 2}}, {1, 3, 5, 11, 13, 15}));
  EXPECT_TRUE(holds(Sequential{5, -1}, {5, 4, 3, 2, 1, 0}));
}

TEST(Fill, RandomPatternsHaveTheirMomentsAndDependOnTheSeedAlone) {
  const Coord extent{200, 200};
  const auto uniform = filled<float>(extent, Uniform{1, 2, 4}), gaussian = filled<float>(extent, Gaussian{1, 0, 3});
  EXPECT_NEAR(sum(uniform.view()) / 40000, 3, 0.015);
  EXPECT_NEAR(max_norm(uniform.view()), 3.999, 0.001);
  EXPECT_NEAR(sum(gaussian.view()) / 40000, 0, 0.075);
  EXPECT_NEAR(norm(gaussian.view()) / 200, 3, 0.05);
  EXPECT_GT(max_norm(gaussian.view()), 3 * 3.5);
  EXPECT_TRUE(equal(filled<float, ColumnMajor>(extent, Uniform{1, 2, 4}).view(), uniform.view()));
  EXPECT_FALSE(equal(filled<float>(extent, Uniform{2, 2, 4}).view(), uniform.view()));
  EXPECT_TRUE(
      equal(filled<float>(extent, Gaussian{1, 0, 3, true}).view(), filled<int>(extent, Gaussian{1, 0, 3}).view()));
  const auto z = filled<Complex<float>>({1, 1}, Uniform{}).view().load({});
  EXPECT_TRUE(z.imag != 0 && z.imag != z.real);
}

TEST(Elementwise, TransformsInPlaceAndRefusesOtherExtents) {
  auto a = matrix<float>({1, 2}, {6, 8});
  const auto b = matrix<float>({1, 2}, {2, 4});
  transform(a.view(), elementwise::Divide{}, a.view(), b.view());
  transform(a.view(), [](float x) { return x * x; }, a.view());
  EXPECT_TRUE(equal(a.view(), matrix<float>({1, 2}, {9, 4}).view()));
  EXPECT_THROW(copy(a.view(), HostTensor<float>({2, 1}).view()), Error);
  EXPECT_THROW(HostTensor<float>({-1, 4}), Error);
  EXPECT_THROW(HostTensor<float>({INT32_MAX, INT32_MAX}), Error);
  EXPECT_THROW(HostTensor<float>({4, 4}, {-1}), Error);
  EXPECT_THROW((HostTensor<float, Swizzled<8, 4>>({9, 64})), Error);
}

TEST(Compare, FindsTheFirstMismatchAndNeverPassesNan) {
  const auto expected = matrix<float>({2, 2}, {100, 0, 3, INFINITY});
  const auto near = matrix<float>({2, 2}, {101, 0.5, 3, INFINITY});
  EXPECT_TRUE(compare(near.view(), expected.view(), {.absolute = 0.5, .relative = 0.01}));
  const auto found = compare(near.view(), expected.view(), {.relative = 0.02});
  EXPECT_TRUE(found.num_mismatches == 1 && found.first_mismatch == (Coord{0, 1}) && found.max_error == 1);
  const auto broken = matrix<float>({2, 2}, {NAN, 0, 3, 7});
  EXPECT_EQ(compare(broken.view(), expected.view(), {1e9, 1e9}).num_mismatches, 2);
  EXPECT_TRUE(std::isnan(max_norm(broken.view())));
  EXPECT_EQ(norm_of_difference(matrix<float>({1, 2}, {4, 5}).view(), matrix<float>({1, 2}, {1, 1}).view()), 5);
}

TEST(ReferenceGemm, ScalesSaturatesAndSkipsCAtBetaZero) {
  const auto a = matrix<int8_t>({2, 3}, {1, 2, 3, 4, 5, 6}), b = matrix<int8_t>({3, 2}, {7, 8, 9, 10, 11, 12});
  HostTensor<int8_t> d({2, 2});
  reference_gemm<int32_t>(a.view(), b.view(), filled<float>({2, 2}, Constant{NAN}).view(), d.view());
  EXPECT_TRUE(equal(d.view(), matrix<int>({2, 2}, {58, 64, 127, 127}).view()));
  reference_gemm<int32_t, float>(a.view(), b.view(), d.view(), d.view(), {.alpha = 0.5, .beta = -1});
  EXPECT_TRUE(equal(d.view(), matrix<int>({2, 2}, {-29, -32, -58, -50}).view()));
  EXPECT_THROW(reference_gemm<int32_t>(a.view(), a.view(), d.view(), d.view()), Error);
}

TEST(ReferenceGemm, ConjugatesAndCountsBits) {
  using Number = Complex<float>;
  const auto x = matrix<Planar<float>>({1, 1}, {{1, 2}}), y = matrix<Planar<float>>({1, 1}, {{3, 4}});
  EXPECT_EQ(reference_product<Number>(x.view(), y.view(), {}), (Number{-5, 10}));
  EXPECT_EQ(reference_product<Number>(x.view(), y.view(), {}, {.conjugate_a = true}), (Number{11, -2}));
  EXPECT_EQ(reference_product<Number>(x.view(), y.view(), {}, {.conjugate_b = true}), (Number{11, 2}));
  const uint8_t p = 0b11110001, q = 0b01010111;
  const TensorView row{reinterpret_cast<const uint1_t*>(&p), RowMajor{8}, {1, 8}};
  const TensorView column{reinterpret_cast<const uint1_t*>(&q), RowMajor{1}, {8, 1}};
  EXPECT_EQ(reference_product<int>(row, column, {}), 3);
  EXPECT_EQ(reference_product<int>(row, column, {}, {.xor_bits = true}), 4);
}

}  // namespace
}  // namespace tessera::tile
