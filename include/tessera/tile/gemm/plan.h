// What is decided about a GEMM at compile time: its sums' type, the kernels that can run it, and their shapes.
#pragma once

#include <type_traits>

#include "tessera/tile/arch/hopper.h"
#include "tessera/tile/arch/mma_type.h"
#include "tessera/tile/gemm/arguments.h"
#include "tessera/tile/types.h"

namespace tessera::tile::detail {

template <class T>
struct RealPart {
  using Type = T;
};

template <class T>
struct RealPart<Complex<T>> {
  using Type = T;
};

template <class T>
using PartOf = typename RealPart<T>::Type;

template <class T, class... Choices>
concept OneOf = (std::is_same_v<T, Choices> || ...);

template <class Part, class... Values>
using ComplexIfAny = std::conditional_t<(is_complex<Values> || ...), Complex<Part>, Part>;

template <class A, class B>
using DefaultSum =
    ComplexIfAny<std::conditional_t<OneOf<double, PartOf<A>, PartOf<B>>, double,
                                    std::conditional_t<is_integer<PartOf<A>> && is_integer<PartOf<B>>, int32_t, float>>,
                 A, B>;

// `Chosen` is void unless the caller names a type.
template <class Chosen, class A, class B>
using SumOf = std::conditional_t<std::is_void_v<Chosen>, DefaultSum<ValueOf<A>, ValueOf<B>>, Chosen>;

// The type of alpha and beta, and of what the epilogue is given.
template <class Sum, class C, class D>
using ScalarOf = ComplexIfAny<
    std::conditional_t<
        OneOf<double, PartOf<Sum>, PartOf<D>> || OneOf<PartOf<D>, int64_t, uint32_t>, double,
        std::conditional_t<OneOf<int32_t, PartOf<Sum>> && OneOf<int32_t, PartOf<D>> && is_integer<PartOf<C>>, int32_t,
                           float>>,
    Sum, C, D>;

template <class T, bool xor_bits = false>
inline constexpr MmaType mma_type = OneOf<T, double>     ? MmaType::f64
                                    : OneOf<T, tf32>     ? MmaType::tf32
                                    : OneOf<T, fp16>     ? MmaType::f16
                                    : OneOf<T, bf16>     ? MmaType::bf16
                                    : OneOf<T, fp8_e4m3> ? MmaType::e4m3
                                    : OneOf<T, fp8_e5m2> ? MmaType::e5m2
                                    : OneOf<T, int8_t>   ? MmaType::s8
                                    : OneOf<T, uint8_t>  ? MmaType::u8
                                    : OneOf<T, int4_t>   ? MmaType::s4
                                    : OneOf<T, uint4_t>  ? MmaType::u4
                                    : OneOf<T, uint1_t>  ? (xor_bits ? MmaType::b1_xor : MmaType::b1_and)
                                                         : MmaType::none;

// Which kernels can multiply values of types A and B into sums of type Sum.
template <class A, class B, class Sum, bool xor_bits>
struct Arithmetic {
  template <class... Choices>
  static constexpr bool both = OneOf<A, Choices...> && OneOf<B, Choices...>;
  static constexpr bool alike = std::is_same_v<A, B>;
  static constexpr bool fp8 = both<fp8_e4m3, fp8_e5m2>;
  static constexpr bool half_sums = both<fp16> && OneOf<Sum, fp16>;

  static constexpr bool hopper = (OneOf<Sum, float> && (both<tf32> || both<fp16> || both<bf16> || fp8)) ||
                                 (OneOf<Sum, int32_t> && both<int8_t, uint8_t>);
  static constexpr bool sm80 =
      hopper || half_sums || (OneOf<Sum, int32_t> && (both<int4_t, uint4_t> || both<uint1_t>)) ||
      (OneOf<Sum, double, Complex<double>> && both<Sum>) ||
      (OneOf<Sum, Complex<float>> && alike && both<Complex<tf32>, Complex<fp16>, Complex<bf16>>);
  static constexpr bool wmma =
      (OneOf<Sum, float, fp16> && both<fp16>) ||
      (OneOf<Sum, int32_t> && alike && (both<int8_t, uint8_t, int4_t, uint4_t> || (both<uint1_t> && xor_bits)));
  static constexpr bool simt = (OneOf<PartOf<Sum>, float, double> ||
                                (OneOf<PartOf<Sum>, int32_t> && is_integer<PartOf<A>> && is_integer<PartOf<B>>)) &&
                               (is_complex<Sum> || !(is_complex<A> || is_complex<B>));

  static constexpr bool suits(GemmKernel kernel) {
    return kernel == GemmKernel::hopper      ? hopper
           : kernel == GemmKernel::sm80      ? sm80
           : kernel == GemmKernel::wmma      ? wmma
           : kernel == GemmKernel::automatic ? simt || half_sums
                                             : simt;
  }

  // The default: the largest whose sums and fragments fit the registers, where FP8 and 4-bit ones may be widened too.
  static constexpr Coord largest_tile(GemmKernel kernel) {
    if (kernel == GemmKernel::hopper) return {128, 256};
    if (kernel == GemmKernel::wmma) return {128, 128};
    if (sizeof(Sum) == 16 || (is_complex<Sum> && kernel == GemmKernel::sm80)) return {128, 64};
    return {128, sizeof(Sum) == 8 || fp8 || element_bits<A> < 8 ? 128 : 256};
  }

  // Four where their registers are enough: two such blocks share an SM, and each runs while the other waits.
  static constexpr int num_warps(GemmKernel kernel, Coord tile) {
    const Coord largest = largest_tile(kernel);
    return tile.row <= 128 && tile.column <= 128 && 2 * tile.row * tile.column <= largest.row * largest.column ? 4 : 8;
  }
};

// How the multistage kernels deal a tile to their warps.
struct WarpGrid {
  Coord tile;
  int num_warps;

