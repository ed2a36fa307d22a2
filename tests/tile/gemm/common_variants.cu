// Every kernel and every mode once. The other types and layouts are in the programs that `make acceptance` builds.
#include "epilogues.cuh"

namespace tessera::tile::test {

const bool common_variants[] = {
    add<automatic, Rows<bf16>, Columns<bf16>, Rows<bf16>>("automatic_bf16"),
    add<hopper, Rows<bf16>, Columns<bf16>, Either<bf16>>("hopper_bf16"),
    add<sm80, Rows<bf16>, Columns<bf16>, Either<bf16>>("sm80_bf16"),
    add<hopper, Rows<fp8_e4m3>, Columns<fp8_e4m3>, Either<float>, With<void, Stamp>>("hopper_e4m3"),
    add<small(sm80), Either<int8_t>, Either<int8_t>, Either<int8_t>>("sm80_int8_to_int8"),
    add<small(wmma), Rows<fp16>, Rows<fp16>, Rows<float>, With<void, Affine>>("wmma_fp16_affine"),
    add<conjugating(small(simt), true, false), Rows<Complex<float>>, Rows<Complex<float>>, Rows<Complex<float>>>(
        "simt_complex_conjugate_a"),
    add<small(sm80), Rows<fp16>, Rows<fp16>, Columns<float>, With<void, Stamp, Entry::grouped>>("grouped_fp16"),
    add<automatic, Either<bf16>, Columns<bf16>, Rows<float>, With<void, Stamp, Entry::gemv>>("gemv_bf16"),
    add<automatic, Either<fp16>, Rows<fp16>, Either<float>, With<void, Stamp, Entry::reduction>>("reduction_fp16"),
};

}  // namespace tessera::tile::test
