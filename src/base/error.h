// The engine throws the public Error.
#pragma once

#include "tessera/error.h"
