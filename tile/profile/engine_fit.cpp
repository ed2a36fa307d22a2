// `fit`: searches for the constants with which the engine's cost model picks best among the timings of sweeps.
#include <array>
#include <charconv>
#include <cmath>
#include <fstream>
#include <map>
#include <random>

#include "base/files.h"
#include "cuda/gemm_costs_table.h"
#include "profile/commands.h"
#include "profile/engine_sweep.h"

namespace tessera::tile::profile {
namespace {

using cuda::GemmCosts;

struct Term {
  const char* name;
  double GemmCosts::* value;
};

#define TERM(name) \
  Term { #name, &GemmCosts::name }
constexpr std::array terms{TERM(product_us),
                           TERM(shared_weight_us),
                           TERM(fp8_groups_multiplies),
                           TERM(w8a16_multiplies),
                           TERM(w4a16_multiplies),
                           TERM(w4a8_multiplies),
                           TERM(fp8_groups_warpgroup_us),
                           TERM(w8a16_warpgroup_us),
                           TERM(w4a16_warpgroup_us),
                           TERM(w4a8_warpgroup_us),
                           TERM(extra_warpgroups),
                           TERM(load_us),
                           TERM(exposed_load_us),
                           TERM(step_us),
                           TERM(cache_us_per_byte),
                           TERM(idle_penalty),
                           TERM(reread_penalty),
                           TERM(finish_area_us),
                           TERM(split_us),
                           TERM(split_area_us),
                           TERM(split_part_us),
                           TERM(early_bytes),
                           TERM(multicast_factor)};
#undef TERM
static_assert(terms.size() * sizeof(double) == sizeof(GemmCosts), "list every constant, in order");
constexpr size_t num_fitted = terms.size() - 2;

struct Timing {
  cuda::GemmPlan plan;
  double us = 0;
};

// One product on one chip, and the plans among which the model must choose.
struct Contest {
  int32_t num_rows = 0;
  cuda::BlockedWeight weight;
  cuda::Chip chip;
  std::vector<Timing> timings;
};

double parse_positive(const std::string& text, const std::string& where) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(value > 0) || std::isinf(value)) {
    fail("{} needs a number above 0, not {:?}.", where, text);
  }
  return value;
}

void add_row(std::map<std::string, Contest>& contests, const std::string& line, const std::string& where) {
  const auto names = split_at(sweep_header, ','), cells = split_at(line, ',');
  if (cells.size() != names.size())
    fail("{} has {} columns, not the {} that a sweep writes.", where, cells.size(), names.size());
  const auto cell = [&](const char* name) { return cells[std::ranges::find(names, name) - names.begin()]; };
  const auto number = [&](const char* name) { return parse_number(cell(name), 1, where + ": " + name); };
  if (cell("verdict") != "right") fail("{} times a wrong result. Mend the kernel, and sweep again.", where);

  const cuda::BlockedWeight weight = cuda::blocks_of(parse_weight(cell("mode"), cell("weight"), where));
  const auto instance = std::ranges::find_if(cuda::gemm_instances, [&](const auto& config) {
    return config.rows == number("tile_rows") && config.columns == number("tile_columns") &&
           config.multicast == number("multicast");
  });
  const int num_splits = number("splits");
  if (instance == cuda::gemm_instances.end() || num_splits > detail::max_gemm_splits) {
    fail("{} times a tile or a split that this build lacks. Sweep again.", where);
  }
  if (number("rows") > max_sweep_side) fail("{} has more rows than a sweep may.", where);
  if (instance->multicast > 1) return;

  Contest& contest = contests[format_text("{} {} {} {} {}", cell("mode"), cell("weight"), cell("rows"), cell("sms"),
                                          cell("bytes_per_us"))];
  contest.num_rows = number("rows");
  contest.weight = weight;
  contest.chip.bytes_per_us = parse_positive(cell("bytes_per_us"), where + ": bytes_per_us");
  contest.chip.max_clusters[num_splits] = number("clusters");
  contest.chip.max_clusters[1] = number("sms");
  contest.timings.push_back({{static_cast<int>(instance - cuda::gemm_instances.begin()), num_splits},
                             parse_positive(cell("us"), where + ": us")});
}

std::vector<Contest> read_contests(const std::vector<std::string>& paths) {
  std::map<std::string, Contest> by_product;
  for (const std::string& path : paths) {
    int line_number = 0;
    for (std::string line : split_at(read_text_file(path), '\n')) {
      ++line_number;
      line.erase(line.find_last_not_of(" \t\r") + 1);
      line = lower_case(line);
      if (!line.empty() && line != sweep_header)
        add_row(by_product, line, format_text("line {} of {:?}", line_number, path));
    }
  }
  if (by_product.empty()) fail("there are no timings to fit. Name the files that tile-profile sweep wrote.");
  std::vector<Contest> contests;
  contests.reserve(by_product.size());
  for (auto& [product, contest] : by_product) contests.push_back(std::move(contest));
  return contests;
}

struct Candidate {
  GemmCosts costs = cuda::gemm_costs;
  double launch_us = 2;  // in every timing, so no choice depends on it
};

// Regret is the time of the model's choice over the best time.
struct Score {
  double loss = 0;
  double mean_regret = 0;
  double worst_regret = 0;
};

// The loss is mostly regret, in which short products count less. Regret alone is flat nearly everywhere, so the error
// of the estimates is added, less nine tenths of what all plans of a contest share.
Score score(const std::vector<Contest>& contests, Candidate candidate) {
  candidate.costs.early_bytes = 0;
  Score result;
  double regrets = 0, weights = 0, squares = 0, num_timings = 0;
  for (const Contest& contest : contests) {
    double least_estimate = INFINITY, chosen_us = 0, best_us = INFINITY, errors = 0;
    for (const Timing& timing : contest.timings) {
      const double estimate =
          cuda::estimate_us(contest.num_rows, contest.weight, timing.plan, contest.chip, candidate.costs);
      if (estimate < least_estimate) least_estimate = estimate, chosen_us = timing.us;
      best_us = std::min(best_us, timing.us);
      const double error = std::log((estimate + candidate.launch_us) / timing.us);
      errors += error, squares += error * error;
    }
    const auto count = static_cast<double>(contest.timings.size());
    squares -= 0.99 * errors * errors / count;
    num_timings += count;
    const double regret = chosen_us / best_us, weight = std::sqrt(std::min(best_us, 40.0));
    regrets += weight * std::log(regret), weights += weight;
    result.mean_regret += regret / static_cast<double>(contests.size());
    result.worst_regret = std::max(result.worst_regret, regret);
  }
  result.loss = regrets / weights + 0.6 * squares / num_timings;
  return result;
}

// A seeded random walk that takes only steps downhill. A constant that the sweeps never exercise must not drift, so
// each change is then undone unless that hurts.
Candidate search(const std::vector<Contest>& contests, int num_steps) {
  std::mt19937 random(0);
  std::normal_distribution<double> normal;
  Candidate best;
  double least = score(contests, best).loss;
  for (int step = 0; step < num_steps; ++step) {
    Candidate next = best;
    const double reach = std::array{0.02, 0.1, 0.4}[random() % 3];
    const auto nudge = [&](double& value) {
      if (random() % 4 == 0) value = std::stod(format_text("{:.4g}", value * std::exp(reach * normal(random))));
    };
    for (size_t i = 0; i < num_fitted; ++i) nudge(next.costs.*terms[i].value);
    nudge(next.launch_us);
    if (const double loss = score(contests, next).loss; loss < least) best = next, least = loss;
  }
  for (const Term& term : terms) {
    Candidate undone = best;
    undone.costs.*term.value = cuda::gemm_costs.*term.value;
    if (score(contests, undone).loss <= least) best = undone;
  }
  return best;
}

void write_table(const std::string& path, const GemmCosts& costs) {
  std::ofstream file(path);
  file << "// The GEMM's tuning table, as `tile-profile fit` writes it.\n#pragma once\n\n"
          "#include \"cuda/gemm_costs.h\"\n\nnamespace tessera::cuda {\n\ninline constexpr GemmCosts gemm_costs{\n";
  for (const Term& term : terms) file << format_text("    .{} = {:.4g},\n", term.name, costs.*term.value);
  file << "};\n\n}  // namespace tessera::cuda\n";
  if (!file.flush()) fail("{:?} cannot be written. Check its folder, and the disk.", path);
}

}  // namespace

bool fit_engine(const std::vector<std::string>& words) {
  const Flags flags(words, {{"--table", ""}, {"--steps", "9000"}}, true);
  const std::string& table = flags.text("--table");
  if (table.empty()) fail("fit needs --table, the file to write.");
  const auto contests = read_contests(flags.operands());
  for (const std::string& sweep : flags.operands()) {
    if (std::filesystem::exists(table) && std::filesystem::equivalent(table, sweep)) {
      fail("--table would overwrite the sweep {:?}. Name another file.", sweep);
    }
  }
  const Candidate fitted = search(contests, flags.number("--steps", 0));
  write_table(table, fitted.costs);
  print_line("table,products,mean_regret,worst_regret");
  for (const auto& [name, candidate] : {std::pair{"compiled", Candidate{}}, {"fitted", fitted}}) {
    const Score result = score(contests, candidate);
    print_line(format_text("{},{},{:.4f},{:.4f}", name, contests.size(), result.mean_regret, result.worst_regret));
  }
  return true;
}

}  // namespace tessera::tile::profile
