// The part of the CPU back end that turns logits into tokens.
#pragma once

#include "cpu/kernels.h"
#include "ops/backend.h"

namespace tessera::cpu {

class SamplingBackend : public Backend {
 public:
  void edit_logits(const EditLogits& op) final;
  void sample(const Sample& op) final;
  void find_candidates(const FindCandidates& op) final;
  void score(const Score& op) final;

 private:
  virtual ThreadPool& pool() = 0;
  virtual const Kernels& kernels() const = 0;
};

}  // namespace tessera::cpu
