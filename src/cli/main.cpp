// Reads the command line, runs the command, and turns any failure into one message and an exit status.
#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <new>

#include "base/format.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"
#include "engine/ranks.h"
#include "engine/setup.h"

const bool tessera::has_rank_command = true;

namespace tessera::cli {
namespace {

// An empty key is usually a secret that went missing, and must not leave the server open.
void check_api_key(std::string_view key) {
  if (key.empty() || !std::ranges::all_of(key, [](char c) { return c > ' ' && c <= '~'; })) {
    fail("--api-key or TESSERA_API_KEY must be printable ASCII without spaces, and not empty. For no key, set neither");
  }
}

// Lists the flags under one heading of the command's help.
void add(CLI::App& command, const char* title, const Flags& flags) {
  for (const Flag& flag : flags) {
    const auto read = [read = flag.read](const std::string& text) {
      try {
        read(text);
      } catch (const Error& error) {
        throw CLI::ValidationError(error.what());
      }
    };
    if (flag.type == nullptr) {
      command.add_flag_callback(flag.names, [read] { read(""); }, flag.help)->disable_flag_override()->group(title);
      continue;
    }
    CLI::Option* option = command.add_option(flag.names)->description(flag.help)->type_name(flag.type);
    option->each(read)->group(title);
    if (flag.repeats) option->take_all();
  }
}

// Flags that other engines have: hidden from the help, and refused by name.
void refuse(CLI::App& command, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const auto reject = [name](const CLI::results_t&) -> bool {
      throw CLI::ValidationError(name, "this version of Tessera does not support it; leave it out");
    };
    command.add_option(name, reject)->expected(0)->group("");
  }
}

void add_engine_flags(CLI::App& command, EngineOptions& options) { add(command, "Engine", engine_flags(options)); }

void add_answer_flags(CLI::App& command, AnswerArguments& arguments) {
  add(command, "Answer", answer_flags(arguments));
  add(command, "Decoding (defaults come from the model's generation_config.json)", decoding_flags(arguments.options));
  refuse(command, {"--n", "--logprobs", "--top-logprobs", "--response-format"});
}

class CommandLine {
 public:
  CommandLine();

  // Throws CLI::ParseError for a bad command line, and for one that only asks for help or the version.
  void parse(int argc, char** argv);
  int execute() const;
  const CLI::App& app() const { return app_; }

 private:
  CLI::App& add_command(const char* name, const char* help, const std::function<int()>& action);
  void check_arguments();
  Flag template_flag();
  Flag tool_format_flag();
  void add_run();
  void add_chat();
  void add_batch();
  void add_serve();
  void add_tokenize();
  void add_info();
  void add_bench();
  void add_perplexity();
  void add_quantize();

