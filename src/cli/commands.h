// The commands, and what the command line tells each. They return the exit status, or throw an Error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "protocol/request.h"
#include "server/server.h"
#include "tessera/options.h"
#include "text/reply.h"

namespace tessera::cli {

inline constexpr int exit_success = 0;
inline constexpr int exit_failure = 1;
inline constexpr int exit_bad_command_line = 2;
inline constexpr int exit_bad_requests = 3;

struct ModelArguments {
  std::string name;  // a folder or a hub id
  std::optional<std::filesystem::path> chat_template;
  std::optional<ToolFormat> tool_format;
  EngineOptions engine;
};

struct AnswerArguments {
  protocol::Options options;
  std::optional<std::string> system;
  std::string template_variables;  // the text of a JSON object, or empty
  std::optional<std::string> adapter;
};

struct RunArguments {
  std::optional<std::string> prompt;
  bool raw = false;
};

struct BatchArguments {
  std::string input;  // "-" is standard input
  std::optional<std::string> output;
  bool resume = false;
};

struct BenchArguments {
  std::vector<int32_t> batch = {1};
  std::vector<int32_t> input_len = {128};
  std::vector<int32_t> output_len = {128};
  std::vector<int32_t> requests;  // empty: as many as the batch
  protocol::Options options;
  bool right_drafts = false;
};

// Throws an Error if the sizes contradict each other.
void check_bench_arguments(const BenchArguments& arguments, const EngineOptions& options);

int run(const ModelArguments& model, const AnswerArguments& answer, const RunArguments& arguments);
int chat(const ModelArguments& model, const AnswerArguments& answer);
int batch(const ModelArguments& model, const BatchArguments& arguments);
int serve(const ModelArguments& model, server::Options options);
int tokenize(const ModelArguments& model);
int info(const ModelArguments& model, bool json);
int bench(const ModelArguments& model, const BenchArguments& arguments, bool json);

}  // namespace tessera::cli
