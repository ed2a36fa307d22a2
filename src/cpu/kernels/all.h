// Every kernel, over the vector layer that the including source has defined:
//   lanes, tile_rows     floats in a vector, and rows of a product that fit in registers two vectors wide
//   Floats, Ints         the vectors, with the compiler's operators
//   splat, multiply_add  as named
//   load                 from Bf16 and from Fp16; store rounds to Fp16
//   load_bytes           widens signed bytes; store_bytes keeps the low byte of each lane
//   add_products<Bits>   adds each lane's four unsigned codes of that many bits times four signed bytes. In four bits,
//                        the sums take 32 products at most
//   totals<Bits>         those sums as 32-bit integers
//   lane_bits            a comparison's result, one bit a lane
#pragma once

#include "cpu/kernels/adapt.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/rope_store.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/sample.h"

namespace tessera::cpu {
namespace {

constexpr Packing all_packing{lanes, false, widen_row, narrow_row, random_row, round_row};
constexpr Kernels all_kernels{all_packing, add_norm, linear, rope_store, attention, sample, adapt, quantize};

}  // namespace
}  // namespace tessera::cpu
