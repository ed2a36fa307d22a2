#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "cuda/cuda_backend.h"

namespace tessera {

bool gpu_present() {
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    const std::string_view devices = visible;
    if (devices.empty() || devices.starts_with('-')) return false;
  }
  return std::filesystem::exists("/dev/nvidiactl");
}

}  // namespace tessera
