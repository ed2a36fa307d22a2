// Translates a request's options, tools and output format.
#include "protocol/generation.h"

#include <algorithm>
#include <utility>

#include "protocol/fields.h"

namespace tessera::protocol {
namespace {

// OpenAI wraps a tool in {"type": "function", "function": ...}; transformers also takes it bare.
Tool tool_of(const std::shared_ptr<const Json>& tools, size_t index) {
  const Json& entry = (*tools)[index];
  if (const Json* type = find_member(entry, "type"); type != nullptr && *type != "function") {
    fail("tools[{}] is not of type function, the only kind of tool that is supported.", index);
  }
  const Json* wrapped = find_member(entry, "function");
  const Json& function = wrapped != nullptr ? *wrapped : entry;
  const std::string place = format_text("tools[{}].function", index);
  const std::string& name = string_of(find_member(function, "name"), place + ".name");
  const auto breaks_a_call = [](unsigned char c) {
    return c <= ' ' || std::string_view(R"("\<>[{)").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (name.empty() || std::ranges::any_of(name, breaks_a_call)) {
    fail("{}.name is '{:.100}', which a model cannot write in a call. Use letters, digits, _ and -.", place, name);
  }
  const Json* parameters = find_member(function, "parameters");
  if (parameters != nullptr && !parameters->is_object()) refuse_type(parameters, place + ".parameters", "an object");
  return {name, std::shared_ptr<const Json>(tools, parameters)};
}

// Arguments are an object, whether or not the schema says so.
std::string schema_of(const Tool& tool) {
  Json schema = tool.parameters && !tool.parameters->empty() ? *tool.parameters : Json{{"properties", Json::object()}};
  if (!schema.contains("$ref")) schema.emplace("type", "object");
  return schema.dump();
}

bool is_strict(const Json& tool) {
  const Json* strict = find_member(tool.contains("function") ? tool["function"] : tool, "strict");
  return strict != nullptr && *strict == true;
}

// Any arguments. XML can spell only those that are named.
std::string loose_schema_of(const Tool& tool, grammar::ToolCalls::Arguments syntax) {
  Json schema = {{"type", "object"}};
  const Json* properties = tool.parameters ? find_member(*tool.parameters, "properties") : nullptr;
  if (syntax == grammar::ToolCalls::Arguments::xml && properties != nullptr) {
    for (const auto& property : properties->items()) schema["properties"][property.key()] = Json::object();
  }
  return schema.dump();
}

// Calls as the format's chat templates print them.
grammar::ToolCalls calls_of(const Chat& chat, const ReplySyntax& syntax) {
  grammar::ToolCalls calls{.parallel = syntax.parallel_calls};
  std::string_view before_name;
  std::string_view after_name;
  std::string_view end;
  switch (syntax.tool_format) {
    case ToolFormat::hermes:
      before_name = "<tool_call>\n{\"name\": \"";
      after_name = R"(", "arguments": )";
      end = "}\n</tool_call>";
      calls.separator = "\n";
      break;
    case ToolFormat::qwen3_coder:
      before_name = "<tool_call>\n<function=";
      after_name = ">\n";
      end = "</function>\n</tool_call>";
      calls.separator = "\n";
      calls.arguments = grammar::ToolCalls::Arguments::xml;
      break;
    case ToolFormat::llama3:
      before_name = R"({"name": ")";
      after_name = R"(", "parameters": )";
      end = "}";
      calls.parallel = false;  // its template refuses a history with two calls in a turn
      break;
    case ToolFormat::mistral:
      before_name = R"({"name": ")";
      after_name = R"(", "arguments": )";
      end = "}";
      calls.before = "[TOOL_CALLS][";
      calls.separator = ", ";
      calls.after = "]";
      break;
    case ToolFormat::mistral_args:
      before_name = "[TOOL_CALLS]";
      after_name = "[ARGS]";
      break;
    case ToolFormat::none:
      break;
  }
  for (const Tool& tool : syntax.tools) {
    if (chat.tool_choice == ToolChoice::named && tool.name != chat.chosen_tool) continue;
    calls.tools.push_back({.name = tool.name,
                           .before = format_text("{}{}{}", before_name, tool.name, after_name),
                           .schema = schema_of(tool),
                           .after = std::string(end)});
  }
  return calls;
}

