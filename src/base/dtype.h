// The engine's element types are the public ones.
#pragma once

#include "tessera/dtype.h"
