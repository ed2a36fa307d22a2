// How much of the machine this process may use. `root` is the folder that holds proc/ and sys/.
#pragma once

#include <cstdint>
#include <filesystem>

namespace tessera::cpu {

// The affinity mask's count, or the tightest cgroup quota rounded up.
int usable_cores(const std::filesystem::path& root = "/");

// MemAvailable, or the room under the tightest cgroup limit. Cached files count as room, since they can be dropped.
int64_t available_memory_bytes(const std::filesystem::path& root = "/");

bool is_amd();

// Whether the processor has AMX and Linux lets this process use it, which this asks for.
bool enable_amx();

}  // namespace tessera::cpu
