// The input is a tokenizer.json. What loads then encodes and decodes, whole and as a stream.
// Its members "text" and "config", which the format lacks, are a further text and the tokenizer_config.json.
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "fuzzer.h"
#include "text/detokenizer.h"
#include "text/jinja/strings.h"

using namespace tessera;

namespace {

void exercise(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> ids = tokenizer.encode(text, true);
  for (const int32_t id : ids) fuzz::require(id >= 0 && id < tokenizer.num_ids(), "ids are in the vocabulary");
  for (int32_t id = std::min(tokenizer.num_ids(), 32); id >= -1; --id) {
    tokenizer.bytes_of(id);
    ids.push_back(id);
  }
  for (const bool skip_special_tokens : {false, true}) {
    const std::string decoded = tokenizer.decode(ids, skip_special_tokens);
    fuzz::require(jinja::is_utf8(decoded), "decoded text is UTF-8");
    Detokenizer stream(tokenizer, {}, skip_special_tokens);
    std::string streamed;
    for (const int32_t id : ids) streamed += stream.push(id);
    fuzz::require(streamed + stream.finish() == decoded, "a stream joins to the decoded text");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const fuzz::Folder folder;
  const std::string_view file = fuzz::text_of(data, size);
  fuzz::accepts([&] {
    Tokenizer tokenizer = Tokenizer::parse(file);
    const Json extras = parse_json(file, "input");
    if (extras.contains("config")) {
      folder.write("tokenizer.json", file);
      folder.write("tokenizer_config.json", extras["config"].dump());
      tokenizer = Tokenizer::load(folder.path());
    }
    exercise(tokenizer, "<s> Hi ab's  123, É\xCC\x81 İﬁ日😀\r\n</s>");
    exercise(tokenizer, "");
    if (const Json text = extras.value("text", Json()); text.is_string()) exercise(tokenizer, text.get<std::string>());
  });
  return 0;
}
