// The 16-bit floats. They are CUDA's own types, so this header needs the toolkit's, though not nvcc.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "tessera/tile/types/convert.h"
#include "tessera/tile/types/narrow_float.h"

namespace tessera::tile {

using bf16 = __nv_bfloat16;
using fp16 = __half;

namespace detail {

// By function, since PyTorch extensions are compiled with these types' conversion operators turned off.
template <>
struct FloatCodec<bf16> {
  TESSERA_HOST_DEVICE static bf16 narrow(float value) { return __float2bfloat16_rn(value); }
  TESSERA_HOST_DEVICE static float widen(bf16 value) { return __bfloat162float(value); }
};

template <>
struct FloatCodec<fp16> {
  TESSERA_HOST_DEVICE static fp16 narrow(float value) { return __float2half_rn(value); }
  TESSERA_HOST_DEVICE static float widen(fp16 value) { return __half2float(value); }
};

}  // namespace detail
}  // namespace tessera::tile

template <>
class std::numeric_limits<__nv_bfloat16> : public tessera::tile::detail::NarrowLimits<__nv_bfloat16, uint16_t, 8, 7> {};
template <>
class std::numeric_limits<__half> : public tessera::tile::detail::NarrowLimits<__half, uint16_t, 5, 10> {};
