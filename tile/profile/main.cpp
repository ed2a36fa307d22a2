// tile-profile: lists, verifies and times the catalogue's kernels, and tunes the engine's GEMM.
#include <algorithm>
#include <cstdio>

#include "profile/commands.h"
#include "tessera/error.h"

namespace tessera::tile::profile {
namespace {

constexpr const char* usage = R"(usage: tile-profile COMMAND [FLAGS]

Results go to standard output, as CSV. Values are lists, with commas between the items.
Sizes may be ranges: FIRST:LAST:STEP or FIRST:LAST:*FACTOR.

list    the catalogue's kernels
  --name PATTERNS      kernels' names, with * and ? as in the shell
  --type PATTERNS      the operands' type

run     verify each kernel on each shape, and time it beside cuBLAS; takes list's flags too
  --size SIZES         m, n and k at once (4096)
  --m, --n, --k SIZES  one of them, in place of --size
  --layouts LIST       A's and B's orders, of rr, rc, cr and cc (rc)
  --splits LIST        parts of the depth: 4 is serial and 4p parallel (1)
  --beta LIST          whole numbers (0)
  --rounds N           the median of this many is reported; 0 only verifies (6)
  --milliseconds N     of calls in a round (20)

sweep   time each of the engine's GEMM instances and splits that could win
  --modes LIST         of bf16, fp8, fp8-blocks, int8, w8a16, w4a16 and w4a8 (all but int8)
  --rows SIZES         (8,32,64,128,256,512,2048)
  --weights LIST       OUTPUTSxINPUTS, with a g after a gated one (those of Llama 3.1 8B)

fit     fit the engine's cost model to the CSV files of sweeps: tile-profile fit FILE... --table FILE
  --table FILE         where to write the table, normally src/cuda/gemm_costs_table.h
  --steps N            of the search, which starts from the table that was compiled in (9000)

The status is 1 if a result was wrong, and 2 after an error.
)";

bool run(const std::string& command, const std::vector<std::string>& words) {
  if (command == "list") return list_kernels(words);
  if (command == "run") return run_kernels(words);
  if (command != "sweep" && command != "fit")
    throw Error("there is no command \"" + command + "\". See tile-profile --help.");
#ifdef TESSERA_WITH_ENGINE
  return command == "sweep" ? sweep_engine(words) : fit_engine(words);
#else
  throw Error(
      command +
      " needs the engine's kernels. Build from the repository's root, with -DTESSERA_CUDA=ON -DTESSERA_TILE_TOOLS=ON.");
#endif
}

}  // namespace
}  // namespace tessera::tile::profile

int main(int argc, char** argv) try {
  namespace profile = tessera::tile::profile;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.empty() || std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
    std::fputs(profile::usage, words.empty() ? stderr : stdout);
    return words.empty() ? 2 : 0;
  }
  return profile::run(words[0], {words.begin() + 1, words.end()}) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
