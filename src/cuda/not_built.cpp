// Takes the back end's place in a build without CUDA.
#include "base/error.h"
#include "cuda/cuda_backend.h"

namespace tessera {

std::unique_ptr<Backend> make_cuda_backend(int /*device_index*/) {
  throw Error("this program was built without CUDA. Rebuild it with `make CUDA=1`, or pass --device cpu.");
}

}  // namespace tessera
