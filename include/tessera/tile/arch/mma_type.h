// The types that tensor cores multiply, by their names in PTX.
#pragma once

namespace tessera::tile::detail {

enum class MmaType { none, f64, tf32, f16, bf16, e4m3, e5m2, s8, u8, s4, u4, b1_and, b1_xor };

}  // namespace tessera::tile::detail
