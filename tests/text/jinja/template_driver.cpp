// Renders templates for the Python tests: one JSON case a line in, and {"text": ...} or {"error": ...} out.
// A case is {"source", "variables"}, or {"folder", "messages", "add_generation_prompt"} with "tools", "variables" and
// "replacement" if it needs them.
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/format.h"
#include "text/chat_template.h"
#include "text/jinja/template.h"

namespace tessera {
namespace {

// Each folder is read once.
using Loaded = std::map<std::string, std::optional<ChatTemplate>>;

std::string render(const Json& test, Loaded& loaded) {
  const auto member = [&](const char* key) { return test.contains(key) ? &test.at(key) : nullptr; };
  if (const Json* source = member("source")) {
    return jinja::Template(source->get<std::string>(), "snippet")
        .render(jinja::Value::from_json(test.at("variables")).as_dict());
  }
  std::optional<std::filesystem::path> replacement;
  if (const Json* path = member("replacement")) replacement = path->get<std::string>();
  const auto folder = test.at("folder").get<std::string>();
  std::optional<ChatTemplate>& chat_template = loaded[folder + replacement.value_or("").string()];
  if (!chat_template) chat_template = ChatTemplate::load(folder, replacement);
  if (!chat_template) fail("there is no chat template");
  return chat_template->render({.messages = test.at("messages"),
                                .tools = member("tools"),
                                .variables = member("variables"),
                                .add_generation_prompt = test.at("add_generation_prompt").get<bool>()});
}

}  // namespace
}  // namespace tessera

int main() try {
  tessera::Loaded loaded;
  for (std::string line; std::getline(std::cin, line);) {
    const tessera::Json test = tessera::parse_json(line, "the case");
    tessera::Json result;
    try {
      result["text"] = tessera::render(test, loaded);
    } catch (const tessera::Error& error) {
      result["error"] = error.what();
    }
    std::cout << result.dump() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
