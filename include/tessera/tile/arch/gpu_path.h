// The environment variable that makes Hopper run the kernels of earlier chips.
#pragma once

#include <strings.h>

#include <cstdlib>

namespace tessera::tile::detail {

enum class GpuPath { best, sm80, sm90, unknown };

inline constexpr const char* unknown_gpu_path = "TESSERA_GPU_PATH must be sm80 or sm90, or unset.";

inline GpuPath requested_gpu_path() {
  const char* name = std::getenv("TESSERA_GPU_PATH");
  if (name == nullptr || *name == '\0') return GpuPath::best;
  if (strcasecmp(name, "sm80") == 0) return GpuPath::sm80;
  return strcasecmp(name, "sm90") == 0 ? GpuPath::sm90 : GpuPath::unknown;
}

}  // namespace tessera::tile::detail
