// The host's utilities, and their counterparts on the GPU.
#pragma once

#include "tessera/tile/reference/on_device.cuh"
#include "tessera/tile/types.h"
#include "tessera/tile/utilities.h"
