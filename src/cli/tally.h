// Counts the responses to a stream of requests, and sums them up as an exit status.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tessera::cli {

class Tally {
 public:
  int64_t num_responses() const { return num_responses_; }

  void add_success() { ++num_responses_; }
  void add_error(int64_t line_number, std::string_view message);

  // Prints the one message that goes with a status other than 0.
  int conclude() const;

 private:
  int64_t num_responses_ = 0;
  int64_t num_errors_ = 0;
  std::string first_error_;
};

}  // namespace tessera::cli
