// The collectives of the CPU back end, over MPI.
#pragma once

#include <memory>

#include "model/world.h"
#include "ops/backend.h"
#include "ops/collectives.h"
#include "ranks/job.h"

namespace tessera {

// Every sum is taken in rank order, so a token's result does not depend on its batch. Each call has finished when it
// returns, as the back end's must have.
std::unique_ptr<Collectives> make_host_collectives(Job& job, const World& world, Backend& backend);

}  // namespace tessera
