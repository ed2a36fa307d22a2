// The sm_80 kernel's types and layouts. They are built as sm_80 PTX, which the driver compiles for any later chip.
#include "epilogues.cuh"

namespace tessera::tile::test {

constexpr GemmConfig tall{.kernel = GemmKernel::sm80, .tile = {256, 128}, .stages = 2};
using Z = Complex<double>;

const bool sm80_variants[] = {
    add<small(sm80), Either<fp16>, Either<fp16>, Either<fp16>>("fp16"),
    add<tall, Columns<bf16>, Rows<bf16>, Rows<float>, With<void, Affine>>("bf16_affine"),
    add<small(sm80), Rows<fp16>, Rows<fp16>, Rows<fp16>, With<fp16>>("fp16_sums"),
    add<small(sm80), Rows<tf32>, Rows<tf32>, Rows<float>>("tf32_rows"),
    add<small(sm80), Columns<tf32>, Columns<tf32>, Rows<tf32>>("tf32_columns_to_tf32"),
    add<small(sm80), Columns<double>, Rows<double>, Either<double>>("fp64"),
    add<small(sm80), Either<fp8_e4m3>, Either<fp8_e5m2>, Either<fp8_e4m3>>("e4m3_e5m2"),
    add<small(sm80), Either<uint8_t>, Either<int8_t>, Either<int32_t>>("uint8_int8"),
    add<small(sm80), Either<int4_t>, Either<int4_t>, Either<int4_t>>("int4_to_int4"),
    add<small(sm80), Either<uint4_t>, Either<int4_t>, Rows<int32_t>>("uint4_int4"),
    add<small(sm80), Either<uint1_t>, Either<uint1_t>, Rows<int32_t>>("and"),
    add<xoring(small(sm80)), Either<uint1_t>, Either<uint1_t>, Rows<int32_t>>("xor"),
    add<conjugating(small(sm80), false, true), Rows<Z>, Rows<Z>, Either<Z>>("complex_fp64_conjugate_b"),
    add<conjugating(small(sm80), true, true), Rows<Complex<tf32>>, Rows<Complex<tf32>>, Rows<Complex<float>>>(
        "complex_tf32_conjugate_both"),
    add<conjugating(small(sm80), true, false), Rows<Planar<fp16>>, Rows<Planar<fp16>>, Rows<Planar<fp16>>>(
        "planar_fp16_conjugate_a"),
    add<small(sm80), Rows<Planar<double>>, Columns<Planar<double>>, Rows<Planar<double>>>("planar_fp64"),
    add<sm80, Columns<Planar<tf32>>, Rows<Planar<tf32>>, Rows<Planar<float>>>("planar_tf32_in_a_halved_tile"),
    add<sm80, Columns<tf32>, Rows<tf32>, Rows<float>>("tf32_in_a_halved_tile"),
    add<small(sm80), Rows<Complex<bf16>>, Columns<Planar<bf16>>, Rows<Complex<float>>>("complex_and_planar_bf16"),
    add<small(sm80), Of<int8_t, ColumnMajorInterleaved<32>>, Of<int8_t, RowMajorInterleaved<32>>,
        Of<int8_t, ColumnMajorInterleaved<32>>>("int8_interleaved"),
    add<small(sm80), Of<fp16, BlockLinear<8, 16>>, Of<fp16, Strided>, Of<float, BlockLinear<4, 4>>>("fp16_odd_layouts"),
};

}  // namespace tessera::tile::test
