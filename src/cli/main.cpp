// Reads the command line, runs the command, and turns any failure into one message and an exit status.
#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <new>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "engine/setup.h"

namespace tessera::cli {
namespace {

using Reader = std::function<void(std::string)>;

// CLI11's own conversions read 010 as 8, saturate on overflow and split "[a,b]", so every value arrives as text.
template <class Number>
Number number(std::string_view text) {
  Number value{};
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  if (status == std::errc::result_out_of_range) throw CLI::ValidationError(format_text("{} is out of range", text));
  if (status != std::errc{} || end != text.end()) {
    throw CLI::ValidationError(format_text("'{}' is not a {}number", text, std::is_integral_v<Number> ? "whole " : ""));
  }
  return value;
}

int32_t positive(std::string_view text) {
  const auto value = number<int32_t>(text);
  if (value < 1) throw CLI::ValidationError(format_text("must be at least 1, but is {}", value));
  return value;
}

int32_t not_negative(std::string_view text) {
  const auto value = number<int32_t>(text);
  if (value < 0) throw CLI::ValidationError(format_text("must be 0 or more, but is {}", value));
  return value;
}

uint16_t port(std::string_view text) {
  const auto value = number<int32_t>(text);
  if (value < 0 || value > 65535) throw CLI::ValidationError(format_text("must be 0 to 65535, but is {}", value));
  return value;
}

server::Clock::duration seconds(std::string_view text) {
  const auto value = number<double>(text);
  if (!(value > 0 && value <= 86400)) {
    throw CLI::ValidationError(format_text("must be above 0 and at most 86400 seconds, but is {}", text));
  }
  return std::chrono::duration_cast<server::Clock::duration>(std::chrono::duration<double>(value));
}

// A browser's Origin header is compared with it exactly.
std::string origin(std::string_view text) {
  const size_t scheme_end = text.find("://");
  if (text != "*" && (scheme_end == text.npos || text.find_first_of("/*, ", scheme_end + 3) != text.npos)) {
    throw CLI::ValidationError(format_text("must be * or like https://example.com, with no path, but is '{}'", text));
  }
  return std::string(text);
}

// An empty key is usually a secret that went missing, and must not leave the server open.
void check_api_key(std::string_view key) {
  if (key.empty() || !std::ranges::all_of(key, [](char c) { return c > ' ' && c <= '~'; })) {
    fail("--api-key or TESSERA_API_KEY must be printable ASCII without spaces, and not empty. For no key, set neither");
  }
}

std::string device(std::string_view text) {
  constexpr std::string_view indexed = "cuda:";
  const bool known = text.starts_with(indexed) ? number<int32_t>(text.substr(indexed.size())) >= 0
                                               : text == "auto" || text == "cpu" || text == "cuda";
  if (!known) throw CLI::ValidationError(format_text("must be auto, cpu, cuda or cuda:N, but is '{}'", text));
  return std::string(text);
}

template <class Target>
Reader text_into(Target& target) {
  return [&target](std::string text) { target = std::move(text); };
}

template <class Target, class Value>
Reader into(Target& target, Value (*parse)(std::string_view)) {
  return [&target, parse](const std::string& text) { target = parse(text); };
}

Reader list_into(std::vector<int32_t>& target, int32_t (*parse)(std::string_view)) {
  return [&target, parse](std::string_view text) {
    target.clear();
    for (size_t start = 0, end = 0; end != text.size(); start = end + 1) {
      end = std::min(text.find(',', start), text.size());
      target.push_back(parse(text.substr(start, end - start)));
    }
    if (target.empty()) throw CLI::ValidationError("needs at least one number");
  };
}

// One heading of a command's help.
class Section {
 public:
  Section(CLI::App& command, const char* title) : command_(command), title_(title) {}

  CLI::Option* value(const char* name, const char* type, const char* help, const Reader& read) const {
    return command_.add_option(name)->description(help)->type_name(type)->each(read)->group(title_);
  }

  CLI::Option* flag(const char* name, const char* help, bool& target, bool value_when_given = true) const {
    const auto set = [&target, value_when_given] { target = value_when_given; };
    return command_.add_flag_callback(name, set, help)->disable_flag_override()->group(title_);
  }

  // Flags that other engines have: hidden from the help, and refused by name.
  void refuse(std::initializer_list<const char*> names) const {
    for (const char* name : names) {
      const auto reject = [name](const CLI::results_t&) -> bool {
        throw CLI::ValidationError(name, "this version of Tessera does not support it; leave it out");
      };
      command_.add_option(name, reject)->expected(0)->group("");
    }
  }

