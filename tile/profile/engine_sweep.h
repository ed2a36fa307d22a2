// What `sweep` writes and `fit` reads.
#pragma once

#include "linear_bench.h"
#include "profile/flags.h"

namespace tessera::tile::profile {

inline constexpr const char* sweep_header =
    "mode,weight,rows,tile_rows,tile_columns,multicast,splits,sms,clusters,bytes_per_us,planned,us,verdict";

inline constexpr int32_t max_sweep_side = 1 << 18;

// `shape` is OUTPUTSxINPUTS, with a g after it if the weight is gated.
Weight parse_weight(const std::string& mode, const std::string& shape, const std::string& where);

}  // namespace tessera::tile::profile
