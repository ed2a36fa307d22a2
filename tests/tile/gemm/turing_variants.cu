// What a Turing chip runs. It is built as sm_75 PTX, which the driver compiles for any later chip.
#include "epilogues.cuh"

namespace tessera::tile::test {

const bool turing_variants[] = {
    add<automatic, Rows<fp16>, Columns<fp16>, Rows<fp16>>("automatic_fp16"),
    add<small(wmma), Columns<fp16>, Rows<fp16>, Either<fp16>, With<fp16>>("wmma_fp16_sums"),
    add<wmma, Either<int8_t>, Either<int8_t>, Either<int32_t>>("wmma_int8"),
    add<small(wmma), Either<int4_t>, Either<int4_t>, Rows<int32_t>>("wmma_int4"),
    add<small(wmma), Rows<uint8_t>, Columns<uint8_t>, Rows<int32_t>>("wmma_uint8"),
    add<small(wmma), Rows<uint4_t>, Columns<uint4_t>, Rows<int32_t>>("wmma_uint4"),
    add<xoring(small(wmma)), Either<uint1_t>, Either<uint1_t>, Rows<int32_t>>("wmma_xor"),
    add<simt, Rows<float>, Rows<float>, Rows<float>, With<void, Affine>>("simt_fp32"),
    add<small(simt), Columns<double>, Columns<double>, Rows<double>>("simt_fp64"),
    add<small(simt), Rows<bf16>, Columns<bf16>, Rows<bf16>>("simt_bf16"),
    add<small(simt), Rows<uint1_t>, Columns<uint1_t>, Rows<int32_t>>("simt_and"),
};

}  // namespace tessera::tile::test
