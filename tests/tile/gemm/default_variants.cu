// The types that Hopper runs without wgmma, with the tiles that they get by default.
#include "epilogues.cuh"

namespace tessera::tile::test {

using Z = Complex<double>;
constexpr GemmConfig gemv_conjugate{.kernel = GemmKernel::gemv, .conjugate_a = true};

const bool default_variants[] = {
    add<automatic, Rows<float>, Rows<float>, Rows<float>>("automatic_fp32"),
    add<small(simt), Of<float, Strided>, Of<float, Strided>, Of<float, Strided>>("simt_fp32_strided"),
    add<small(simt), Rows<float>, Columns<float>, Rows<float>, With<double>>("simt_fp32_in_fp64"),
    add<small(simt), Rows<bf16>, Columns<int4_t>, Rows<bf16>>("simt_bf16_int4"),
    add<simt, Rows<Planar<float>>, Columns<Complex<float>>, Rows<Planar<float>>>("simt_planar"),
    add<sm80, Rows<double>, Columns<double>, Rows<double>>("sm80_fp64"),
    add<sm80, Columns<Z>, Columns<Z>, Rows<Z>>("sm80_complex_fp64"),
    add<sm80, Either<fp8_e4m3>, Either<fp8_e4m3>, Rows<bf16>>("sm80_e4m3"),
    add<sm80, Either<int8_t>, Either<int8_t>, Rows<int32_t>>("sm80_int8"),
    add<sm80, Either<uint4_t>, Either<uint4_t>, Rows<int32_t>>("sm80_uint4"),
    add<xoring(sm80), Either<uint1_t>, Either<uint1_t>, Rows<uint1_t>>("sm80_xor_to_bits"),
    add<automatic, Rows<bf16>, Columns<bf16>, Rows<bf16>, With<void, NoEpilogue, Entry::grouped>>("grouped_bf16"),
    add<gemv_conjugate, Either<Z>, Either<Z>, Either<Z>>("gemv_complex_conjugate"),
    add<automatic, Either<int8_t>, Columns<int8_t>, Rows<int32_t>, With<void, NoEpilogue, Entry::gemv>>("gemv_int8"),
};

}  // namespace tessera::tile::test
