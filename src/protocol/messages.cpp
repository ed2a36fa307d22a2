// Normalises messages, fits them to a template, and notices when the template leaves one out.
#include "protocol/messages.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "protocol/fields.h"
#include "text/reply_syntax.h"

namespace tessera::protocol {
namespace {

constexpr std::array<std::string_view, 5> openai_roles = {"system", "developer", "user", "assistant", "tool"};

std::string text_of(const Json* content, const std::string& name) {
  if (content == nullptr) return "";
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) refuse_type(content, name, "a string or an array of text parts");
  std::string text;
  for (size_t i = 0; i < content->size(); ++i) {
    const Json& part = (*content)[i];
    const std::string part_name = format_text("{}[{}]", name, i);
    if (!part.is_object()) refuse_type(&part, part_name, "an object");
    const std::string& type = string_of(find_member(part, "type"), part_name + ".type");
    if (type != "text") fail("{} is of type '{:.100}', but only text parts are supported.", part_name, type);
    text += string_of(find_member(part, "text"), part_name + ".text");
  }
  return text;
}

Json normalize_message(const Json& message, const std::string& name) {
  if (!message.is_object()) refuse_type(&message, name, "an object");
  Json normal = Json::object();
  normal["role"] = string_of(find_member(message, "role"), name + ".role");
  if (!message.contains("content") && (normal["role"] == "system" || normal["role"] == "user")) {
    refuse_type(nullptr, name + ".content", "a string or an array of text parts");
  }
  normal["content"] = text_of(find_member(message, "content"), name + ".content");
  for (const auto& [key, value] : message.get_ref<const Json::object_t&>()) {
    if (key == "role" || key == "content" || value.is_null()) continue;
    if (key == "tool_calls") {
      if (!value.is_array() ||
          !std::all_of(value.begin(), value.end(), [](const Json& call) { return call.is_object(); })) {
        fail("{}.tool_calls must be an array of objects.", name);
      }
      if (value.empty()) continue;  // templates take the key alone for a call
    }
    normal[key] = value;
  }
  // Clients send back either name, and templates read this one.
  if (const Json* reasoning = find_member(message, "reasoning")) normal.emplace("reasoning_content", Json(*reasoning));
  return normal;
}

Json& function_of(Json& call) { return call.contains("function") ? call["function"] : call; }

// OpenAI's clients send a past call's arguments as a string of JSON, which a template's tojson would escape again.
// Those of a call that was cut short are not JSON: they stay a string, or with `as_objects` become the one value of an
// object. Returns whether there were any strings.
bool parse_tool_arguments(Json& messages, bool as_objects) {
  bool found_any = false;
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      Json& function = function_of(call);
      const Json* arguments = find_member(function, "arguments");
      if (arguments == nullptr || !arguments->is_string()) continue;
      const auto text = arguments->get<std::string>();
      found_any = true;
      try {
        function["arguments"] = parse_json(text.empty() ? "{}" : text, "the arguments");
      } catch (const Error&) {
        if (as_objects) function["arguments"] = {{"unfinished_arguments", text}};
      }
    }
  }
  return found_any;
}

// Templates that reason take either the effort itself or a switch. chat_template_kwargs has the last word.
std::shared_ptr<const Json> variables_of(const Chat& chat, const ChatTemplate& chat_template) {
  if (!chat.reasoning_effort) return chat.template_variables;
  const bool reasons = *chat.reasoning_effort != "none";
  if (!chat_template.mentions("reasoning_effort") && !chat_template.mentions("enable_thinking") &&
      (reasons || chat_template.mentions(reasoning_end))) {
    refuse("reasoning_effort", "the model's chat template has no setting for reasoning_effort. Leave it out.");
  }
  Json variables = {{"reasoning_effort", *chat.reasoning_effort}, {"enable_thinking", reasons}};
  if (chat.template_variables) variables.update(*chat.template_variables);
  return std::make_shared<const Json>(std::move(variables));
}

class ChatRenderer {
 public:
  ChatRenderer(const Chat& chat, const ChatTemplate& chat_template)
      : chat_(chat), template_(chat_template), variables_(variables_of(chat, chat_template)) {}

