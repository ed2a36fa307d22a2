// Every element type, and the conversions between them.
#pragma once

#include "tessera/tile/types/complex.h"
#include "tessera/tile/types/convert.h"
#include "tessera/tile/types/element.h"
#include "tessera/tile/types/half.h"
#include "tessera/tile/types/narrow_float.h"
#include "tessera/tile/types/packed_array.h"
#include "tessera/tile/types/sub_byte.h"
