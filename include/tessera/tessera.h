// The whole runtime API, but for tessera/cuda.h, which needs CUDA's own headers.
#pragma once

#include "tessera/decoder.h"
#include "tessera/engine.h"
#include "tessera/error.h"
#include "tessera/generate.h"
#include "tessera/llm.h"
#include "tessera/logger.h"
#include "tessera/stream.h"
#include "tessera/tensor.h"
#include "tessera/workspace.h"
