// Names and describes each flag, and reads its value.
#include "cli/flags.h"

#include <algorithm>
#include <charconv>

#include "base/format.h"

namespace tessera::cli {
namespace {

using Reader = std::function<void(const std::string&)>;

// CLI11's own conversions read 010 as 8, saturate on overflow and split "[a,b]", so every value arrives as text.
template <class Number>
Number number(std::string_view text) {
  Number value{};
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  if (status == std::errc::result_out_of_range) fail("{} is out of range", text);
  if (status != std::errc{} || end != text.end()) {
    fail("'{}' is not a {}number", text, std::is_integral_v<Number> ? "whole " : "");
  }
  return value;
}

int32_t positive(std::string_view text) {
  const auto value = number<int32_t>(text);
  if (value < 1) fail("must be at least 1, but is {}", value);
  return value;
}

int32_t not_negative(std::string_view text) {
  const auto value = number<int32_t>(text);
  if (value < 0) fail("must be 0 or more, but is {}", value);
  return value;
}

uint16_t port(std::string_view text) {
  const auto value = number<int32_t>(text);
  if (value < 0 || value > 65535) fail("must be 0 to 65535, but is {}", value);
  return value;
}

server::Clock::duration seconds(std::string_view text) {
  const auto value = number<double>(text);
  if (!(value > 0 && value <= 86400)) {
    fail("must be above 0 and at most 86400 seconds, but is {}", text);
  }
  return std::chrono::duration_cast<server::Clock::duration>(std::chrono::duration<double>(value));
}

// A browser's Origin header is compared with it exactly.
std::string origin(std::string_view text) {
  const size_t scheme_end = text.find("://");
  if (text != "*" && (scheme_end == text.npos || text.find_first_of("/*, ", scheme_end + 3) != text.npos)) {
    fail("must be * or like https://example.com, with no path, but is '{}'", text);
  }
  return std::string(text);
}

std::string device(std::string_view text) {
  constexpr std::string_view indexed = "cuda:";
  const bool known = text.starts_with(indexed) ? number<int32_t>(text.substr(indexed.size())) >= 0
                                               : text == "auto" || text == "cpu" || text == "cuda";
  if (!known) fail("must be auto, cpu, cuda or cuda:N, but is '{}'", text);
  return std::string(text);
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
    if (target.empty()) fail("needs at least one number");
  };
}

template <class Value, class Parse>
Reader append_to(std::vector<Value>& target, Parse parse) {
  return [&target, parse](const std::string& text) { target.push_back(parse(text)); };
}

std::string verbatim(std::string_view text) { return std::string(text); }

std::string not_empty(std::string_view text) {
  if (text.empty()) fail("is empty; give a value, or leave the flag out");
  return std::string(text);
}

std::vector<int32_t> token_ids(const std::string& text) {
  std::vector<int32_t> ids;
  list_into(ids, not_negative)(text);
  return ids;
}

std::pair<int32_t, float> token_bias(std::string_view text) {
  const size_t mark = text.find('=');
  if (mark == text.npos) fail("must be ID=BIAS, but is '{}'", text);
  return {not_negative(text.substr(0, mark)), number<float>(text.substr(mark + 1))};
}

EarlyStopping early_stopping(std::string_view text) {
  if (text == "never") return EarlyStopping::never;
  if (text != "true" && text != "false") fail("must be true, false or never, but is '{}'", text);
  return text == "true" ? EarlyStopping::when_full : EarlyStopping::heuristic;
}

AdapterOption adapter(std::string_view text) {
  const size_t mark = text.find('=');
  if (mark == 0 || mark == text.npos || mark + 1 == text.size()) fail("must be NAME=DIR, but is '{}'", text);
  return {std::string(text.substr(0, mark)), std::string(text.substr(mark + 1))};
}

}  // namespace

