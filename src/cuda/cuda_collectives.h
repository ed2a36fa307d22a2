// The way in to the GPU's collectives. It exists in every build; one made without CUDA has no back end to give it.
#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"
#include "ops/collectives.h"

namespace tessera {

struct CudaRanks {
  int32_t rank = 0;
  Peers stage;
  Peers pipeline;
  bool shares_gpus = false;  // some ranks have the same one
  bool is_one_machine = true;
  bool is_stage_on_one_machine = true;
  int32_t width = 0;  // of the residual
  bool deterministic = false;
};

// Throws an Error if NCCL cannot be loaded, or TESSERA_ALL_REDUCE has a wrong value. It waits for no other rank.
void check_cuda_collectives();

// Every rank calls it at once, with a back end from make_cuda_backend(). NCCL cannot be shut down while a graph holds
// its work, so the result must outlive the back end.
std::unique_ptr<Collectives> make_cuda_collectives(Backend& backend, const CudaRanks& ranks);

// Tells apart a machine's GPUs, however each process numbers them.
std::string gpu_bus_id(const Backend& backend);

}  // namespace tessera
