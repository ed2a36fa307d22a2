// Maps each component that tokenizer.json can name to pipeline steps, or refuses it.
#include "text/tokenizer/reader.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/format.h"
#include "base/json.h"
#include "base/portable.h"
#include "text/tokenizer/tokenizer_file.h"
#include "text/tokenizer/utf8.h"

namespace tessera {
namespace {

using Node = SortedJson;

// Null counts as absent.
const Node* find(const Node& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const std::string& text_of(const Node& node) { return node.get_ref<const std::string&>(); }
const Node::array_t& list_of(const Node& node) { return node.get_ref<const Node::array_t&>(); }
const Node::object_t& members_of(const Node& node) { return node.get_ref<const Node::object_t&>(); }

bool flag(const Node& object, const char* key, bool otherwise) {
  const Node* value = find(object, key);
  return value != nullptr ? value->get<bool>() : otherwise;
}

int32_t id_from(const Node& node) {
  if (!node.is_number_unsigned() || node.get<uint64_t>() >= Vocabulary::max_ids) {
    fail("a token id is not a whole number from 0 to {}", Vocabulary::max_ids - 1);
  }
  return node.get<int32_t>();
}

[[noreturn]] void refuse(std::string_view what) { fail("{} is not supported", what); }

// Steps that lengthen a text multiply each other, so a few dozen would make one letter fill the memory.
class Growth {
 public:
  // A step that makes at most `factor` bytes of each.
  void multiply(size_t factor) {
    factor_ *= std::max<size_t>(factor, 1);
    if (factor_ > max_factor) refuse(format_text("a pipeline that can make a text over {} times as long", max_factor));
  }

  // A step that puts `text` beside each byte, at worst.
  void insert(std::string_view text) { multiply(1 + text.size()); }

 private:
  static constexpr size_t max_factor = 16384;
  size_t factor_ = 1;
};

// Names the file and the section in whatever goes wrong inside `read`.
template <class Read>
auto within(std::string_view source, std::string_view section, Read read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();  // opens with the library's error number
    fail("{}: {} is malformed ({}). Download the file again.", source, section, reason.substr(reason.find("] ") + 2));
  } catch (const Error& error) {
    fail("{}, in {}: {}. See docs/tokenizers.md for what Tessera reads.", source, section, error.what());
  }
}

// The components of a section in order, with every Sequence opened. `list_key` is where a Sequence keeps them.
std::vector<const Node*> components(const Node* node, const char* list_key) {
  if (node == nullptr) return {};
  if (text_of(node->at("type")) != "Sequence") return {node};
  std::vector<const Node*> all;
  for (const Node& item : list_of(node->at(list_key))) {
    for (const Node* component : components(&item, list_key)) all.push_back(component);
  }
  return all;
}

Pattern read_pattern(const Node& component) {
  const Node& pattern = component.at("pattern");
  const Node* literal = find(pattern, "String");
  return literal != nullptr ? Pattern::literal(text_of(*literal)) : Pattern::regex(text_of(pattern.at("Regex")));
}

const std::string& read_replacement(const Node& component, Growth& growth) {
  const std::string& content = text_of(component.at("content"));
  growth.insert(content);  // a pattern may match the empty text
  return content;
}

NormalizerStep read_normalizer_step(const Node& node, Growth& growth) {
  const std::string& type = text_of(node.at("type"));
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const UnicodeForm form{.composed = type.ends_with('C'), .compatibility = type.size() == 4};
    growth.multiply(form.compatibility ? 11 : 3);  // Unicode's own bounds, for UTF-8
    // At worst a mathematical letter of four bytes becomes ASCII.
    return {[form](std::string_view text) { return to_unicode_form(text, form); }, 4};
  }
  if (type == "Lowercase") {
    growth.multiply(2);
    return {to_lowercase, 3};  // the Kelvin sign becomes k
  }
  if (type == "Prepend") {
    growth.insert(text_of(node.at("prepend")));
    return {[prefix = text_of(node.at("prepend"))](std::string_view text) { return prefix + std::string(text); }};
  }
  if (type == "Replace") {
    const std::string& content = read_replacement(node, growth);
    const Node* literal = find(node.at("pattern"), "String");
    const bool shrinks = literal != nullptr && !content.empty() && text_of(*literal).size() > content.size();
    return {[pattern = read_pattern(node), content](std::string_view text) { return pattern.replace(text, content); },
            shrinks ? ceil_div(text_of(*literal).size(), content.size()) : 1};
  }
  if (type == "Strip") {
    return {[left = flag(node, "strip_left", true), right = flag(node, "strip_right", true)](std::string_view text) {
      if (left) text = utf8::without_leading_spaces(text);
      return std::string(right ? utf8::without_trailing_spaces(text) : text);
    }};
  }
  refuse(type);
}

Normalizer read_normalizer(const Node* section, Growth& growth) {
  Normalizer steps;
  for (const Node* node : components(section, "normalizers")) steps.push_back(read_normalizer_step(*node, growth));
  return steps;
}

SplitBehavior read_behavior(const Node& node) {
  const std::string name = node.value("behavior", "Isolated");
  if (name == "Removed") return SplitBehavior::removed;
  if (name == "Isolated") return SplitBehavior::isolated;
  if (name == "MergedWithPrevious") return SplitBehavior::merged_with_previous;
  if (name == "MergedWithNext") return SplitBehavior::merged_with_next;
  if (name == "Contiguous") return SplitBehavior::contiguous;
  refuse("the behavior " + name);
}

// Older files have add_prefix_space in its place.
std::string read_prepend_scheme(const Node& metaspace) {
  if (!flag(metaspace, "add_prefix_space", true)) return "never";
  std::string scheme = metaspace.value("prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never") refuse("the prepend_scheme " + scheme);
  return scheme;
}

std::vector<PreTokenizerStep> read_pre_tokenizer(const Node* section, Growth& growth) {
  std::vector<PreTokenizerStep> steps;
  const auto split = [&](std::string_view regex, SplitBehavior behavior, bool invert = false) {
    steps.push_back(split_words(Pattern::regex(regex), behavior, invert));
  };
  for (const Node* component : components(section, "pretokenizers")) {
    const Node& node = *component;
    const std::string& type = text_of(node.at("type"));
    if (type == "ByteLevel") {
      growth.multiply(4);  // a space before each byte, and two bytes for either
      if (flag(node, "add_prefix_space", true)) steps.push_back(prefix_words(" ", false));
      if (flag(node, "use_regex", true)) {
        split(R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)", SplitBehavior::isolated);
      }
      steps.emplace_back(spell_bytes);
    } else if (type == "Metaspace") {
      const std::string& mark = text_of(node.at("replacement"));
      const std::string scheme = read_prepend_scheme(node);
      growth.insert(mark);
      steps.push_back(replace_spaces(mark));
      if (scheme != "never") steps.push_back(prefix_words(mark, scheme == "first"));
      if (flag(node, "split", true))
        steps.push_back(split_words(Pattern::literal(mark), SplitBehavior::merged_with_next));
    } else if (type == "Split") {
      steps.push_back(split_words(read_pattern(node), read_behavior(node), flag(node, "invert", false)));
    } else if (type == "Digits") {
      split(R"(\p{N})", flag(node, "individual_digits", false) ? SplitBehavior::isolated : SplitBehavior::contiguous);
    } else if (type == "Punctuation") {
      split(R"([!-/:-@\[-`{-~\p{P}])", read_behavior(node));
    } else if (type == "Whitespace") {
      split(R"([\w\p{Join_Control}]+|[^\w\p{Join_Control}\s]+)", SplitBehavior::removed, true);
    } else if (type == "WhitespaceSplit") {
      split(R"(\s+)", SplitBehavior::removed);
    } else {
      refuse(type);
    }
  }
  return steps;
}

Bpe read_model(const Node& node, ModelTables& tables) {
  // The oldest files name no type.
  const std::string type = node.value("type", node.contains("merges") ? "BPE" : "a model without merges");
  if (type != "BPE") refuse(type);
  if (const Node* dropout = find(node, "dropout"); dropout != nullptr && dropout->get<double>() != 0) refuse("dropout");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (const Node* affix = find(node, key); affix != nullptr && !text_of(*affix).empty()) refuse(key);
  }
  if (!node.at("vocab").is_object() || !node.at("merges").is_array()) fail("vocab or merges has the wrong type");

