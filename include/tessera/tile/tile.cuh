// All of tile that kernels use. Tests add tile/utilities.cuh, which is slower to compile.
#pragma once

#include "tessera/tile/gemm.cuh"
#include "tessera/tile/primitives.cuh"
#include "tessera/tile/tensors.h"
#include "tessera/tile/types.h"
