// cuBLASLt, as the yardstick.
#pragma once

#include <functional>
#include <memory>

#include "profile/problem.h"

struct cublasLtContext;

namespace tessera::tile::profile {

class Cublas {
 public:
  Cublas();

  // Something that runs the call with the algorithm that cuBLAS prefers, or nothing if cuBLAS has none.
  std::function<void()> prepare(const CatalogueEntry& entry, const GemmCall& call);

 private:
  static constexpr size_t workspace_bytes = 64 << 20;

  Bytes workspace_{workspace_bytes};
  std::shared_ptr<cublasLtContext> handle_;
};

}  // namespace tessera::tile::profile