  BpeOptions options{.fuse_unknown = flag(node, "fuse_unk", false),
                     .byte_fallback = flag(node, "byte_fallback", false),
                     .ignore_merges = flag(node, "ignore_merges", false)};
  if (const Node* unknown = find(node, "unk_token")) options.unknown_token = text_of(*unknown);
  return {std::move(tables.vocabulary), tables.merges, options};
}

Frame read_post_processor(const Node* section) {
  Frame frame;
  int num_texts = 0;
  for (const Node* node : components(section, "processors")) {
    const std::string& type = text_of(node->at("type"));
    if (type == "ByteLevel") continue;  // it only moves offsets
    if (type != "TemplateProcessing") refuse(type);
    for (const Node& piece : list_of(node->at("single"))) {
      if (piece.contains("Sequence")) {
        ++num_texts;
        continue;
      }
      const Node& token = node->at("special_tokens").at(text_of(piece.at("SpecialToken").at("id")));
      for (const Node& id : list_of(token.at("ids")))
        (num_texts == 0 ? frame.before : frame.after).push_back(id_from(id));
    }
    if (num_texts != 1) refuse("a TemplateProcessing that does not hold the text exactly once");
  }
  return frame;
}

// Only orders that can be decoded a token at a time are accepted.
TokenDecoder read_decoder(const Node* section) {
  TokenDecoder decoder;
  Growth growth;
  const auto add = [&](DecoderStep step) { decoder.steps.push_back(std::move(step)); };
  if (section == nullptr)
    add([](std::string_view token, bool at_start) { return (at_start ? "" : " ") + std::string(token); });
  bool fused = false;       // later steps would see the whole text
  bool made_bytes = false;  // later steps would see characters that span tokens
  for (const Node* component : components(section, "decoders")) {
    const Node& node = *component;
    const std::string& type = text_of(node.at("type"));
    if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip") {
      const std::string& content = text_of(node.at("content"));
      const int count = node.at("start") == 1 ? 1 : 0;
      if (!fused || content.size() != 1 || node.at("start") != count || node.at("stop") != 0) {
        refuse("a Strip other than of one leading ASCII character after Fuse");
      }
      add([content, count](std::string_view token, bool at_start) {
        return std::string(token.substr(at_start && token.starts_with(content) ? count : 0));
      });
    } else if (fused || made_bytes) {
      refuse(type + " after ByteLevel, ByteFallback or Fuse");
    } else if (type == "ByteLevel") {
      add([](std::string_view token, bool) { return decode_byte_level(token); });
      fused = true;
    } else if (type == "ByteFallback") {
      add([](std::string_view token, bool) { return decode_byte_fallback(token); });
      made_bytes = decoder.replaces_each_byte = true;
    } else if (type == "Replace") {
      add([pattern = read_pattern(node), content = read_replacement(node, growth)](std::string_view token, bool) {
        return pattern.replace(token, content);
      });
    } else if (type == "Metaspace") {
      growth.insert(" ");
      add([mark = Pattern::literal(text_of(node.at("replacement"))), prepends = read_prepend_scheme(node) != "never"](
              std::string_view token, bool at_start) { return mark.replace(token, at_start && prepends ? "" : " "); });
    } else {
      refuse(type);
    }
  }
  return decoder;
}

