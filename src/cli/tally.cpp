#include "cli/tally.h"

#include "base/format.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace tessera::cli {

void Tally::add_error(int64_t line_number, std::string_view message) {
  ++num_responses_;
  if (num_errors_++ == 0) first_error_ = format_text("line {}: {}", line_number, message);
}

int Tally::conclude() const {
  if (num_errors_ == 0) return exit_success;
  print_error(format_text("{} of {} requests failed, and their responses say why. The first is on {}", num_errors_,
                          num_responses_, first_error_));
  return exit_bad_requests;
}

}  // namespace tessera::cli
