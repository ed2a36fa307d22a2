// Hopper's limits.
#pragma once

namespace tessera::tile::detail {

inline constexpr int max_shared_bytes = 227 * 1024;
inline constexpr int half_sm_shared_bytes = 113 * 1024;  // two such blocks fit one SM

}  // namespace tessera::tile::detail
