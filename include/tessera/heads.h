// The attention heads of a layer.
#pragma once

#include <cstdint>

namespace tessera {

struct Heads {
  int32_t num_query = 0;
  int32_t num_kv = 0;
  int32_t size = 0;  // elements in each
};

}  // namespace tessera