decltype(grammar::Grammar::answer) answer_of(const OutputFormat& format) {
  switch (format.kind) {
    case OutputFormat::Kind::json_schema:
      return grammar::JsonSchema{format.text};
    case OutputFormat::Kind::regex:
      return grammar::Regex{format.text};
    case OutputFormat::Kind::choice:
      return grammar::Choice{format.choices};
    case OutputFormat::Kind::grammar:
      return grammar::Ebnf{format.text};
    case OutputFormat::Kind::json_object:
      break;
  }
  return grammar::JsonObject{};
}

grammar::Grammar after_reasoning(grammar::Grammar rules, const ReplySyntax& syntax) {
  if (syntax.reasoning == Reasoning::possible) rules.reasoning_start = reasoning_start;
  if (syntax.reasoning != Reasoning::off) rules.reasoning_end = reasoning_end;
  return rules;
}

}  // namespace

GenerationRequest generation_request(std::vector<int32_t> prompt, const Options& options,
                                     const GenerationConfig& defaults) {
  const float usual_temperature = defaults.do_sample.value_or(true) ? defaults.temperature.value_or(1) : 0;
  const EarlyStopping usual_stopping = defaults.never_stops_early ? EarlyStopping::never
                                       : defaults.stops_early     ? EarlyStopping::when_full
                                                                  : EarlyStopping::heuristic;
  GenerationRequest request{
      .prompt = std::move(prompt),
      .max_tokens = options.max_tokens,
      .temperature = options.temperature.value_or(usual_temperature),
      .top_k = options.top_k.value_or(defaults.top_k.value_or(0)),
      .top_p = options.top_p.value_or(defaults.top_p.value_or(1)),
      .seed = options.seed,
      .stop_tokens = options.stop_token_ids,
      .cache_salt = options.cache_salt,
      .num_choices = options.n,
      .presence_penalty = options.presence_penalty,
      .frequency_penalty = options.frequency_penalty,
      .logprobs = options.logprobs,
      .prompt_logprobs = options.echo ? std::max(options.logprobs, options.prompt_logprobs) : options.prompt_logprobs,
      .min_p = options.min_p.value_or(defaults.min_p.value_or(0)),
      .top_p_decay = options.top_p_decay.value_or(1),
      .top_p_reset_id = options.top_p_reset_id,
      .repetition_penalty = options.repetition_penalty.value_or(defaults.repetition_penalty.value_or(1)),
      .embedding_bias = options.embedding_bias,
      .min_tokens = options.min_tokens.value_or(std::min(defaults.min_tokens, options.max_tokens.value_or(INT32_MAX))),
      .no_repeat_ngram_size = options.no_repeat_ngram_size.value_or(defaults.no_repeat_ngram_size),
      .bad_words = options.bad_words_token_ids.value_or(defaults.bad_words),
      .stop_sequences = options.stop_token_sequences,
      .beam_width = options.beam_width.value_or(defaults.num_beams),
      .length_penalty = options.length_penalty.value_or(defaults.length_penalty),
      .early_stopping = options.early_stopping.value_or(usual_stopping),
      .beam_diversity = options.beam_diversity,
      .draft_tokens = options.draft_token_ids,
      .draft_logits = options.draft_logits,
      .draft_acceptance_threshold = options.draft_acceptance_threshold};
  request.top_p_min = options.top_p_min.value_or(request.top_p_min);
  for (const auto& [token, bias] : options.logit_bias) request.logit_bias.push_back({token, bias});
  if (!options.ignore_eos) {
    request.stop_tokens.insert(request.stop_tokens.end(), defaults.end_tokens.begin(), defaults.end_tokens.end());
  }
  return request;
}

