// tessera._native: loads a model with the command line's flags, and runs requests with the server's checks.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <thread>

#include "answer.h"
#include "cli/flags.h"
#include "engine/setup.h"
#include "mailbox.h"
#include "protocol/text_model.h"

namespace tessera::python {
namespace {

// A keyword, its flag, and either the state of a switch or the value for each use of the flag.
using Setting = std::tuple<std::string, std::string, std::variant<bool, std::vector<nb::bytes>>>;
template <size_t num_dimensions>
using Floats = std::optional<nb::ndarray<const float, nb::ndim<num_dimensions>, nb::c_contig, nb::device::cpu>>;

std::string string_of(const nb::bytes& bytes) {
  std::string text(bytes.c_str(), bytes.size());
  if (text.find('\0') != text.npos) fail("a name or a path cannot have a null character.");
  return text;
}

void read_setting(const cli::Flag& flag, const Setting& setting) {
  const auto& value = std::get<2>(setting);
  const bool is_switch = flag.type == nullptr;
  if (is_switch != std::holds_alternative<bool>(value)) fail("must {}be True or False", is_switch ? "" : "not ");
  if (!is_switch) {
    for (const nb::bytes& text : std::get<1>(value)) flag.read(string_of(text));
  } else if (std::get<bool>(value)) {
    flag.read("");
  }
}

cli::ModelArguments arguments_of(const std::vector<Setting>& settings) {
  cli::ModelArguments arguments;
  cli::Flags flags = cli::engine_flags(arguments.engine);
  flags.push_back({"--chat-template", "FILE", "", cli::text_into(arguments.chat_template)});
  flags.push_back({"--tool-format", "FORMAT", "",
                   [&](const std::string& text) { arguments.tool_format = tool_format_named(text); }});
  std::map<const cli::Flag*, std::string> keywords;
  for (const Setting& setting : settings) {
    const std::string& keyword = std::get<0>(setting);
    const std::string name = format_text(",{},", std::get<1>(setting));
    const auto flag = std::ranges::find_if(
        flags, [&](const cli::Flag& one) { return format_text(",{},", one.names).find(name) != name.npos; });
    if (flag == flags.end()) fail("{} is not supported by this version. Leave it out.", keyword);
    if (const auto [earlier, is_new] = keywords.emplace(&*flag, keyword); !is_new) {
      fail("{} and {} are the same option. Give one of them.", earlier->second, keyword);
    }
    try {
      read_setting(*flag, setting);
    } catch (const Error& error) {
      fail("{}: {}", keyword, error.what());
    }
  }
  check_options(arguments.engine);
  return arguments;
}

int logging_level_of(LogLevel level) { return level == LogLevel::info ? 20 : level == LogLevel::warning ? 30 : 40; }

// Sends progress and notes to Python while it lives, from its own thread alone: an engine's thread that took the GIL
// could deadlock with one that holds it and destroys the engine. Other warnings go to standard error.
class LoadReporter {
 public:
  LoadReporter(EngineOptions& options, nb::handle on_progress, nb::handle log) {
    options.on_load_progress = [thread = thread_, on_progress](std::string_view what, int64_t done, int64_t total) {
      if (*thread != std::this_thread::get_id()) return;
      const nb::gil_scoped_acquire locked;
      on_progress(text_of(what), done, total);
    };
    options.logger.level = LogLevel::info;
    options.logger.write = [thread = thread_, log](LogLevel level, std::string_view message) {
      if (*thread != std::this_thread::get_id()) return Logger().log(level, message);
      const nb::gil_scoped_acquire locked;
      log(logging_level_of(level), text_of(message));
    };
  }
  LoadReporter(const LoadReporter&) = delete;
  LoadReporter& operator=(const LoadReporter&) = delete;
  ~LoadReporter() { *thread_ = std::thread::id(); }

 private:
  using ThreadId = std::atomic<std::thread::id>;

  std::shared_ptr<ThreadId> thread_ = std::make_shared<ThreadId>(std::this_thread::get_id());
};

struct Prepared {
  std::optional<protocol::PreparedRequest> request;  // empty once submitted
  Reading reading;
};

// The GIL guards `model_`. A call that gives the GIL up holds a reference of its own, so any thread may close.
class Model {
 public:
  Model(const nb::bytes& name, const std::vector<Setting>& settings, nb::handle on_progress, nb::handle log) {
    cli::ModelArguments arguments = arguments_of(settings);
    arguments.name = string_of(name);
    const LoadReporter reporter(arguments.engine, on_progress, log);
    const WithoutGil unlocked;
    // A forked child has none of the threads that the destructor would wait for.
    model_.reset(
        new protocol::TextModel(arguments.name, arguments.engine, arguments.chat_template, arguments.tool_format),
        [process = process_](protocol::TextModel* model) {
          if (process == getpid()) delete model;
        });
    responder_ = &model_->load();
  }

  Prepared prepare(const std::string& body, bool stream, bool generation_logits, bool context_logits,
                   const Floats<1>& embedding_bias, const Floats<2>& draft_logits) const;
  nb::list submit(const std::vector<Prepared*>& batch, const Mailbox& mailbox, int64_t call,
                  const std::vector<int64_t>& indices) const;
  int32_t max_context() const { return open()->engine().memory_plan().limits.max_context; }
  nb::dict statistics() const;

