// A model that answers requests. All but its weights open first, so that bad input is refused before they download.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "engine/engine.h"
#include "protocol/prompter.h"
#include "protocol/responder.h"

namespace tessera::protocol {

class TextModel {
 public:
  // `name` is a folder or a hub id. Progress goes to the options' `on_load_progress`, and notes to their logger.
  TextModel(std::string name, EngineOptions options, const std::optional<std::filesystem::path>& chat_template = {},
            std::optional<ToolFormat> tool_format = {});

  const std::string& name() const { return name_; }
  const Prompter& prompter() const { return prompter_; }
  // Throws an Error for a prompt that cannot be rendered or tokenized, or that no engine flags would make fit.
  void check_prompt(const Request& request) const;

  // Loads the weights, once.
  const Responder& load();
  // Only after that.
  Engine& engine() const { return *engine_; }

 private:
  std::string name_;
  EngineOptions options_;
  std::filesystem::path folder_;
  int32_t max_context_;  // the model's own. Read first, so that a folder that is no model is reported as such
  Prompter prompter_;
  std::unique_ptr<Engine> engine_;
  std::optional<Responder> responder_;
};

}  // namespace tessera::protocol
