// `tessera perplexity`: how well a model predicts a text, from the engine's log-probabilities of prompts.
#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "calibrate/text_windows.h"
#include "cli/console.h"
#include "cli/file.h"
#include "cli/loading.h"
#include "cli/quantize.h"
#include "model/spec.h"

namespace tessera::cli {
namespace {

constexpr int32_t default_context = 2048;

struct Likelihood {
  double sum = 0;  // of log-probabilities
  int64_t num_tokens = 0;
};

Likelihood score(Engine& engine, const TextWindows& text) {
  const auto num_windows = std::ssize(text.windows);
  const int64_t max_open = 2 + 2 * engine.memory_plan().limits.max_tokens / std::ssize(text.windows.front());
  const auto events = std::make_shared<EventQueue>();
  ProgressBar bar;
  Likelihood total;
  for (int64_t num_submitted = 0, num_done = 0; num_done < num_windows;) {
    for (; num_submitted < std::min(num_windows, num_done + max_open); ++num_submitted) {
      GenerationRequest request{.prompt = text.windows[num_submitted], .max_tokens = 0};
      request.prompt_logprobs = 0;
      engine.submit(std::move(request), events);
    }
    for (const Event& event : events->wait()) {
      if (!event.prompt_scores) throw Error(event.error);
      // A window's first token has no score, and the rest of its opening is not the text's.
      for (const TokenScores& scores : std::span(*event.prompt_scores).subspan(std::max(text.num_opening - 1, 0))) {
        total.sum += scores.logprob;
        ++total.num_tokens;
      }
      bar.update("Scoring", ++num_done * text.num_bytes / num_windows, text.num_bytes);
    }
  }
  return total;
}

}  // namespace

int perplexity(const ModelArguments& model, const PerplexityArguments& arguments, bool json) {
  const std::filesystem::path folder = fetch_model(model.name, {.weights = false});
  EngineOptions options = model.engine;
  const int32_t longest =
      options.max_context.value_or(read_model_spec(folder, {options.quantize, options.group_size}).max_context);
  const int32_t context = arguments.context.value_or(std::min(default_context, longest));
  if (context > longest) {
    fail("--context is {}, but {} {} tokens. Lower it.", context,
         options.max_context ? "--max-context allows" : "the model allows", longest);
  }
  const TextWindows text = read_text_windows(arguments.file, Tokenizer::load(folder), context);
  options.max_context = options.max_context.value_or(context);

  check_chat_template(folder, model.chat_template);
  const std::unique_ptr<Engine> engine = load_engine(fetch_weights(model.name, folder, options), options);
  const Likelihood total = score(*engine, text);
  const double perplexity = std::exp(-total.sum / static_cast<double>(total.num_tokens));
  if (!std::isfinite(perplexity)) fail("the model's logits are not finite. Try another --dtype, or check its weights.");
  File::standard_output().write(
      json
          ? format_text("{{\"perplexity\":{},\"tokens\":{},\"context\":{}}}\n", perplexity, total.num_tokens, context)
          : format_text("Perplexity {:.4f} over {} tokens, in windows of {}\n", perplexity, total.num_tokens, context));
  return exit_success;
}

}  // namespace tessera::cli
