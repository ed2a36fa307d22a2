// Sending tokens to their experts, and gathering what those return.
#pragma once

#include "cpu/thread_pool.h"
#include "ops/operations.h"

namespace tessera::cpu {

// Leaves `op.quantized` to the caller.
void route(ThreadPool& pool, const Route& op);

void combine(ThreadPool& pool, const Combine& op);

}  // namespace tessera::cpu
