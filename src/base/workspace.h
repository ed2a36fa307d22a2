// The engine carves its memory with the public Workspace.
#pragma once

#include "base/portable.h"
#include "tessera/workspace.h"
