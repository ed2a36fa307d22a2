// What /metrics reports, in Prometheus's text format.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "server/http.h"

namespace tessera {
class Engine;
}

namespace tessera::server {

// Of durations. Any thread may use it.
class Histogram {
 public:
  void observe(Clock::duration duration);
  std::string text(std::string_view name, std::string_view help) const;

 private:
  static constexpr std::array bounds_s = {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075,
                                          0.1,   0.25,   0.5,   1.0,    2.5,  5.0,   10.0, 30.0, 60.0, 120.0};

  std::array<std::atomic<int64_t>, bounds_s.size() + 1> counts_{};  // the last is for what exceeds every bound
  std::atomic<double> sum_s_ = 0;
};

struct Metrics {
  Histogram first_token;
  Histogram token_gap;
  std::atomic<int64_t> num_open_sequences = 0;
  std::map<int, int64_t> errors_by_status;  // the server's thread alone uses it

  // `engine` is null while the model loads.
  std::string text(const Engine* engine) const;
};

}  // namespace tessera::server