// A bare string is a special token.
AddedToken read_added_token(const Node& node) {
  if (node.is_string()) return {.content = text_of(node), .special = true};
  const bool special = flag(node, "special", false);
  return {.content = text_of(node.at("content")),
          .single_word = flag(node, "single_word", false),
          .lstrip = flag(node, "lstrip", false),
          .rstrip = flag(node, "rstrip", false),
          .normalized = flag(node, "normalized", !special),
          .special = special};
}

// Appends the tokens that transformers adds on loading: added_tokens_decoder, then special tokens not yet among them.
void add_configured_tokens(const Node& config, std::vector<AddedToken>& tokens) {
  if (flag(config, "split_special_tokens", false)) refuse("split_special_tokens");
  if (const Node* table = find(config, "added_tokens_decoder")) {
    std::map<int32_t, AddedToken> by_id;
    for (const auto& [id, token] : members_of(*table))
      by_id[id_from(parse_sorted_json(id, "an id"))] = read_added_token(token);
    for (const auto& [id, token] : by_id) tokens.push_back(token);
  }

  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < tokens.size(); ++i) index_of[tokens[i].content] = i;
  // A token with a role becomes special even where its own entry says otherwise.
  const auto add_special = [&](const Node& node, bool has_role) {
    const AddedToken token = read_added_token(node);
    const auto [entry, is_new] = index_of.try_emplace(token.content, tokens.size());
    if (is_new) tokens.push_back(token);
    if (is_new || has_role) tokens[entry->second].special = true;
  };
  // The order decides the ids of tokens that the vocabulary lacks.
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (const Node* token = find(config, key)) add_special(*token, true);
  }
  for (const auto& [key, token] : members_of(config)) {
    if (key.ends_with("_token") && token.is_string()) add_special(token, true);
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    if (const Node* extra = find(config, key)) {
      for (const Node& token : *extra) add_special(token, extra->is_object());
      break;
    }
  }
}

