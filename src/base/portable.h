// Integer rounding and the host-and-device marker, which the engine shares with `tile`.
#pragma once

#include "tessera/detail/portable.h"