  TESSERA_HOST_DEVICE constexpr Coord warp_tile() const {
    const int area = tile.row * tile.column / num_warps, columns = area >= 32 * 64 ? 64 : 32;
    return {area / columns, columns};
  }

  TESSERA_HOST_DEVICE constexpr Coord origin(int warp) const {
    const int across = tile.column / warp_tile().column;
    return {warp / across * warp_tile().row, warp % across * warp_tile().column};
  }
};

inline constexpr int max_async_stages = 4;
inline constexpr int tma_store_bytes = 4096;  // for each consumer warp

// How many boxes of 64 lines of 128 bytes fit beside the barriers and the warps' stores.
constexpr int tma_boxes(int tile_rows) { return (max_shared_bytes - 1024 - tile_rows / 16 * tma_store_bytes) / 8192; }
constexpr int max_tma_stages(Coord tile) { return tma_boxes(tile.row) / ((tile.row + tile.column) / 64); }

enum class GemmFault {
  none,
  constant_output,
  real_output,
  sum_type,
  kernel_types,
  xor_bits,
  fast_sums,
  unnamed_kernel,
  gemv_shape,
  hopper_layout,
  hopper_tile,
  hopper_stages,
  cluster,
  tile_sides,
  tile_registers,
  stages,
};

// The first thing wrong with a GEMM of these elements. `tma_layouts` says whether wgmma can read its operands.
template <tile::GemmConfig config, class Sum, class A, class B, class C, class D>
constexpr GemmFault find_fault(bool tma_layouts, bool grouped) {
  using Math = Arithmetic<ValueOf<A>, ValueOf<B>, Sum, config.xor_bits>;
  using enum GemmFault;
  if (std::is_const_v<D>) return constant_output;
  if ((is_complex<Sum> || is_complex<ValueOf<C>>) && !is_complex<ValueOf<D>>) return real_output;
  if (!Math::suits(GemmKernel::automatic)) return sum_type;
  if (!Math::suits(config.kernel)) return kernel_types;
  if (config.xor_bits && !Math::template both<uint1_t>) return xor_bits;
  if (config.fast_sums && !Math::fp8) return fast_sums;

  const bool has_tile = config.tile != Coord{}, is_shaped = has_tile || config.stages != 0 || config.cluster != 0;
  if (config.kernel == GemmKernel::automatic) return is_shaped ? unnamed_kernel : none;
  if (config.kernel == GemmKernel::gemv) return is_shaped || grouped ? gemv_shape : none;

  const Coord largest = Math::largest_tile(config.kernel), size = has_tile ? config.tile : largest;
  const auto is_side = [](int side) { return side == 64 || side == 128 || side == 256; };
  const auto stages_within = [](int most) {
    return config.stages == 0 || (config.stages >= 2 && config.stages <= most);
  };
  if (config.cluster < 0 || config.cluster > (config.kernel == GemmKernel::hopper ? 2 : 1)) return cluster;
  if (config.kernel == GemmKernel::hopper) {
    if (!tma_layouts) return hopper_layout;
    if (!is_side(size.row) || !is_side(size.column) || size.row > 128) return hopper_tile;
    return stages_within(max_tma_stages(size)) ? none : hopper_stages;
  }
  if (!is_side(size.row) || !is_side(size.column)) return tile_sides;
  if (size.row * size.column > largest.row * largest.column) return tile_registers;
  return stages_within(max_async_stages) ? none : stages;
}

// Whoever fails this instantiates no kernel, so that the compiler reports one error.
template <GemmFault fault, bool takes_epilogue>
constexpr bool is_sound() {
  using enum GemmFault;
  static_assert(fault != constant_output, "GEMM: D is written, so its elements cannot be const");
  static_assert(fault != real_output, "GEMM: complex operands need a complex D");
  static_assert(fault != sum_type,
                "GEMM: sums are float or double, int32_t for integers or fp16 for fp16, and Complex if an operand is");
  static_assert(fault != kernel_types, "GEMM: this .kernel cannot multiply these types; leave .kernel out");
  static_assert(fault != xor_bits, "GEMM: .xor_bits needs operands of uint1_t");
  static_assert(fault != fast_sums, "GEMM: .fast_sums needs FP8 operands");
  static_assert(fault != unnamed_kernel, "GEMM: .tile, .stages and .cluster need the .kernel that they are for");
  static_assert(fault != gemv_shape, "GEMM: the GEMV kernel takes no groups, .tile, .stages or .cluster");
  static_assert(fault != hopper_layout,
                "GEMM: the Hopper kernel needs strided operands, no groups and, but for 16-bit types, a row-major A "
                "and a column-major B; leave .kernel out");
  static_assert(fault != hopper_tile, "GEMM: a Hopper .tile has 64 or 128 rows, and 64, 128 or 256 columns");
  static_assert(fault != hopper_stages, "GEMM: this tile needs fewer .stages to fit shared memory, and at least 2");
  static_assert(fault != cluster, "GEMM: a .cluster is 1 block or, for the Hopper kernel, 2");
  static_assert(fault != tile_sides, "GEMM: each side of a .tile is 64, 128 or 256");
  static_assert(fault != tile_registers, "GEMM: this .tile is too large for the registers; halve one side");
  static_assert(fault != stages, "GEMM: this kernel takes 2 to 4 .stages");
  static_assert(fault != none || takes_epilogue,
                "GEMM: an epilogue's call operator is const, takes the value or the value and an OutputIndex, and "
                "returns a value");
  return fault == none && takes_epilogue;
}

}  // namespace tessera::tile::detail