Flags engine_flags(EngineOptions& options) {
  return {
      {"--device", "DEVICE", "auto (the GPU, if there is one), cpu, cuda or cuda:N", into(options.device, device)},
      {"--dtype", "TYPE", "auto (follow the checkpoint), bf16, fp16 or fp32", text_into(options.dtype)},
      {"--quantize", "MODE", "Quantize while loading: fp8, int8, w8a16, w4a16 or w4a8",
       into(options.quantize, not_empty)},
      {"--group-size", "N", "Weights that share a scale, with --quantize", into(options.group_size, number<int32_t>)},
      {"--kv-dtype", "TYPE", "auto (as --dtype), fp8 or int8", text_into(options.kv_dtype)},
      {"--max-context,--max-model-len", "N", "Tokens in a prompt and its answer; default: the most that fit",
       into(options.max_context, number<int32_t>)},
      {"--max-batch,--max-num-seqs", "N", "Sequences that run at once", into(options.max_batch, number<int32_t>)},
      {"--max-step-tokens", "N", "Tokens computed in one step; longer prompts are split",
       into(options.max_step_tokens, number<int32_t>)},
      {"--kv-tokens", "N", "Size of the KV cache, in tokens", into(options.kv_tokens, number<int64_t>)},
      {"--memory-fraction,--gpu-memory-utilization", "X",
       "Share of the device's free memory that may be used; default: 0.9",
       into(options.memory_fraction, number<double>)},
      {"--page-size", "N", "Tokens in a page of the KV cache", into(options.page_size, number<int32_t>)},
      {"--attention-window", "N", "A token sees only the last N, so that memory stays flat",
       into(options.attention_window, number<int32_t>)},
      {"--draft", "ngram|MODEL", "Speculate, with drafts from the text so far or from a smaller model",
       into(options.draft, not_empty)},
      {"--draft-tokens", "N", "Drafts that one step checks for a sequence: 1 to 16",
       into(options.draft_tokens, number<int32_t>)},
      {"--adapter", "NAME=DIR", "A PEFT folder, of LoRA or prompt tuning; may be repeated",
       append_to(options.adapters, adapter), true},
      {"--max-beam-width", "N", "The most beams that a request may ask for: 1 to 64",
       into(options.max_beam_width, number<int32_t>)},
      {"--threads", "N", "CPU threads; default: one per core", into(options.threads, number<int32_t>)},
      {"--deterministic", nullptr, "A request gives the same bits in any batch; slower on a GPU",
       set_to(options.deterministic, true)},
      {"--no-prefix-cache", nullptr, "Compute every prompt from its start", set_to(options.prefix_cache, false)},
      {"--no-cuda-graphs", nullptr, "Launch each kernel by itself", set_to(options.cuda_graphs, false)},
      {"--random-weights", nullptr, "Use seeded weights, made from config.json alone",
       set_to(options.random_weights, true)},
      {"--tp,--tensor-parallel-size", "N", "Ranks that share each layer; default: 1", into(options.tp, positive)},
      {"--pp,--pipeline-parallel-size", "N", "Stages of consecutive layers, each of --tp ranks; default: 1",
       into(options.pp, positive)},
      {"--devices", "N,...", "The GPU of each rank on a machine; default: 0,1,...",
       list_into(options.devices, not_negative)},
  };
}

Flags answer_flags(AnswerArguments& arguments) {
  protocol::Options& options = arguments.options;
  const auto ban_ids = [&options](const std::string& text) {
    if (!options.bad_words_token_ids) options.bad_words_token_ids.emplace();
    options.bad_words_token_ids->push_back(token_ids(text));
  };
  return {
      {"--system", "TEXT", "A system message", text_into(arguments.system)},
      {"--max-tokens,--max-completion-tokens", "N", "The most tokens to generate; default: until the model stops",
       into(options.max_tokens, number<int32_t>)},
      {"--min-tokens", "N", "Tokens to generate before the model may stop", into(options.min_tokens, number<int32_t>)},
      {"--stop", "TEXT", "End the answer before this text; may be repeated", append_to(options.stop, verbatim), true},
      {"--stop-token-ids", "ID,...", "End the answer at any of these tokens",
       list_into(options.stop_token_ids, number<int32_t>)},
      {"--stop-token-sequences", "ID,...", "End the answer after these tokens in a row; may be repeated",
       append_to(options.stop_token_sequences, token_ids), true},
      {"--ignore-eos", nullptr, "Go on past the model's end tokens", set_to(options.ignore_eos, true)},
      {"--bad-words", "TEXT", "Never generate this word; may be repeated", append_to(options.bad_words, verbatim),
       true},
      {"--bad-words-token-ids", "ID,...", "Never generate these tokens in a row; may be repeated", ban_ids, true},
      {"--draft-token-ids", "ID,...", "A guess at how the answer begins",
       list_into(options.draft_token_ids, not_negative)},
      {"--draft-acceptance-threshold", "X", "Keep each token of the guess that is at least this likely",
       into(options.draft_acceptance_threshold, number<float>)},
      {"--chat-template-kwargs", "JSON", "Variables for the chat template, as an object",
       text_into(arguments.template_variables)},
  };
}

