// The way in to the GPU back end. It exists in every build; one made without CUDA can only say so.
#pragma once

#include <memory>

#include "ops/backend.h"

namespace tessera {

// Whether the machine has an NVIDIA GPU that this process is meant to see, usable or not.
bool gpu_present();

// Throws an Error that says why, if the GPU cannot be used.
std::unique_ptr<Backend> make_cuda_backend(int device_index);
// On a GPU's stream that others share.
std::unique_ptr<Backend> make_cuda_backend(const Stream& stream);

}  // namespace tessera
