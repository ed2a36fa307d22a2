// The way in to the CPU back end. On one instruction path its results are the same bits for any batch, chunking,
// thread count, page size or cache hit.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include "ops/backend.h"

namespace tessera {

// In rising order: a processor that has a path has those before it.
enum class CpuPath : uint8_t { portable, avx2, avx512_bw, avx512, avx512_bf16, amx };
inline constexpr std::array cpu_paths{CpuPath::portable, CpuPath::avx2,        CpuPath::avx512_bw,
                                      CpuPath::avx512,   CpuPath::avx512_bf16, CpuPath::amx};

inline constexpr int max_cpu_threads = 1024;

// How the head of a quantized 16-bit model is stored, and with it a tied table. Left plain, it would be half of what a
// step of a small model reads. `embed` takes no other quantization.
inline constexpr Quantization cpu_head_quantization{.codes = Codes::int8};

std::string_view name_of(CpuPath path);

// The last path that this processor has, and the one on which it runs fastest. Asking for AMX changes the whole process
// for good: its alternate signal stacks must then have room for the matrices.
CpuPath best_cpu_path(bool wants_amx = true);
CpuPath fastest_cpu_path();

// Zero threads means as many as affinity and the cgroup allow. The path is the fastest one, unless the environment
// variable TESSERA_CPU_PATH names another.
std::unique_ptr<Backend> make_cpu_backend(int num_threads);

std::unique_ptr<Backend> make_cpu_backend(int num_threads, CpuPath path);

}  // namespace tessera