GenerationConfig defaults_for(const Request& request, GenerationConfig defaults) {
  const Options& options = request.options;
  if (request.is_constrained()) {
    defaults.min_tokens = 0;
    defaults.no_repeat_ngram_size = 0;
  }
  if (request.is_constrained() || options.temperature > 0 || options.n > defaults.num_beams ||
      !options.draft_token_ids.empty()) {
    defaults.num_beams = 1;
  }
  return defaults;
}

TokenLists tokenize_bad_words(const Options& options, const std::optional<Tokenizer>& tokenizer) {
  TokenLists lists;
  for (const std::string& word : options.bad_words) {
    if (!tokenizer) fail("bad_words needs a tokenizer, and the model has no tokenizer.json. Use bad_words_token_ids.");
    const std::string bare = word.substr(std::min(word.find_first_not_of(' '), word.size() - 1));
    for (const std::string& spelling : {bare, ' ' + bare}) {
      std::vector<int32_t> ids = tokenizer->encode(spelling, false);
      if (ids.empty()) fail("bad_words has '{:.100}', which has no tokens. Leave it out.", word);
      lists.push_back(std::move(ids));
    }
  }
  return lists;
}

ReplySyntax reply_syntax(const Request& request, const Prompter& prompter, std::string_view rendered_prompt) {
  const Chat* chat = request.chat();
  ReplySyntax syntax;
  if (chat == nullptr || !chat->parse_reply) return syntax;
  if (prompter.reasons()) syntax.reasoning = reasoning_after(rendered_prompt);
  if (!chat->tools || chat->tools->empty() || chat->tool_choice == ToolChoice::none) return syntax;

  syntax.tool_format = prompter.tool_format();
  if (syntax.tool_format == ToolFormat::none) {
    refuse("tools",
           "tools cannot be used, since the model's chat template shows no known format for tool calls. Leave tools "
           "out, or name the format with --tool-format.");
  }
  for (size_t i = 0; i < chat->tools->size(); ++i) {
    syntax.tools.push_back(blaming("tools", [&] { return tool_of(chat->tools, i); }));
  }
  if (chat->tool_choice == ToolChoice::named && syntax.find_tool(chat->chosen_tool) == nullptr) {
    refuse("tool_choice", "tool_choice names '{:.100}', which is not among the tools.", chat->chosen_tool);
  }
  syntax.parallel_calls = chat->parallel_tool_calls && chat->tool_choice != ToolChoice::named;
  return syntax;
}

std::optional<grammar::Grammar> strict_grammar_of(const Request& request, const ReplySyntax& syntax) {
  if (syntax.tools.empty() || syntax.tool_format == ToolFormat::llama3) return {};
  const Json& tools = *request.chat()->tools;
  if (std::none_of(tools.begin(), tools.end(), is_strict)) return {};
  grammar::ToolCalls calls = calls_of(*request.chat(), syntax);
  for (size_t i = 0; i < tools.size(); ++i) {
    if (!is_strict(tools[i])) calls.tools[i].schema = loose_schema_of(syntax.tools[i], calls.arguments);
  }
  const bool is_mistral = syntax.tool_format == ToolFormat::mistral || syntax.tool_format == ToolFormat::mistral_args;
  return after_reasoning(
      {.answer = grammar::TextThenCalls{is_mistral ? "[TOOL_CALLS]" : "<tool_call>", std::move(calls)}}, syntax);
}

std::optional<grammar::Grammar> grammar_of(const Request& request, const ReplySyntax& syntax) {
  grammar::Grammar rules;
  if (const Chat* chat = request.chat(); chat != nullptr && chat->must_call()) {
    rules.answer = calls_of(*chat, syntax);
  } else if (request.format) {
    rules.answer = answer_of(*request.format);
    if (chat != nullptr && !syntax.tools.empty()) rules.or_calls = calls_of(*chat, syntax);
  } else {
    return {};
  }
  return after_reasoning(std::move(rules), syntax);
}

}  // namespace tessera::protocol
