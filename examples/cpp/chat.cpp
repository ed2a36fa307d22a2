// Streams the answer to a chat, and then holds another to a format. Usage: chat_example [MODEL]
#include <tessera/tessera.h>

#include <iostream>

int main(int argc, char** argv) try {
  tessera::LLM llm(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct",
                   {.max_context = 2048, .logger = {.level = tessera::LogLevel::info}});

  tessera::Answer answer = llm.submit(R"({"temperature": 0, "max_tokens": 24,
      "messages": [{"role": "user", "content": "What is the capital of France?"}]})");
  while (const auto piece = answer.next_text()) std::cout << *piece << std::flush;

  tessera::Answer city =
      llm.submit(R"({"temperature": 0, "structured_outputs": {"choice": ["Berlin", "Madrid", "Rome"]},
      "messages": [{"role": "user", "content": "Name the capital of Italy in one word."}]})");
  std::cout << '\n' << city.response() << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
