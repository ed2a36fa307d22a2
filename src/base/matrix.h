// The engine's matrices are those that a Workspace carves. Operations need their data aligned to 128 bytes and their
// stride a multiple of 8. An operand that is left out has no data.
#pragma once

#include "tessera/workspace.h"
