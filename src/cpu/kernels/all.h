// Every kernel, over the vector layer that the including source has defined:
//   lanes, tile_rows     floats in a vector, and rows of a product that fit in registers two vectors wide
//   Floats, Ints         the vectors, with the compiler's operators
//   splat, multiply_add  as named
//   load                 from Bf16 and from Fp16
//   lane_bits            a comparison's result, one bit a lane
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/rope_store.h"
#include "cpu/kernels/sample.h"

namespace tessera::cpu {
namespace {

constexpr Kernels all_kernels{lanes, add_norm, linear, rope_store, attention, sample};

}  // namespace
}  // namespace tessera::cpu
