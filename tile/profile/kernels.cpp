// `list` and `run`: picks entries of the catalogue, verifies them and times them beside cuBLAS.
#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "profile/commands.h"
#include "profile/cublas.h"
#include "profile/flags.h"

namespace tessera::tile::profile {
namespace {

using detail::require_success;
using Work = std::function<void()>;

bool matches(const std::string& pattern, std::string_view text) {
  return fnmatch(pattern.c_str(), std::string(text).c_str(), 0) == 0;
}

std::vector<CatalogueEntry> chosen_entries(const Flags& flags) {
  std::vector<CatalogueEntry> entries(catalogue().begin(), catalogue().end());
  for (const std::string flag : {"--name", "--type"}) {
    const auto patterns = flags.list(flag);
    const auto accepts = [&](const std::string& pattern, const CatalogueEntry& entry) {
      return matches(pattern, flag == "--name" ? entry.name : name_of(entry.operands));
    };
    for (const std::string& pattern : patterns) {
      if (std::ranges::any_of(catalogue(), [&](const auto& entry) { return accepts(pattern, entry); })) continue;
      throw Error(std::string("no kernel has ")
                      .append(flag)
                      .append(" \"")
                      .append(pattern)
                      .append("\". See tile-profile list."));
    }
    std::erase_if(entries, [&](const CatalogueEntry& entry) {
      return std::ranges::none_of(patterns, [&](const auto& pattern) { return accepts(pattern, entry); });
    });
  }
  if (entries.empty()) throw Error("no kernel has both that --name and that --type. See tile-profile list.");
  return entries;
}

std::string entry_columns(const CatalogueEntry& entry) {
  std::string line(entry.name);
  for (const ElementType type : {entry.operands, entry.sum, entry.result}) line.append(",").append(name_of(type));
  return line;
}

std::vector<Shape> chosen_shapes(const Flags& flags) {
  std::vector<Shape> shapes;
  for (const int32_t size : flags.numbers("--size")) shapes.push_back({size, size, size});
  const auto cross = [&](const auto& values, auto set) {
    if (shapes.size() * values.size() > 1'000'000)
      throw Error("this sweep has over a million shapes. Take longer steps.");
    std::vector<Shape> crossed;
    for (const Shape& shape : shapes) {
      for (const auto& value : values) set(crossed.emplace_back(shape), value);
    }
    shapes = std::move(crossed);
  };
  for (const auto& [flag, side] : {std::pair{"--m", &Shape::m}, {"--n", &Shape::n}, {"--k", &Shape::k}}) {
    if (!flags.text(flag).empty())
      cross(flags.numbers(flag), [side = side](Shape& shape, int32_t size) { shape.*side = size; });
  }
  cross(flags.list("--layouts"), [](Shape& shape, const std::string& orders) {
    if (!matches("[rc][rc]", orders)) throw Error("--layouts takes rr, rc, cr and cc, not \"" + orders + "\".");
    shape.a_order = orders[0] == 'r' ? Major::row : Major::column;
    shape.b_order = orders[1] == 'r' ? Major::row : Major::column;
  });
  cross(flags.list("--splits"), [](Shape& shape, const std::string& split) {
    shape.split.parallel = split.ends_with('p');
    shape.split.count = parse_number(split.substr(0, split.size() - shape.split.parallel), 1, "--splits");
  });
  cross(flags.list("--beta"),
        [](Shape& shape, const std::string& beta) { shape.beta = parse_number(beta, 0, "--beta"); });
  return shapes;
}

std::string shape_columns(const Shape& shape) {
  char line[96];
  std::snprintf(line, sizeof line, ",%d,%d,%d,%c%c,%d%s,%d", shape.m, shape.n, shape.k,
                shape.a_order == Major::row ? 'r' : 'c', shape.b_order == Major::row ? 'r' : 'c', shape.split.count,
                shape.split.parallel ? "p" : "", shape.beta);
  return line;
}

// Microseconds for each of `count` calls in a row.
double time_calls(const Work& work, int count) {
  const auto record = [] {
    cudaEvent_t event = nullptr;
    require_success(cudaEventCreate(&event), "timing");
    std::shared_ptr<CUevent_st> owned(event, cudaEventDestroy);
    require_success(cudaEventRecord(event), "timing");
    return owned;
  };
  const auto start = record();
  for (int i = 0; i < count; ++i) work();
  const auto end = record();
  float milliseconds = 0;
  require_success(cudaEventSynchronize(end.get()), "running a kernel");
  require_success(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing");
  return milliseconds * 1e3 / count;
}

// The median of each. They take turns, and the first changes each round, so that all meet the same clocks.
std::vector<double> time_in_turns(const std::vector<Work>& works, int num_rounds, int milliseconds) {
  const int count = static_cast<int>(std::clamp(milliseconds * 1e3 / time_calls(works[0], 1), 1.0, 1e5));
  std::vector<std::vector<double>> rounds(works.size());
  for (int round = 0; round < num_rounds; ++round) {
    for (size_t turn = 0; turn < works.size(); ++turn) {
      const size_t which = (round + turn) % works.size();
      rounds[which].push_back(time_calls(works[which], count));
    }
  }
  std::vector<double> medians;
  for (auto& times : rounds) {
    std::ranges::sort(times);
    medians.push_back((times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2);
  }
  return medians;
}

std::string timing_columns(const CatalogueEntry& entry, const Shape& shape, const std::vector<double>& microseconds) {
  const bool complex = entry.operands == ElementType::complex_fp32 || entry.operands == ElementType::complex_fp64;
  const double mega_operations = (complex ? 8e-6 : 2e-6) * shape.m * shape.n * shape.k;
  char ours[96], theirs[96] = ",,,";
  std::snprintf(ours, sizeof ours, ",%.2f,%.2f", microseconds[0], mega_operations / microseconds[0]);
  if (microseconds.size() > 1) {
    std::snprintf(theirs, sizeof theirs, ",%.2f,%.2f,%.3f", microseconds[1], mega_operations / microseconds[1],
                  microseconds[1] / microseconds[0]);
  }
  return std::string(ours) + theirs;
}

}  // namespace

bool list_kernels(const std::vector<std::string>& words) {
  const auto entries = chosen_entries(Flags(words, {{"--name", "*"}, {"--type", "*"}}));
  print_line("kernel,operands,sum,result,layouts");
  for (const CatalogueEntry& entry : entries) print_line(entry_columns(entry) + (entry.a_order ? ",rc" : ",any"));
  return true;
}

bool run_kernels(const std::vector<std::string>& words) {
  const Flags flags(words, {{"--name", "*"},
                            {"--type", "*"},
                            {"--size", "4096"},
                            {"--m", ""},
                            {"--n", ""},
                            {"--k", ""},
                            {"--layouts", "rc"},
                            {"--splits", "1"},
                            {"--beta", "0"},
                            {"--rounds", "6"},
                            {"--milliseconds", "20"}});
  const auto entries = chosen_entries(flags);
  const auto shapes = chosen_shapes(flags);
  const int num_rounds = flags.number("--rounds", 0), milliseconds = flags.number("--milliseconds", 0);
  require_success(cudaFree(nullptr), "looking for a GPU");
  Cublas cublas;

  print_line("kernel,operands,sum,result,m,n,k,layouts,splits,beta,us,tflops,cublas_us,cublas_tflops,ratio,verdict");
  bool all_right = true;
  for (const CatalogueEntry& entry : entries) {
    for (const Shape& shape : shapes) {
      const std::string head = entry_columns(entry) + shape_columns(shape);
      Problem problem(entry, shape);
      if (const GemmStatus status = entry.can_run(problem.call()); !status) {
        print_line(head + ",,,,,,\"skipped: " + status.error + "\"");
        continue;
      }
      std::vector<Work> works{[&] {
        if (const GemmStatus status = entry.run(problem.call()); !status) throw Error(status.error);
      }};
      const bool right = problem.verify(works[0]);
      all_right = all_right && right;
      std::string timings = ",,,,,";
      if (right && num_rounds > 0) {
        if (const Work peer = cublas.prepare(entry, problem.call())) {
          if (!problem.verify(peer))
            throw Error("cuBLAS disagrees with the reference, and is no yardstick, for " + head);
          works.push_back(peer);
        }
        problem.randomize();
        timings = timing_columns(entry, shape, time_in_turns(works, num_rounds, milliseconds));
      }
      print_line(head + timings + (right ? ",right" : ",wrong"));
    }
  }
  return all_right;
}

}  // namespace tessera::tile::profile