 private:
  CLI::App& command_;
  const char* title_;
};

void add_engine_flags(CLI::App& command, EngineOptions& options) {
  const Section engine(command, "Engine");
  engine.value("--device", "DEVICE", "auto (the GPU, if there is one), cpu, cuda or cuda:N",
               into(options.device, device));
  engine.value("--dtype", "TYPE", "auto (follow the checkpoint), bf16, fp16 or fp32", text_into(options.dtype));
  engine.value("--max-context,--max-model-len", "N", "Tokens in a prompt and its answer; default: the most that fit",
               into(options.max_context, number<int32_t>));
  engine.value("--max-batch,--max-num-seqs", "N", "Requests that run at once",
               into(options.max_batch, number<int32_t>));
  engine.value("--max-step-tokens", "N", "Tokens computed in one step; longer prompts are split",
               into(options.max_step_tokens, number<int32_t>));
  engine.value("--kv-tokens", "N", "Size of the KV cache, in tokens", into(options.kv_tokens, number<int64_t>));
  engine.value("--memory-fraction,--gpu-memory-utilization", "X",
               "Share of the device's free memory that may be used; default: 0.9",
               into(options.memory_fraction, number<double>));
  engine.value("--page-size", "N", "Tokens in a page of the KV cache", into(options.page_size, number<int32_t>));
  engine.value("--threads", "N", "CPU threads; default: one per core", into(options.threads, number<int32_t>));
  engine.flag("--no-prefix-cache", "Compute every prompt from its start", options.prefix_cache, false);
  engine.flag("--no-cuda-graphs", "Launch each kernel by itself", options.cuda_graphs, false);
  engine.flag("--random-weights", "Use seeded weights, made from config.json alone", options.random_weights);
  engine.refuse({"--quantize", "--kv-dtype", "--attention-window", "--deterministic", "--draft", "--draft-tokens",
                 "--adapter", "--max-beam-width", "--pp", "--devices"});
  const auto one_gpu = [](const std::string& text) {
    if (positive(text) != 1) throw CLI::ValidationError("this version of Tessera runs on one GPU; give 1");
  };
  engine.value("--tp,--tensor-parallel-size", "N", "GPUs to use; only 1 is supported", one_gpu);
}

void add_answer_flags(CLI::App& command, AnswerArguments& arguments) {
  const Section answer(command, "Answer (defaults come from the model's generation_config.json)");
  protocol::Options& options = arguments.options;
  answer.value("--system", "TEXT", "A system message", text_into(arguments.system));
  answer.value("--max-tokens,--max-completion-tokens", "N",
               "The most tokens to generate; default: until the model stops",
               into(options.max_tokens, number<int32_t>));
  answer.value("--temperature", "X", "0 always takes the likeliest token", into(options.temperature, number<float>));
  answer.value("--top-k", "N", "Draw from the N likeliest tokens; 0 is off", into(options.top_k, number<int32_t>));
  answer.value("--top-p", "X", "Draw from the likeliest tokens that sum to X", into(options.top_p, number<float>));
  answer.value("--seed", "N", "Makes the draws repeatable", into(options.seed, number<int64_t>));
  answer
      .value("--stop", "TEXT", "End the answer before this text; may be repeated",
             [&options](std::string text) { options.stop.push_back(std::move(text)); })
      ->take_all();
  answer.value("--stop-token-ids", "ID,...", "End the answer at any of these tokens",
               list_into(options.stop_token_ids, number<int32_t>));
  answer.flag("--ignore-eos", "Go on past the model's end tokens", options.ignore_eos);
  answer.value("--chat-template-kwargs", "JSON", "Variables for the chat template, as an object",
               text_into(arguments.template_variables));
  answer.refuse({"--n", "--min-p", "--min-tokens", "--presence-penalty", "--frequency-penalty", "--repetition-penalty",
                 "--logit-bias", "--logprobs", "--top-logprobs", "--bad-words", "--beam-width", "--response-format"});
}

class CommandLine {
 public:
  CommandLine();

  // Throws CLI::ParseError for a bad command line, and for one that only asks for help or the version.
  void parse(int argc, char** argv);
  int execute() const { return action_(); }
  const CLI::App& app() const { return app_; }

