// Where keys and values lie inside the cache's pages.
#pragma once

#include <cstdint>

#include "ops/operations.h"

namespace tessera::cuda {

inline constexpr int key_granule = 64;  // keys that are fetched together; a page holds a whole number of granules
inline constexpr int strip_keys = 16;   // in the smallest fetch, which a sequence's last granule is made of

// A 16-bit cache is one matrix, a head wide. This is the row of a page's first token for a key head or, from num_kv on,
// a value head.
TESSERA_HOST_DEVICE constexpr int64_t kv_row(int32_t page, int32_t kv_index, int32_t num_kv, int32_t page_size) {
  return (int64_t{page} * 2 * num_kv + kv_index) * page_size;
}

// An 8-bit page is [kv head][page_size / 16][keys, values] of strips, so a granule's keys and values are one run of
// bytes. A strip is [head size / 16] tiles of [16 tokens][16 codes], as `ldmatrix` reads them, and then in int8 the
// tokens' scales. Int8 codes are stored plus 128, which widens faster.
struct StripLayout {
  static constexpr int tile_columns = 16;
  static constexpr int tile_bytes = strip_keys * tile_columns;

  int32_t num_kv = 0;
  int32_t page_size = 0;
  int32_t code_bytes = 0;   // of a strip
  int32_t strip_bytes = 0;  // with its scales

  static constexpr StripLayout of(Heads heads, int32_t page_size, DType dtype) {
    const int32_t code_bytes = strip_keys * heads.size;
    return {heads.num_kv, page_size, code_bytes, code_bytes + (dtype == DType::int8 ? strip_keys * 4 : 0)};
  }

  // These give bytes: of the strip in the cache, and of a code and a scale in the strip.
  TESSERA_HOST_DEVICE constexpr int64_t strip(int32_t page, int32_t kv_head, int32_t token, bool is_value) const {
    const int64_t pair = (int64_t{page} * num_kv + kv_head) * (page_size / strip_keys) + token / strip_keys;
    return (2 * pair + (is_value ? 1 : 0)) * strip_bytes;
  }

  TESSERA_HOST_DEVICE static constexpr int32_t code(int32_t token, int32_t column) {
    return column / tile_columns * tile_bytes + token % strip_keys * tile_columns + column % tile_columns;
  }

  TESSERA_HOST_DEVICE constexpr int32_t scale(int32_t token) const { return code_bytes + token % strip_keys * 4; }
};

inline constexpr uint32_t int8_code_bias = 0x80808080;

}  // namespace tessera::cuda
