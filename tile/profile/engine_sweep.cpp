// `sweep`: times each of the engine's GEMM instances and splits that could win, chained as in a model.
#include "profile/engine_sweep.h"

#include "profile/commands.h"

namespace tessera::tile::profile {

Weight parse_weight(const std::string& mode, const std::string& shape, const std::string& where) {
  const bool gated = shape.ends_with('g');
  const auto sides = split_at(shape.substr(0, shape.size() - gated), 'x');
  if (sides.size() != 2) fail("{} needs a weight such as 6144x4096 or 28672x4096g, not {:?}.", where, shape);
  Weight weight{
      .num_outputs = parse_number(sides[0], 1, where), .num_inputs = parse_number(sides[1], 1, where), .gated = gated};
  if (weight.num_outputs % 16 != 0 || weight.num_inputs % 16 != 0 ||
      std::max(weight.num_outputs, weight.num_inputs) > max_sweep_side) {
    fail("{} needs sides that are multiples of 16, up to {}, not {:?}.", where, max_sweep_side, shape);
  }
  weight.quantization = quantization_of(mode);
  return weight;
}

bool sweep_engine(const std::vector<std::string>& words) {
  const Flags flags(words, {{"--modes", "bf16,fp8,fp8-blocks,w8a16,w4a16,w4a8"},
                            {"--rows", "8,32,64,128,256,512,2048"},
                            {"--weights", "6144x4096,4096x4096,28672x4096g,4096x14336"}});
  const auto row_counts = flags.numbers("--rows");
  if (std::ranges::max(row_counts) > max_sweep_side) fail("--rows may be {} at most.", max_sweep_side);
  std::vector<std::pair<std::string, Weight>> weights;
  for (const std::string& mode : flags.list("--modes")) {
    for (const std::string& shape : flags.list("--weights")) {
      weights.emplace_back(format_text("{},{}", mode, shape), parse_weight(mode, shape, "--weights"));
    }
  }

  LinearBench bench;
  const cuda::Chip& chip = bench.chip();
  print_line(sweep_header);
  bool all_right = true;
  for (const auto& named : weights) {
    bench.gemm(row_counts, named.second, true, [&](const LinearTiming& timing) {
      const auto config = cuda::gemm_instances[timing.plan.instance];
      const int splits = timing.plan.num_splits;
      print_line(format_text("{},{},{},{},{},{},{},{},{:.0f},{},{:.2f},{}", named.first, timing.num_rows, config.rows,
                             config.columns, config.multicast, splits, chip.num_sms(), chip.max_clusters[splits],
                             chip.bytes_per_us, timing.planned, timing.microseconds,
                             timing.correct ? "right" : "wrong"));
      all_right = all_right && timing.correct;
    });
  }
  return all_right;
}

}  // namespace tessera::tile::profile
