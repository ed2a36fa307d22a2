// A checkpoint's chat template: it turns a conversation into prompt text, as transformers' apply_chat_template does.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace tessera {

// Immutable: any number of threads may use one at once.
class ChatTemplate {
 public:
  struct Input {
    const Json& messages;
    const Json* tools = nullptr;      // an array
    const Json* variables = nullptr;  // an object; its members take the place of special tokens of the same name
    bool add_generation_prompt = true;
  };

  // Nothing if the checkpoint has no template. `replacement` is a Jinja file to use instead of the checkpoint's own.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder,
                                          const std::optional<std::filesystem::path>& replacement = {});

  std::string render(const Input& input) const;

  // Whether the template that `input` selects holds `role` as a string literal.
  bool knows_role(std::string_view role, const Input& input) const;

  // Whether the source of any of the templates has `text` in it.
  bool mentions(std::string_view text) const;

 private:
  struct Parts;

  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace tessera