TokenizerPipeline build(std::string_view text, std::string_view source, const Node& config,
                        std::string_view config_source) {
  Node root;
  ModelTables tables = parse_tokenizer_file(text, source, root);
  const auto read = [&](const char* section, auto reader, auto&... context) {
    return within(source, section, [&] { return reader(find(root, section), context...); });
  };
  Growth growth;
  TokenizerPipeline pipeline{.normalizer = read("normalizer", read_normalizer, growth),
                             .pre_tokenizer = read("pre_tokenizer", read_pre_tokenizer, growth),
                             .model = within(source, "model", [&] { return read_model(root.at("model"), tables); }),
                             .frame = read("post_processor", read_post_processor),
                             .decoder = read("decoder", read_decoder)};
  std::vector<AddedToken> tokens;
  read("added_tokens", [&](const Node* list) {
    if (list == nullptr) return;
    for (const Node& token : list_of(*list)) tokens.push_back(read_added_token(token));
  });
  within(config_source, "the token list", [&] { add_configured_tokens(config, tokens); });
  pipeline.add_tokens(tokens);

  for (const std::vector<int32_t>* ids : {&pipeline.frame.before, &pipeline.frame.after}) {
    for (const int32_t id : *ids) {
      if (pipeline.added_tokens.contains(id) || pipeline.model.vocabulary().token_of(id)) continue;
      fail("{}: post_processor adds the id {}, which no token has. Download the file again.", source, id);
    }
  }
  return pipeline;
}

}  // namespace

TokenizerPipeline parse_tokenizer(std::string_view tokenizer_json) {
  return build(tokenizer_json, "tokenizer.json", Node::object(), "");
}

TokenizerPipeline read_tokenizer(const std::filesystem::path& folder) {
  const auto read_if_present = [](const std::filesystem::path& path) {
    if (!std::filesystem::exists(path)) return Node::object();
    // Not read_json_file: added_tokens_decoder can have more keys than that takes.
    Node config = parse_sorted_json(read_text_file(path), path.string());
    if (!config.is_object()) fail("{} must hold a JSON object, but holds {}", path.string(), config.type_name());
    return config;
  };
  const std::filesystem::path path = folder / "tokenizer.json";
  if (!std::filesystem::exists(path)) {
    fail("{} has no tokenizer.json. transformers writes one: AutoTokenizer.from_pretrained(F).save_pretrained(F)",
         folder.string());
  }
  std::string config_source = (folder / "tokenizer_config.json").string();
  Node config = read_if_present(config_source);
  if (!config.contains("added_tokens_decoder")) {
    const Node older = read_if_present(folder / "special_tokens_map.json");
    config.update(older);
    if (!older.empty()) config_source += " or special_tokens_map.json";
  }
  return build(read_text_file(path), path.string(), config, config_source);
}

}  // namespace tessera