  void close() {
    std::shared_ptr<protocol::TextModel> closing = std::move(model_);
    const WithoutGil unlocked;
    closing.reset();
  }

 private:
  std::shared_ptr<protocol::TextModel> open() const {
    if (!model_) fail("this LLM has been closed. Make a new one.");
    if (process_ != getpid()) fail("this LLM belongs to the process that forked this one. Make it after the fork.");
    return model_;
  }

  pid_t process_ = getpid();
  std::shared_ptr<protocol::TextModel> model_;
  const protocol::Responder* responder_ = nullptr;  // the model's
};

Prepared Model::prepare(const std::string& body, bool stream, bool generation_logits, bool context_logits,
                        const Floats<1>& embedding_bias, const Floats<2>& draft_logits) const {
  const std::shared_ptr<protocol::TextModel> model = open();
  const WithoutGil unlocked;
  return protocol::blaming("", [&] {
    protocol::Request request = protocol::parse_request(body, "the request");
    if (request.prompts.size() != 1) protocol::refuse("prompt", "a prompt must be a string or a list of token ids.");
    if (request.model) responder_->check_model(*request.model, model->name());
    request.return_token_ids = true;
    request.stream = stream;
    request.generation_logits = generation_logits;
    request.context_logits = context_logits;

    protocol::Options& options = request.options;
    if (embedding_bias) {
      options.embedding_bias.assign(embedding_bias->data(), embedding_bias->data() + embedding_bias->size());
    }
    if (draft_logits) {
      if (draft_logits->shape(0) != options.draft_token_ids.size()) {
        protocol::refuse("draft_logits", "draft_logits has {} rows, but must have one for each of draft_token_ids.",
                         draft_logits->shape(0));
      }
      options.draft_logits.assign(draft_logits->data(), draft_logits->data() + draft_logits->size());
    }
    Reading reading{.model_name = model->name(),
                    .tokenizer = model->prompter().tokenizer(),
                    .vocab_size = static_cast<size_t>(model->engine().config().vocab_size),
                    .num_logprobs = options.logprobs,
                    .num_prompt_logprobs = options.prompt_logprobs};
    return Prepared{responder_->prepare(std::move(request)), std::move(reading)};
  });
}

nb::list Model::submit(const std::vector<Prepared*>& batch, const Mailbox& mailbox, int64_t call,
                       const std::vector<int64_t>& indices) const {
  const std::shared_ptr<protocol::TextModel> model = open();
  std::vector<protocol::PreparedRequest> requests;
  std::vector<protocol::Listener> listeners;
  for (size_t i = 0; i < batch.size(); ++i) {
    requests.push_back(std::exchange(batch[i]->request, {}).value());
    listeners.push_back(
        {.on_change = [mailbox, notice = Mailbox::Notice(call, indices.at(i))] { mailbox.post(notice); }});
  }
  std::vector<protocol::Answer> answers;
  {
    const WithoutGil unlocked;
    answers = responder_->submit(std::move(requests), std::move(listeners));
  }
  nb::list list;
  for (size_t i = 0; i < batch.size(); ++i) list.append(Answer(std::move(answers[i]), std::move(batch[i]->reading)));
  return list;
}

nb::dict Model::statistics() const {
  const EngineStatistics now = open()->engine().statistics();
  nb::dict counts;
  counts["num_waiting"] = now.num_waiting;
  counts["num_running"] = now.num_running;
  counts["num_used_pages"] = now.num_used_pages;
  counts["num_steps"] = now.num_steps;
  counts["num_prompt_tokens"] = now.num_prompt_tokens;
  counts["num_cached_tokens"] = now.num_cached_tokens;
  counts["num_computed_tokens"] = now.num_computed_tokens;
  counts["num_generated_tokens"] = now.num_generated_tokens;
  counts["num_preemptions"] = now.num_preemptions;
  counts["num_draft_tokens"] = now.num_draft_tokens;
  counts["num_accepted_draft_tokens"] = now.num_accepted_draft_tokens;
  return counts;
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  nb::object raised;
  try {
    std::rethrow_exception(thrown);
  } catch (const protocol::RequestError& error) {
    raised = error_of(error.failure());
  } catch (const Error& error) {
    raised = error_of(error.what());
  }
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

}  // namespace
}  // namespace tessera::python

NB_MODULE(_native, module) {
  using namespace tessera::python;
  using namespace nb::literals;

  // A daemon thread's objects outlive the interpreter, through no fault of anybody's.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = TESSERA_VERSION;

  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<>())
      .def("fileno", &Mailbox::descriptor)
      .def("take", &Mailbox::take);
  const nb::class_<Prepared> prepared(module, "Prepared");
  Answer::bind(module);
  nb::class_<Model>(module, "Model")
      .def(nb::init<const nb::bytes&, const std::vector<Setting>&, nb::handle, nb::handle>())
      .def("prepare", &Model::prepare, "body"_a, "stream"_a, "generation_logits"_a, "context_logits"_a,
           "embedding_bias"_a.none(), "draft_logits"_a.none())
      .def("submit", &Model::submit)
      .def("max_context", &Model::max_context)
      .def("statistics", &Model::statistics)
      .def("close", &Model::close);
}
