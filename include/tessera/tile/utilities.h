// What tests of kernels need on the host: tensors, fills, the reference GEMM, comparisons and norms. Plain C++.
#pragma once

#include "tessera/tile/reference/compare.h"
#include "tessera/tile/reference/elementwise.h"
#include "tessera/tile/reference/gemm.h"
#include "tessera/tile/reference/host_tensor.h"
