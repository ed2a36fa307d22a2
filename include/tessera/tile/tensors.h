// Every layout, references and views, alignment checks and tile copies. Plain C++: it needs no CUDA header.
#pragma once

#include "tessera/tile/layout/alignment.h"
#include "tessera/tile/layout/layouts.h"
#include "tessera/tile/layout/tensor_layouts.h"
#include "tessera/tile/layout/tensor_view.h"
#include "tessera/tile/layout/tile_copy.h"
