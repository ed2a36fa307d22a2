// tile's conversions, fills, copies and reference GEMM on the GPU, against CUDA's own conversions and the host.
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include "tessera/tile/tensors.h"
#include "tessera/tile/utilities.cuh"

namespace tessera::tile {
namespace {

class TileOnDevice : public testing::Test {
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
  }
};

constexpr int num_conversions = 9;

// Counts, for each conversion, the floats on which it disagrees with the hardware or with CUDA's headers.
__global__ void check_every_float(int32_t* disagreements) {
  for (uint64_t bits = blockIdx.x * blockDim.x + threadIdx.x; bits < uint64_t{1} << 32;
       bits += gridDim.x * blockDim.x) {
    const float x = __uint_as_float(bits);
    // Its low bits are set, so that no float equals it.
    const double wide = __longlong_as_double(__double_as_longlong(x) + (bits % 3 == 0 ? -1 : 1));
    const int whole = isnan(x) ? 0 : __float2int_rn(x);
    uint32_t rounded = convert<tf32>(x).bits;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
    const bool agree[num_conversions] = {
        convert<fp8_e4m3>(x).bits == __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3),
        convert<fp8_e5m2>(x).bits == __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E5M2),
        isnan(x) ? isnan(convert<float>(convert<tf32>(x))) : convert<tf32>(x).bits == rounded,
        convert<int32_t>(x) == whole,
        convert<int8_t>(x) == min(max(whole, -128), 127),
        convert<uint4_t>(x) == min(max(whole, 0), 15),
        isnan(wide) || convert<fp16>(wide) == __double2half(wide),
        isnan(wide) || convert<bf16>(wide) == __double2bfloat16(wide),
        isnan(wide) || convert<fp8_e4m3>(wide).bits == __nv_cvt_double_to_fp8(wide, __NV_SATFINITE, __NV_E4M3)};
#pragma unroll
    for (int i = 0; i < num_conversions; ++i) {
      if (!agree[i]) disagreements[i] = 1;
    }
  }
}

TEST_F(TileOnDevice, ConversionsAgreeWithCudaOnEveryFloat) {
  DeviceTensor<int32_t> flags({1, num_conversions});
  check_every_float<<<4096, 256>>>(flags.view().data);
  ASSERT_EQ(cudaGetLastError(), cudaSuccess);
  const auto found = flags.to_host();
  for (int i = 0; i < num_conversions; ++i) EXPECT_EQ(found.view()(0, i), 0) << "conversion " << i;
}

TEST(TileHalves, HaveLimitsAndArithmeticOnTheHost) {
  EXPECT_EQ(convert<float>(std::numeric_limits<fp16>::max()), 65504);
  EXPECT_EQ(convert<float>(std::numeric_limits<fp16>::denorm_min()), 0x1p-24f);
  EXPECT_EQ(convert<float>(std::numeric_limits<bf16>::lowest()), -0x1.fep127f);
  EXPECT_EQ(convert<float>(std::numeric_limits<bf16>::epsilon()), 0x1p-7f);
  EXPECT_EQ(convert<float>(convert<bf16>(256) + convert<bf16>(3)), 260);
  EXPECT_TRUE(convert<fp16>(65520) == std::numeric_limits<fp16>::infinity());
}

template <class T, class L, class Pattern>
bool fills_as_the_host(CoordOf<L> extent, Pattern pattern, Tolerance tolerance = {}) {
  HostTensor<T, L> host(extent);
  DeviceTensor<T, L> device(extent);
  fill(host.view(), pattern);
  fill_on_device(device.view(), pattern);
  return norm(host.view()) > 0 && compare(device.to_host().view(), host.view(), tolerance);
}

TEST_F(TileOnDevice, FillsGiveWhatTheHostGives) {
  EXPECT_TRUE((fills_as_the_host<double, ColumnMajor>({67, 131}, Uniform{.seed = 1, .low = -0.3, .high = 7})));
  EXPECT_TRUE((fills_as_the_host<double, Nhwc>({2, 5, 7, 33}, Gaussian{.seed = 2}, {.absolute = 1e-14})));
  EXPECT_TRUE((fills_as_the_host<int4_t, ColumnMajor>({67, 131}, Uniform{3, -8, 7, true})));
  EXPECT_TRUE((fills_as_the_host<uint1_t, RowMajor>({67, 131}, Uniform{4, 0, 1})));
  EXPECT_TRUE((fills_as_the_host<Planar<fp16>, RowMajorInterleaved<4>>({67, 131}, Uniform{5})));
  EXPECT_TRUE((fills_as_the_host<fp8_e5m2, RowMajor>({9, 7}, Identity{})));
  EXPECT_TRUE((fills_as_the_host<tf32, RowMajor>({9, 7}, Ramp<2>{0.1, {0.7, -3}})));
  EXPECT_TRUE((fills_as_the_host<bf16, BlockLinear<8, 8>>({9, 70}, Sequential{})));
  EXPECT_NO_THROW(fill_on_device(DeviceTensor<tf32>({0, 7}).view(), Ramp<2>{}));
}

