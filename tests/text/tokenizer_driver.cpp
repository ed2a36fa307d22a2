// Lets the Python tests call the tokenizer: `tokenizer_driver FOLDER` answers each JSON line of its input with one.
#include <iostream>
#include <nlohmann/json.hpp>

#include "text/detokenizer.h"
#include "text/tokenizer.h"

namespace tessera {
namespace {

using nlohmann::json;

json answer(const Tokenizer& tokenizer, const json& request) {
  if (request.contains("text")) {
    const auto& text = request.at("text").get_ref<const std::string&>();
    return {{"ids", tokenizer.encode(text, request.at("add_special_tokens").get<bool>())}};
  }
  if (request.contains("ids")) {
    const auto ids = request.at("ids").get<std::vector<int32_t>>();
    const bool skip_special_tokens = request.at("skip_special_tokens").get<bool>();
    Detokenizer detokenizer(tokenizer, request.at("prompt").get<std::vector<int32_t>>(), skip_special_tokens);
    json chunks = json::array();
    for (const int32_t id : ids) chunks.push_back(detokenizer.push(id));
    chunks.push_back(detokenizer.finish());
    return {{"text", tokenizer.decode(ids, skip_special_tokens)}, {"chunks", chunks}};
  }
  return {{"num_ids", tokenizer.num_ids()}, {"max_token_bytes", tokenizer.max_token_bytes()}};
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try {
  std::ios::sync_with_stdio(false);
  const auto tokenizer = tessera::Tokenizer::load(argc > 1 ? argv[1] : ".");
  // dump() throws on a string that is not UTF-8, so every chunk is checked.
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << tessera::answer(tokenizer, nlohmann::json::parse(line)).dump() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
