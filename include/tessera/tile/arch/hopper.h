// Hopper's limits.
#pragma once

namespace tessera::tile::detail {

inline constexpr int max_shared_bytes = 227 * 1024;
// Two blocks of this size fit one SM, which is what lets a kernel start under the one before it.
inline constexpr int half_sm_shared_bytes = 113 * 1024;

}  // namespace tessera::tile::detail
