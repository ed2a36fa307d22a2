// The input is a request's body, on every route. A chat that is accepted also goes through a template.
#include "fuzzer.h"
#include "protocol/messages.h"
#include "protocol/request.h"

using namespace tessera;

namespace {

ChatTemplate load_template() {
  const fuzz::Folder folder;
  folder.write("chat_template.jinja",
               "{{ tools | tojson if tools }}{{ enable_thinking }}{% for m in messages if m.role != 'other' %}"
               "{{ m.role + m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
               "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}");
  return *ChatTemplate::load(folder.path());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const ChatTemplate chat_template = load_template();
  using enum protocol::Route;
  for (const protocol::Route route : {line, chat, completions, tokenize}) {
    fuzz::accepts([&] {
      const protocol::Request request = protocol::parse_request(fuzz::text_of(data, size), "input", route);
      fuzz::require(!request.prompts.empty(), "a request has a prompt");
      if (route == chat) protocol::render_chat(*request.chat(), chat_template);
    });
  }
  return 0;
}
