// Finds a checkpoint's templates and special tokens where transformers looks for them.
#include "text/chat_template.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/format.h"
#include "text/jinja/template.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

struct Source {
  std::string text;
  std::string name;  // for errors
};

// By the name that transformers selects them with.
using Sources = std::map<std::string, Source>;

// Not a Json, since added_tokens_decoder may have more keys than that allows.
SortedJson read_if_present(const fs::path& path) {
  if (!fs::exists(path)) return SortedJson::object();
  SortedJson object = parse_sorted_json(read_text_file(path), path.string());
  if (!object.is_object()) fail("{} must hold a JSON object, but holds {}", path.string(), object.type_name());
  return object;
}

// Null unless `object` has that member and it is a string.
const std::string* find_string(const SortedJson& object, const char* key) {
  const auto member = object.find(key);
  return member == object.end() ? nullptr : member->get_ptr<const std::string*>();
}

Sources sources_in(const SortedJson& config, const std::string& file_name) {
  const auto member = config.find("chat_template");
  if (member == config.end() || member->is_null()) return {};
  const std::string name = "the chat template in " + file_name;
  if (member->is_string()) return {{"default", {member->get<std::string>(), name}}};
  Sources sources;
  for (const SortedJson& entry : *member) {
    const std::string* key = find_string(entry, "name");
    const std::string* text = find_string(entry, "template");
    if (key == nullptr || text == nullptr) {
      fail("chat_template in {} must be a string, or a list of objects with a name and a template", file_name);
    }
    sources[*key] = {*text, name};
  }
  return sources;
}

Sources find_sources(const fs::path& folder, const SortedJson& config) {
  Sources sources;
  for (const auto& [key, file] : {std::pair{"default", "chat_template.jinja"},
                                  {"default", "additional_chat_templates/default.jinja"},
                                  {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    if (fs::exists(folder / file)) sources[key] = {read_text_file(folder / file), file};
  }
  if (sources.empty()) sources = sources_in(config, "tokenizer_config.json");
  if (sources.empty()) sources = sources_in(read_if_present(folder / "chat_template.json"), "chat_template.json");
  return sources;
}

// The tokens that transformers' tokenizer classes supply where a checkpoint names none.
SortedJson default_tokens(const fs::path& folder, const SortedJson& config) {
  struct Defaults {
    std::string_view tokenizer_class;
    std::string_view model_type;
    const char* tokens;
  };
  constexpr std::array<Defaults, 3> table = {{
      {"GPT2Tokenizer", "gpt2",
       R"({"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>"})"},
      {"LlamaTokenizer", "", R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})"},
      {"Qwen2Tokenizer", "qwen2",
       R"({"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "unk_token": "<|endoftext|>"})"},
  }};
  const std::string* tokenizer_class = find_string(config, "tokenizer_class");
  const SortedJson model = tokenizer_class == nullptr ? read_if_present(folder / "config.json") : SortedJson();
  const std::string* model_type = find_string(model, "model_type");
  for (const Defaults& row : table) {
    if ((tokenizer_class != nullptr && tokenizer_class->starts_with(row.tokenizer_class)) ||
        (model_type != nullptr && *model_type == row.model_type)) {
      return parse_sorted_json(row.tokens, row.tokenizer_class);
    }
  }
  return SortedJson::object();
}

// bos_token and its like, each a string or an object with a `content`.
jinja::Dict find_special_tokens(const fs::path& folder, const SortedJson& config) {
  SortedJson settings = default_tokens(folder, config);
  settings.update(config);
  if (!config.contains("added_tokens_decoder")) settings.update(read_if_present(folder / "special_tokens_map.json"));
  jinja::Dict tokens;
  const auto add = [&](const std::string& key, const SortedJson& token) {
    const std::string* text = token.is_string() ? token.get_ptr<const std::string*>() : find_string(token, "content");
    if (text != nullptr) tokens.set(key, *text);
  };
  for (const auto& [key, value] : settings.get_ref<const SortedJson::object_t&>()) {
    if (key.ends_with("_token")) add(key, value);
  }
  if (const SortedJson& extra = settings["extra_special_tokens"]; extra.is_object()) {
    for (const auto& [key, value] : extra.get_ref<const SortedJson::object_t&>()) add(key, value);
  }
  return tokens;
}

}  // namespace

struct ChatTemplate::Parts {
  std::map<std::string, jinja::Template> templates;
  // A checkpoint whose template cannot be parsed still serves every request that does not need it.
  std::map<std::string, std::string> faults;
  jinja::Dict special_tokens;
  std::string sources;

  const jinja::Template& select(const Input& input) const {
    const bool use_tools = input.tools != nullptr && (templates.contains("tool_use") || faults.contains("tool_use"));
    const std::string key = use_tools ? "tool_use" : "default";
    if (faults.contains(key)) fail("{}. Give another template with --chat-template", faults.at(key));
    if (!templates.contains(key))
      fail("none of the model's chat templates is named default. Give one with --chat-template");
    return templates.at(key);
  }
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& folder, const std::optional<fs::path>& replacement) {
  const SortedJson config = read_if_present(folder / "tokenizer_config.json");
  const auto parts = std::make_shared<Parts>();
  if (replacement) {
    parts->sources = read_text_file(*replacement);
    parts->templates.try_emplace("default", parts->sources, replacement->string());
  } else {
    const Sources sources = find_sources(folder, config);
    if (sources.empty()) return {};
    for (const auto& [key, source] : sources) {
      parts->sources += source.text;
      try {
        parts->templates.try_emplace(key, source.text, source.name);
      } catch (const Error& error) {
        parts->faults[key] = error.what();
      }
    }
  }
  parts->special_tokens = find_special_tokens(folder, config);
  return ChatTemplate(parts);
}

std::string ChatTemplate::render(const Input& input) const {
  using jinja::Value;
  jinja::Dict variables = parts_->special_tokens;
  const auto define = [&](std::string_view name, Value value) { variables.set(name, std::move(value)); };
  define("documents", jinja::None{});
  if (input.variables != nullptr) {
    const Value given = Value::from_json(*input.variables);
    for (const auto& [name, value] : given.as_dict().entries()) variables.set(name, value);
  }
  define("messages", Value::from_json(input.messages));
  define("tools", input.tools != nullptr ? Value::from_json(*input.tools) : jinja::None{});
  define("add_generation_prompt", input.add_generation_prompt);
  return parts_->select(input).render(variables);
}

bool ChatTemplate::knows_role(std::string_view role, const Input& input) const {
  return parts_->select(input).has_string_literal(role);
}

bool ChatTemplate::mentions(std::string_view text) const { return parts_->sources.find(text) != std::string::npos; }

}  // namespace tessera