  CLI::App app_{"Tessera runs large language models on an NVIDIA GPU or a CPU.", "tessera"};
  std::function<int()> action_;
  ModelArguments model_;
  AnswerArguments answer_;
  RunArguments run_;
  BatchArguments batch_;
  server::Options serve_;
  BenchArguments bench_;
  PerplexityArguments perplexity_;
  QuantizeArguments quantize_;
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
  add_perplexity();
  add_quantize();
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
  if (!action_)
    throw CLI::ValidationError(
        "a command is needed: run, chat, batch, serve, tokenize, info, bench, perplexity or quantize");
  try {
    check_arguments();
  } catch (const Error& error) {
    throw CLI::ValidationError(error.what());
  }
}

// Under a launcher every rank has the same command line, and rank 0 alone reads input and writes results.
int CommandLine::execute() const {
  if (!app_.got_subcommand("info")) follow_unless_first(model_.engine);
  return action_();
}

void CommandLine::check_arguments() {
  check_options(model_.engine);
  check_bench_arguments(bench_, model_.engine);
  if (app_.got_subcommand("run") || app_.got_subcommand("chat")) {
    protocol::check_options(answer_.options);
    protocol::chat_of({}, answer_.template_variables);
    if (model_.engine.adapters.size() > 1) fail("--adapter is given more than once, but an answer uses one");
    if (!model_.engine.adapters.empty()) answer_.adapter = model_.engine.adapters.front().name;
  }
  if (app_.got_subcommand("quantize")) check_quantize_arguments(quantize_);
  if (app_.got_subcommand("serve")) {
    if (const char* key = std::getenv("TESSERA_API_KEY"); key != nullptr && !serve_.api_key) serve_.api_key = key;
    if (serve_.api_key) check_api_key(*serve_.api_key);
  }
  for (const AdapterOption& adapter : model_.engine.adapters) {
    if (adapter.name == (serve_.model_name.empty() ? model_.name : serve_.model_name)) {
      fail("--adapter {} has the name of the model itself; give it another", adapter.name);
    }
  }
}

CLI::App& CommandLine::add_command(const char* name, const char* help, const std::function<int()>& action) {
  CLI::App& command = *app_.add_subcommand(name, help)->group("Commands");
  command.callback([this, action] { action_ = action; });
  add(command, "Options",
      {{"MODEL", "", "A folder, or a Hugging Face id: org/name[@revision]", text_into(model_.name)}});
  command.get_option("MODEL")->required();
  return command;
}

Flag CommandLine::template_flag() {
  return {"--chat-template", "FILE", "A Jinja template to use instead of the model's", text_into(model_.chat_template)};
}

Flag CommandLine::tool_format_flag() {
  return {"--tool-format", "NAME", "How the model writes tool calls; default: as its template does",
          [this](const std::string& name) { model_.tool_format = tool_format_named(name); }};
}

void CommandLine::add_run() {
  CLI::App& command = add_command("run", "Stream one answer", [this] { return run(model_, answer_, run_); });
  add(command, "Options",
      {{"PROMPT", "", "Default: standard input. Put -- before one that starts with a dash", text_into(run_.prompt)},
       template_flag(),
       {"--raw", nullptr, "Continue the prompt as plain text, with no chat template", set_to(run_.raw, true)}});
  add_answer_flags(command, answer_);
  add_engine_flags(command, model_.engine);
  command.get_option("--raw")->excludes("--system", "--chat-template", "--chat-template-kwargs");
}

void CommandLine::add_chat() {
  CLI::App& command =
      add_command("chat", "Hold a conversation in the terminal", [this] { return chat(model_, answer_); });
  add(command, "Options", {template_flag()});
  add_answer_flags(command, answer_);
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_batch() {
  CLI::App& command = add_command("batch", "Answer a file of requests, one JSON object a line",
                                  [this] { return batch(model_, batch_); });
  add(command, "Options",
      {{"FILE", "", "The requests; - is standard input", text_into(batch_.input)},
       {"--output", "FILE", "A new file for the responses; default: standard output", text_into(batch_.output)},
       {"--resume", nullptr, "Go on after the last whole line of the output", set_to(batch_.resume, true)},
       template_flag(),
       tool_format_flag()});
  command.get_option("FILE")->required();
  command.get_option("--resume")->needs("--output");
  add_engine_flags(command, model_.engine);
  command.footer(
      R"(A request: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32, "custom_id": "a"})");
}

void CommandLine::add_serve() {
  // mpirun kills its ranks a second after it signals them, as it also does when one is lost.
  if (std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr) serve_.drain_timeout = std::chrono::milliseconds(300);
  CLI::App& command = add_command("serve", "Serve OpenAI's API over HTTP", [this] { return serve(model_, serve_); });
  add(command, "Options", {template_flag(), tool_format_flag()});
  add(command, "Server", server_flags(serve_));
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_tokenize() {
  CLI::App& command = add_command("tokenize", "Print the prompt and token ids of each request on standard input",
                                  [this] { return tokenize(model_); });
  add(command, "Options", {template_flag()});
  command.footer(R"(A request, one a line: {"prompt": "Hello"})");
}

void CommandLine::add_info() {
  CLI::App& command = add_command("info", "Print a model's architecture and memory plan, without its weights",
                                  [this] { return info(model_, json_); });
  add(command, "Options", {{"--json", nullptr, "Print one JSON object", set_to(json_, true)}, template_flag()});
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_bench() {
  CLI::App& command = add_command("bench", "Measure speed, for each combination of the listed sizes",
                                  [this] { return bench(model_, bench_, json_); });
  add(command, "Options", bench_flags(bench_));
  add(command, "Options",
      {{"--json", nullptr, "Print one JSON object for each combination", set_to(json_, true)}, template_flag()});
  add(command, "Decoding (greedy by default)", decoding_flags(bench_.options));
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_perplexity() {
  CLI::App& command = add_command("perplexity", "Measure how well a model predicts a text",
                                  [this] { return perplexity(model_, perplexity_, json_); });
  add(command, "Options", perplexity_flags(perplexity_));
  add(command, "Options", {{"--json", nullptr, "Print one JSON object", set_to(json_, true)}, template_flag()});
  command.get_option("FILE")->required();
  add_engine_flags(command, model_.engine);
}

void CommandLine::add_quantize() {
  CLI::App& command =
      add_command("quantize", "Write a quantized checkpoint", [this] { return quantize(model_.name, quantize_); });
  add(command, "Options", quantize_flags(quantize_));
  command.get_option("OUT")->required();
  command.get_option("--to")->required();
}

int parse_and_execute(int argc, char** argv) {
  if (const auto rank = launched_rank(); rank && argc == 2 && argv[1] == rank_command) {
    *rank == 0 ? lend_rank() : follow();
  }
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
