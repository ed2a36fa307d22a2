// Guards a batch's output: against being overwritten, shared, or resumed with requests that it does not answer.
#pragma once

#include "cli/file.h"
#include "cli/line_reader.h"
#include "cli/tally.h"
#include "protocol/prompter.h"

namespace tessera::cli {

void check_distinct(const File& input, const File& output);

// Locks the file against other batches for as long as it is open. Unless resuming, it must be empty.
void claim_output(const File& output, bool resume);

// Takes from `requests` those that the output already answers, and cuts off its unfinished last line. Throws an Error,
// and changes nothing, if the output answers other requests.
Tally skip_answered(const File& output, LineReader& requests, const protocol::Prompter& prompter);

}  // namespace tessera::cli