  Prompt run() const {
    Json as_sent = *chat_.messages;
    if (!template_.knows_role("developer", input(as_sent))) {
      for (Json& message : as_sent) {
        if (message["role"] == "developer") message["role"] = "system";
      }
    }
    Json parsed = as_sent;
    if (!parse_tool_arguments(parsed, false)) return render(std::move(parsed));
    // Some templates, DeepSeek's among them, can only print a string. Others, as Qwen3-Coder's, only an object.
    for (const Json* messages : {&parsed, &as_sent}) {
      try {
        return render(*messages);
      } catch (const Error&) {
        continue;
      }
    }
    parse_tool_arguments(as_sent, true);
    return render(std::move(as_sent));
  }

 private:
  ChatTemplate::Input input(const Json& messages) const {
    return {messages, chat_.tools.get(), variables_.get(), chat_.add_generation_prompt};
  }

  Prompt render(Json messages) const {
    Prompt prompt{.text = template_.render(input(messages))};
    const bool drops_tools = ignores_tools(messages, prompt.text);
    for (const size_t index : find_dropped(std::move(messages))) {
      const auto& role = (*chat_.messages)[index]["role"].get_ref<const std::string&>();
      if (std::find(openai_roles.begin(), openai_roles.end(), role) == openai_roles.end()) {
        fail(
            "messages[{}] has the role '{:.100}', which the chat template leaves out. Use system, user, assistant or "
            "tool.",
            index, role);
      }
      if (prompt.warning.empty()) {
        prompt.warning = format_text("the chat template leaves messages[{}] ({}) out of the prompt", index, role);
      }
    }
    if (drops_tools && prompt.warning.empty()) prompt.warning = "the chat template leaves the tools out of the prompt";
    return prompt;
  }

  bool ignores_tools(const Json& messages, const std::string& text) const {
    if (!chat_.tools || chat_.tools->empty()) return false;
    ChatTemplate::Input without_tools = input(messages);
    without_tools.tools = nullptr;
    try {
      return template_.render(without_tools) == text;
    } catch (const Error&) {
      return false;  // it cannot do without them
    }
  }

  // Templates trim, escape and cut what they print, so each content is replaced by a mark that survives all that.
  // Beside a tool call, its name is marked instead, since many templates print the call in the content's place.
  std::vector<size_t> find_dropped(Json messages) const {
    constexpr std::string_view mark = "TESSERAMESSAGE";
    std::vector<bool> is_missing(messages.size());
    for (size_t i = 0; i < messages.size(); ++i) {
      const bool has_calls = messages[i].contains("tool_calls");
      Json& holder = has_calls ? function_of(messages[i]["tool_calls"][0]) : messages[i];
      const char* key = has_calls ? "name" : "content";
      const Json* marked = find_member(holder, key);
      is_missing[i] = marked != nullptr && marked->is_string() && !marked->get_ref<const std::string&>().empty();
      if (is_missing[i]) holder[key] = format_text("{}{}X", mark, i);
    }
    std::string text;
    try {
      text = template_.render(input(messages));
    } catch (const Error&) {
      return {};  // this template needs the real contents, so marks cannot tell
    }
    for (size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at)) {
      at += mark.size();
      size_t index = is_missing.size();
      std::from_chars(text.data() + at, text.data() + text.size(), index);
      if (index < is_missing.size()) is_missing[index] = false;
    }
    std::vector<size_t> dropped;
    for (size_t i = 0; i < is_missing.size(); ++i) {
      if (is_missing[i]) dropped.push_back(i);
    }
    return dropped;
  }

  const Chat& chat_;
  const ChatTemplate& template_;
  std::shared_ptr<const Json> variables_;
};

}  // namespace

Json normalize_messages(const Json& messages) {
  if (!messages.is_array()) refuse_type(&messages, "messages", "an array");
  Json normal = Json::array();
  for (size_t i = 0; i < messages.size(); ++i) {
    normal.push_back(normalize_message(messages[i], format_text("messages[{}]", i)));
  }
  return normal;
}

Prompt render_chat(const Chat& chat, const ChatTemplate& chat_template) {
  if (chat.messages->empty()) fail("messages is empty. Give at least one.");
  return ChatRenderer(chat, chat_template).run();
}

}  // namespace tessera::protocol