 private:
  CLI::App& add_command(const char* name, const char* help, const std::function<int()>& action);
  CLI::Option* add_template_flag(CLI::App& command);
  void add_tool_format_flag(CLI::App& command);
  void add_run();
  void add_chat();
  void add_batch();
  void add_serve();
  void add_tokenize();
  void add_info();
  void add_bench();

  CLI::App app_{"Tessera runs large language models on an NVIDIA Hopper GPU or a CPU.", "tessera"};
  std::function<int()> action_;
  ModelArguments model_;
  AnswerArguments answer_;
  RunArguments run_;
  BatchArguments batch_;
  server::Options serve_;
  BenchArguments bench_;
  bool json_ = false;
};

CommandLine::CommandLine() {
  app_.set_version_flag("--version", "tessera " TESSERA_VERSION, "Print the version and exit");
  app_.require_subcommand(0, 1);
  app_.get_formatter()->column_width(30);
  app_.get_formatter()->label("SUBCOMMAND", "COMMAND");
  add_run();
  add_chat();
  add_batch();
  add_serve();
  add_tokenize();
  add_info();
  add_bench();
  app_.footer(
      "`tessera COMMAND --help` lists a command's flags. For a start:\n"
      "  tessera run HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'");
}

void CommandLine::parse(int argc, char** argv) {
  const auto is_named = [&](const CLI::App* command) { return command->get_name() == argv[1]; };
  if (argc > 1 && argv[1][0] != '-' && app().get_subcommands(is_named).empty()) {
    throw CLI::ValidationError(format_text("'{}' is not a command of this version", argv[1]));
  }
  app_.parse(argc, argv);
  if (!action_) throw CLI::ValidationError("a command is needed: run, chat, batch, serve, tokenize, info or bench");
  try {
    check_options(model_.engine);
    check_bench_arguments(bench_, model_.engine);
    if (app_.got_subcommand("run") || app_.got_subcommand("chat")) {
      protocol::check_options(answer_.options);
      protocol::chat_of({}, answer_.template_variables);
    }
    if (app_.got_subcommand("serve")) {
      if (const char* key = std::getenv("TESSERA_API_KEY"); key != nullptr && !serve_.api_key) serve_.api_key = key;
      if (serve_.api_key) check_api_key(*serve_.api_key);
    }
  } catch (const Error& error) {
    throw CLI::ValidationError(error.what());
  }
}

CLI::App& CommandLine::add_command(const char* name, const char* help, const std::function<int()>& action) {
  CLI::App& command = *app_.add_subcommand(name, help)->group("Commands");
  command.callback([this, action] { action_ = action; });
  Section(command, "Options")
      .value("MODEL", "", "A folder, or a Hugging Face id: org/name[@revision]", text_into(model_.name))
      ->required();
  return command;
}

CLI::Option* CommandLine::add_template_flag(CLI::App& command) {
  return Section(command, "Options")
      .value("--chat-template", "FILE", "A Jinja template to use instead of the model's",
             text_into(model_.chat_template));
}

void CommandLine::add_tool_format_flag(CLI::App& command) {
  const auto read = [this](const std::string& name) {
    try {
      model_.tool_format = tool_format_named(name);
    } catch (const Error& error) {
      throw CLI::ValidationError(error.what());
    }
  };
  Section(command, "Options")
      .value("--tool-format", "NAME", "How the model writes tool calls; default: as its template does", read);
}

void CommandLine::add_run() {
  CLI::App& command = add_command("run", "Stream one answer", [this] { return run(model_, answer_, run_); });
  const Section options(command, "Options");
  options.value("PROMPT", "", "Default: standard input. Put -- before one that starts with a dash",
                text_into(run_.prompt));
  add_template_flag(command);
  add_answer_flags(command, answer_);
  add_engine_flags(command, model_.engine);
  options.flag("--raw", "Continue the prompt as plain text, with no chat template", run_.raw)
      ->excludes("--system", "--chat-template", "--chat-template-kwargs");
}

void CommandLine::add_chat() {
  CLI::App& command =
      add_command("chat", "Hold a conversation in the terminal", [this] { return chat(model_, answer_); });
  add_template_flag(command);
  add_answer_flags(command, answer_);
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_batch() {
  CLI::App& command = add_command("batch", "Answer a file of requests, one JSON object a line",
                                  [this] { return batch(model_, batch_); });
  const Section options(command, "Options");
  options.value("FILE", "", "The requests; - is standard input", text_into(batch_.input))->required();
  options.value("--output", "FILE", "A new file for the responses; default: standard output", text_into(batch_.output));
  options.flag("--resume", "Go on after the last whole line of the output", batch_.resume)->needs("--output");
  add_template_flag(command);
  add_tool_format_flag(command);
  add_engine_flags(command, model_.engine);
  command.footer(
      R"(A request: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32, "custom_id": "a"})");
}

void CommandLine::add_serve() {
  CLI::App& command = add_command("serve", "Serve OpenAI's API over HTTP", [this] { return serve(model_, serve_); });
  add_template_flag(command);
  add_tool_format_flag(command);
  const Section options(command, "Server");
  options.value("--host", "ADDRESS", "Default: 127.0.0.1. 0.0.0.0 is every address", text_into(serve_.http.host));
  options.value("--port", "N", "Default: 8000. 0 takes a free one", into(serve_.http.port, port));
  options.value("--api-key", "KEY", "What clients must send; default: TESSERA_API_KEY, or none",
                text_into(serve_.api_key));
  options.value("--served-model-name", "NAME", "The model's name in the API; default: MODEL",
                text_into(serve_.model_name));
  options
      .value("--allow-origin", "ORIGIN", "Let web pages of this origin, or * for any, use the API; may be repeated",
             [this](const std::string& text) { serve_.allowed_origins.push_back(origin(text)); })
      ->take_all();
  options.value("--max-queue", "N", "Sequences that may wait beyond the batch; default: 1024",
                into(serve_.max_queue, not_negative));
  options.value("--client-timeout", "SECONDS", "Drop a client that stops sending or reading; default: 30",
                into(serve_.http.client_timeout, seconds));
  options.value("--stall-timeout", "SECONDS", "Fail /health when a step takes this long; default: 60",
                into(serve_.stall_timeout, seconds));
  options.value("--drain-timeout", "SECONDS", "Time for open requests after SIGTERM; default: 30",
                into(serve_.drain_timeout, seconds));
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_tokenize() {
  CLI::App& command = add_command("tokenize", "Print the prompt and token ids of each request on standard input",
                                  [this] { return tokenize(model_); });
  add_template_flag(command);
  command.footer(R"(A request, one a line: {"prompt": "Hello"})");
}

void CommandLine::add_info() {
  CLI::App& command = add_command("info", "Print a model's architecture and memory plan, without its weights",
                                  [this] { return info(model_, json_); });
  Section(command, "Options").flag("--json", "Print one JSON object", json_);
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_bench() {
  CLI::App& command = add_command("bench", "Measure speed, for each combination of the listed sizes",
                                  [this] { return bench(model_, bench_, json_); });
  const Section options(command, "Options");
  options.value("--batch", "N,...", "Requests in flight; default: 1", list_into(bench_.batch, positive));
  options.value("--input-len", "N,...", "Tokens in a prompt; default: 128", list_into(bench_.input_len, positive));
  options.value("--output-len", "N,...", "Tokens in an answer; default: 128", list_into(bench_.output_len, positive));
  options.value("--requests", "N,...", "Requests in all; default: the batch", list_into(bench_.requests, positive));
  options.flag("--json", "Print one JSON object for each combination", json_);
  add_engine_flags(command, model_.engine);
}

int parse_and_execute(int argc, char** argv) {
  CommandLine line;
  try {
    line.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return line.app().exit(request);
  } catch (const CLI::ParseError& error) {
    const auto chosen = line.app().get_subcommands();
    const std::string command = chosen.empty() ? "" : chosen.front()->get_name() + " ";
    const std::vector<std::string> extra = line.app().remaining(true);
    const bool split_prompt = command == "run " && !extra.empty() && !extra.front().starts_with('-');
    print_error(format_text("{}. {}See `tessera {}--help`.", without_full_stop(error.what()),
                            split_prompt ? "Quote a prompt of several words. " : "", command));
    return exit_bad_command_line;
  }
  return line.execute();
}

}  // namespace
}  // namespace tessera::cli

int main(int argc, char** argv) {
  // A closed pipe or a file-size limit then fails the write, which is reported like any other.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return tessera::cli::parse_and_execute(argc, argv);
  } catch (const std::bad_alloc&) {
    tessera::cli::print_error("out of memory. Close other programs, or lower --kv-tokens or --max-batch.");
  } catch (const std::exception& error) {
    tessera::cli::print_error(error.what());
  }
  return tessera::cli::exit_failure;
}
