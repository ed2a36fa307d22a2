// The flags that commands share, as tables that know nothing of the parser.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "cli/commands.h"
#include "cli/quantize.h"

namespace tessera::cli {

struct Flag {
  const char* names;  // with commas between; one without dashes is positional
  const char* type;   // of its value, for the help; null if it takes none
  const char* help;
  std::function<void(const std::string&)> read;  // throws an Error for a bad value
  bool repeats = false;
};

using Flags = std::vector<Flag>;

template <class Target>
auto text_into(Target& target) {
  return [&target](const std::string& text) { target = text; };
}

inline auto set_to(bool& target, bool value) {
  return [&target, value](const std::string& /*nothing*/) { target = value; };
}

// Each table writes to its argument, which must outlive it.
Flags engine_flags(EngineOptions& options);
Flags answer_flags(AnswerArguments& arguments);
Flags decoding_flags(protocol::Options& options);
Flags server_flags(server::Options& options);
Flags bench_flags(BenchArguments& arguments);
Flags perplexity_flags(PerplexityArguments& arguments);
Flags quantize_flags(QuantizeArguments& arguments);

}  // namespace tessera::cli