Flags decoding_flags(protocol::Options& options) {
  return {
      {"--temperature", "X", "0 always takes the likeliest token", into(options.temperature, number<float>)},
      {"--top-k", "N", "Draw from the N likeliest tokens; 0 is off", into(options.top_k, number<int32_t>)},
      {"--top-p", "X", "Draw from the likeliest tokens that sum to X", into(options.top_p, number<float>)},
      {"--min-p", "X", "Draw from tokens at least X times as likely as the likeliest",
       into(options.min_p, number<float>)},
      {"--top-p-decay", "X", "Multiply top-p by X after each token", into(options.top_p_decay, number<float>)},
      {"--top-p-min", "X", "The least that top-p decays to", into(options.top_p_min, number<float>)},
      {"--top-p-reset-id", "ID", "The token after which top-p starts again",
       into(options.top_p_reset_id, not_negative)},
      {"--seed", "N", "Makes the draws repeatable", into(options.seed, number<int64_t>)},
      {"--repetition-penalty", "X", "Above 1, disfavours the tokens of the prompt and the answer",
       into(options.repetition_penalty, number<float>)},
      {"--presence-penalty", "X", "Taken from the logit of each token in the answer",
       into(options.presence_penalty, number<float>)},
      {"--frequency-penalty", "X", "The same, for each time that it is there",
       into(options.frequency_penalty, number<float>)},
      {"--no-repeat-ngram-size", "N", "Never repeat N tokens in a row",
       into(options.no_repeat_ngram_size, number<int32_t>)},
      {"--logit-bias", "ID=X", "Add X to a token's logit; may be repeated", append_to(options.logit_bias, token_bias),
       true},
      {"--beam-width", "N", "Search with N beams, and give the best", into(options.beam_width, number<int32_t>)},
      {"--length-penalty", "X", "A beam's score is divided by its length to the power X",
       into(options.length_penalty, number<float>)},
      {"--early-stopping", "WHEN", "true, false or never, as in transformers",
       into(options.early_stopping, early_stopping)},
      {"--beam-diversity", "X", "Disfavours beams that share a parent", into(options.beam_diversity, number<float>)},
  };
}

Flags server_flags(server::Options& options) {
  return {
      {"--host", "ADDRESS", "Default: 127.0.0.1. 0.0.0.0 is every address", text_into(options.http.host)},
      {"--port", "N", "Default: 8000. 0 takes a free one", into(options.http.port, port)},
      {"--api-key", "KEY", "What clients must send; default: TESSERA_API_KEY, or none", text_into(options.api_key)},
      {"--served-model-name", "NAME", "The model's name in the API; default: MODEL", text_into(options.model_name)},
      {"--allow-origin", "ORIGIN", "Let web pages of this origin, or * for any, use the API; may be repeated",
       append_to(options.allowed_origins, origin), true},
      {"--max-queue", "N", "Sequences that may wait beyond the batch; default: 1024",
       into(options.max_queue, not_negative)},
      {"--client-timeout", "SECONDS", "Drop a client that stops sending or reading; default: 30",
       into(options.http.client_timeout, seconds)},
      {"--stall-timeout", "SECONDS", "Fail /health when a step takes this long; default: 60",
       into(options.stall_timeout, seconds)},
      {"--drain-timeout", "SECONDS", "Time for open requests after SIGTERM; default: 30",
       into(options.drain_timeout, seconds)},
  };
}

Flags bench_flags(BenchArguments& arguments) {
  return {
      {"--batch", "N,...", "Requests in flight; default: 1", list_into(arguments.batch, positive)},
      {"--input-len", "N,...", "Tokens in a prompt; default: 128", list_into(arguments.input_len, positive)},
      {"--output-len", "N,...", "Tokens in an answer; default: 128", list_into(arguments.output_len, positive)},
      {"--requests", "N,...", "Requests in all; default: the batch", list_into(arguments.requests, positive)},
      {"--right-drafts", nullptr, "Give each request its answer as drafts, so that every step checks --draft-tokens",
       set_to(arguments.right_drafts, true)},
  };
}

Flags perplexity_flags(PerplexityArguments& arguments) {
  return {
      {"FILE", "", "The text, in UTF-8", text_into(arguments.file)},
      {"--context", "N", "Tokens in each window of the text", into(arguments.context, positive)},
  };
}

Flags quantize_flags(QuantizeArguments& arguments) {
  return {
      {"OUT", "", "A new folder for the checkpoint", into(arguments.out, not_empty)},
      {"--to", "MODE", "fp8, int8, w8a16, w4a16 or w4a8", text_into(arguments.to)},
      {"--group-size", "N", "Weights that share a scale", into(arguments.group_size, number<int32_t>)},
      {"--method", "NAME", "rtn (round to nearest; the default), smoothquant, awq or gptq",
       text_into(arguments.method)},
      {"--calibration", "FILE", "Text to calibrate on, in UTF-8", text_into(arguments.calibration)},
      {"--calibration-tokens", "N", "The most tokens of it to use; default: 32768",
       into(arguments.calibration_tokens, positive)},
      {"--context", "N", "Tokens in each window of it; default: 512", into(arguments.context, positive)},
      {"--static-inputs", nullptr, "Store one scale for each projection's input, instead of finding one for each token",
       set_to(arguments.static_inputs, true)},
      {"--kv-scales", nullptr, "Store scales for an 8-bit KV cache", set_to(arguments.kv_scales, true)},
      {"--threads", "N", "CPU threads; default: one per core", into(arguments.threads, positive)},
  };
}

}  // namespace tessera::cli
