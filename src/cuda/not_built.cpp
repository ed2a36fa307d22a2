// Takes the back end's place in a build without CUDA.
#include "base/error.h"
#include "cuda/cuda_backend.h"
#include "cuda/cuda_collectives.h"

namespace tessera {

Stream Stream::on_gpu(int /*index*/, int /*priority*/) {
  throw Error("this program was built without CUDA. Rebuild it with `make CUDA=1`, or pass --device cpu.");
}

std::unique_ptr<Backend> make_cuda_backend(int device_index) { return make_cuda_backend(Stream::on_gpu(device_index)); }

std::unique_ptr<Backend> make_cuda_backend(const Stream& /*stream*/) {
  throw Error("this program was built without CUDA, so it has no GPU's stream to run on.");
}

void check_cuda_collectives() { Stream::on_gpu(); }

std::unique_ptr<Collectives> make_cuda_collectives(Backend& /*backend*/, const CudaRanks& /*ranks*/) {
  check_cuda_collectives();
  return nullptr;
}

std::string gpu_bus_id(const Backend& /*backend*/) { return {}; }

}  // namespace tessera