TEST_F(TileOnDevice, TransformsAndCopiesGiveWhatTheHostGives) {
  HostTensor<float> a({33, 65}), expected({33, 65});
  fill(a.view(), Gaussian{});
  transform(expected.view(), elementwise::Multiply{}, a.view(), a.view());
  DeviceTensor<float> on_device(a);
  DeviceTensor<double, ColumnMajor> turned({33, 65});
  transform_on_device(nullptr, on_device.view(), elementwise::Multiply{}, on_device.view(), on_device.view());
  copy_on_device(turned.view(), on_device.view());
  EXPECT_TRUE(equal(turned.to_host().view(), expected.view()));
}

TEST_F(TileOnDevice, TheReferenceGemmGivesWhatTheHostGives) {
  using Number = Complex<float>;
  HostTensor<Planar<bf16>> a({19, 37});
  HostTensor<Number, ColumnMajor> b({37, 23}), d({19, 23});
  fill(a.view(), Uniform{1, -4, 4, true}), fill(b.view(), Uniform{2, -4, 4, true}), fill(d.view(), Sequential{});
  DeviceTensor device_a(a);
  DeviceTensor device_b(b), device_d(d);
  const ReferenceOptions<Number> options{.alpha = {2, 1}, .beta = {0, -1}, .conjugate_b = true};
  reference_gemm<Number>(a.view(), b.view(), d.view(), d.view(), options);
  reference_gemm_on_device<Number>(device_a.view(), device_b.view(), device_d.view(), device_d.view(), options);
  EXPECT_TRUE(equal(device_d.to_host().view(), d.view()));
}

template <class T, class L, class TileLayout>
__global__ void copy_by_tiles(TensorView<T, L> to, TensorView<const T, L> from, TileLayout layout) {
  __shared__ PackedArray<T, 32 * 64> memory;
  const TensorRef tile{memory.storage, layout};
  const Coord origin{32 * static_cast<int>(blockIdx.x), 64 * static_cast<int>(blockIdx.y)};
  const ThreadShare share{static_cast<int>(threadIdx.x), 96};
  load_tile<32, 64>(tile, from, origin, share);
  __syncthreads();
  store_tile<32, 64>(to, origin, tile, share);
}

// The destination is larger than the source, so it must get zeros; and it is part of a matrix whose rest must stay.
template <class T, class L, class TileLayout>
bool copies_ragged_tiles(int64_t stride, TileLayout tile_layout) {
  HostTensor<T, L> from({45, 83}, {stride}), expected({96, 128}, {stride});
  fill(from.view(), Uniform{1, -7, 7, true});
  fill(expected.view(), Constant{3});
  const DeviceTensor source(from);
  DeviceTensor destination(expected);
  fill(expected.view().subview({}, {51, 99}), Constant{0});
  copy(expected.view().subview({}, {45, 83}), from.view());
  TensorView<T, L> part = destination.view();
  part.extent = {51, 99};
  copy_by_tiles<<<dim3(2, 2), 96>>>(part, source.view(), tile_layout);
  return equal(destination.to_host().view(), expected.view());
}

TEST_F(TileOnDevice, TileCopiesPadWithZerosAndStayInsideTheMatrix) {
  for (const int64_t stride : {128, 131}) {
    EXPECT_TRUE((copies_ragged_tiles<bf16, RowMajor>(stride, Swizzled<32, 2>{}))) << stride;
    EXPECT_TRUE((copies_ragged_tiles<float, ColumnMajor>(stride, ColumnMajor{32}))) << stride;
    EXPECT_TRUE((copies_ragged_tiles<int4_t, RowMajor>(stride, RowMajor{64}))) << stride;
  }
}

TEST_F(TileOnDevice, ATensorTooLargeIsRefusedAndTheDeviceGoesOn) {
  EXPECT_THROW(DeviceTensor<double>({1 << 22, 1 << 22}), Error);
  EXPECT_TRUE((fills_as_the_host<fp8_e5m2, RowMajor>({3, 3}, Identity{})));
}

}  // namespace
}  // namespace tessera::tile
