// The input is a JSON schema, for an answer and for a tool. What is not JSON is tried as a pattern and as EBNF.
#include <nlohmann/json.hpp>

#include "fuzzer.h"
#include "grammar/ebnf.h"

using namespace tessera;
using namespace tessera::grammar;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string text(fuzz::text_of(data, size));
  const auto write = [](const Grammar& grammar) { return fuzz::accepts([&] { write_ebnf(grammar, {{"<c>", 7}}); }); };
  if (!nlohmann::ordered_json::accept(text)) {
    write({.answer = Regex{text}});
    write({.answer = Ebnf{text}});
  } else if (write({.answer = JsonSchema{text}})) {
    write({.answer = ToolCalls{.tools = {{"f", "<c>", text, "</c>"}}, .arguments = ToolCalls::Arguments::xml}});
  }
  return 0;
}
