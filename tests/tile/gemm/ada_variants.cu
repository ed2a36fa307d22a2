// The FP8 instructions of Ada. They are built as sm_89 PTX, which the driver compiles for any later chip.
#include "epilogues.cuh"

namespace tessera::tile::test {

constexpr GemmConfig fast{.kernel = GemmKernel::sm80, .tile = {64, 64}, .fast_sums = true};

const bool ada_variants[] = {
    add<fast, Rows<fp8_e4m3>, Columns<fp8_e5m2>, Rows<float>>("e4m3_e5m2_fast"),
};

}  // namespace tessera::tile::test
