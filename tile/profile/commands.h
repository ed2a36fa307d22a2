// tile-profile's commands. Each takes the words after its name, and returns whether every result was right.
#pragma once

#include <string>
#include <vector>

namespace tessera::tile::profile {

bool list_kernels(const std::vector<std::string>& words);
bool run_kernels(const std::vector<std::string>& words);

// These two are linked only where the engine is built too.
bool sweep_engine(const std::vector<std::string>& words);
bool fit_engine(const std::vector<std::string>& words);

}  // namespace tessera::tile::profile
