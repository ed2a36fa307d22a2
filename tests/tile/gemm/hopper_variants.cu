// The Hopper kernel's types, layouts, tiles and epilogues.
#include "epilogues.cuh"

namespace tessera::tile::test {

constexpr GemmConfig short_tile{.kernel = GemmKernel::hopper, .tile = {64, 128}, .stages = 3, .cluster = 2};
constexpr GemmConfig wide_tile{.kernel = GemmKernel::hopper, .tile = {128, 256}, .cluster = 1};
constexpr GemmConfig fast{.kernel = GemmKernel::hopper, .fast_sums = true};

const bool hopper_variants[] = {
    add<hopper, Either<fp16>, Either<fp16>, Either<fp16>>("hopper_fp16"),
    add<wide_tile, Columns<bf16>, Rows<bf16>, Rows<float>, With<void, Affine>>("hopper_bf16_affine"),
    add<short_tile, Rows<bf16>, Rows<bf16>, Columns<float>, With<void, Activations>>("hopper_bf16_activations"),
    add<hopper, Rows<tf32>, Columns<tf32>, Either<float>>("hopper_tf32"),
    add<fast, Rows<fp8_e4m3>, Columns<fp8_e4m3>, Rows<fp8_e4m3>>("hopper_e4m3_fast_to_e4m3"),
    add<short_tile, Rows<fp8_e5m2>, Columns<fp8_e4m3>, Either<bf16>>("hopper_e5m2_e4m3"),
    add<small(hopper), Rows<fp8_e5m2>, Columns<fp8_e5m2>, Rows<fp8_e5m2>>("hopper_e5m2_to_e5m2"),
    add<hopper, Rows<int8_t>, Columns<int8_t>, Either<int32_t>>("hopper_int8"),
    add<hopper, Rows<int8_t>, Columns<int8_t>, Either<bf16>, With<void, Dequantize>>("hopper_int8_dequantize"),
    add<short_tile, Rows<uint8_t>, Columns<int8_t>, Either<int32_t>, With<void, Stamp>>("hopper_uint8_int8"),
    add<small(hopper), Rows<uint8_t>, Columns<uint8_t>, Of<uint8_t, ColumnMajorInterleaved<32>>>(
        "hopper_uint8_to_interleaved"),
    add<small(hopper), Rows<fp16>, Columns<fp16>, Rows<fp16>, With<void, NoEpilogue, Entry::gemm, Columns<float>>>(
        "hopper_fp16_other_c"),
};

}  // namespace tessera::tile::test
