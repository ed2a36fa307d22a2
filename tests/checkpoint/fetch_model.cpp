// Resolves a model for the hub's tests: fetch_model MODEL [config] [tokenizer] [weights]. Prints a line for each
// progress report and each wait, then the folder.
#include <iostream>
#include <set>

#include "base/format.h"
#include "checkpoint/hub.h"

int main(int argc, char** argv) try {
  if (argc < 2) tessera::fail("usage: fetch_model MODEL [config] [tokenizer] [weights]");
  const std::set<std::string_view> parts(argv + 2, argv + argc);
  const auto report = [](std::string_view what, int64_t done_bytes, int64_t total_bytes) {
    std::cout << what << " " << done_bytes << " " << total_bytes << "\n" << std::flush;
  };
  const auto waiting = [](std::string_view file) { std::cout << "waiting for " << file << "\n" << std::flush; };
  const std::filesystem::path folder = tessera::resolve_model(
      argv[1], {parts.contains("config"), parts.contains("tokenizer"), parts.contains("weights")}, report, waiting);
  std::cout << folder.string() << "\n";
  return 0;
} catch (const tessera::Error& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
