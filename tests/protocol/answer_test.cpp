// From the engine's tokens to an answer's text: with scripted events, then with a tiny model.
#include <gmock/gmock.h>

#include <thread>

#include "checkpoint/scratch_folder.h"
#include "protocol/byte_tokenizer.h"
#include "protocol/responder.h"
#include "protocol/transcript.h"
#include "runner/tiny_model.h"

namespace tessera::protocol {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Ids = std::vector<int32_t>;

// The last token carries `finish`.
Transcript transcribe(const Request& request, const Ids& tokens, FinishReason finish) {
  Transcript transcript(request, {.token_ids = {'a'}}, Tokenizer::parse(byte_tokenizer_json()));
  for (const int32_t& token : tokens) {
    transcript.add({.token = token, .finish = &token == &tokens.back() ? finish : FinishReason::none});
  }
  return transcript;
}

Request stopping_at(const std::string& stop) { return {.options = {.stop = {stop}}}; }

TEST(Transcript, EndTokenIsCountedButNotPrinted) {
  const Completion completion = transcribe({}, byte_ids("ab."), FinishReason::stop).completion();
  EXPECT_EQ(completion.text, "ab");
  EXPECT_EQ(completion.token_ids, byte_ids("ab."));
  EXPECT_EQ(completion.finish_reason, "stop");
}

TEST(Transcript, EndsAtTheTokenThatCompletesAStopString) {
  for (const char* generated : {"abDEF", "abDEFlate"}) {
    const Completion completion =
        transcribe(stopping_at("DEF"), byte_ids(generated), FinishReason::length).completion();
    EXPECT_EQ(completion.text, "ab");
    EXPECT_EQ(completion.token_ids, byte_ids("abDEF"));
    EXPECT_EQ(completion.finish_reason, "stop");
  }
}

TEST(Transcript, HeldTextIsReleasedOnlyAtTheEnd) {
  EXPECT_EQ(transcribe(stopping_at("DEF"), byte_ids("abDE"), FinishReason::none).completion().text, "ab");
  EXPECT_EQ(transcribe(stopping_at("DEF"), byte_ids("abDE"), FinishReason::length).completion().text, "abDE");
  EXPECT_EQ(transcribe(stopping_at("DEF"), byte_ids("abDEF"), FinishReason::stop).completion().text, "abDE");
  EXPECT_EQ(transcribe({}, byte_ids("a\xf0\x9f"), FinishReason::none).completion().text, "a");
  EXPECT_EQ(transcribe({}, byte_ids("a\xf0\x9f"), FinishReason::length).completion().text.substr(0, 4), "a\uFFFD");
}

TEST(Transcript, CompletionKeepsItsFirstSpaceAndChatDoesNot) {
  EXPECT_EQ(transcribe({}, {space_hi_id}, FinishReason::length).completion().text, " Hi");
  EXPECT_EQ(transcribe({.prompt = Chat{}}, {space_hi_id}, FinishReason::length).completion().text, "Hi");
}

TEST(Transcript, FailureKeepsTheEnginesMessage) {
  Transcript transcript = transcribe({}, {'a'}, FinishReason::none);
  transcript.add({.finish = FinishReason::error, .error = "the logits are not finite"});
  EXPECT_TRUE(transcript.finished());
  EXPECT_EQ(transcript.error(), "the logits are not finite");
}

class Responding : public testing::Test {
 protected:
  static constexpr int32_t context = 8192;

  Responder responder(bool with_tokenizer, const GenerationConfig& defaults = {}) {
    const ScratchFolder folder;
    if (with_tokenizer) folder.write("tokenizer.json", byte_tokenizer_json());
    return {engine_, Prompter(folder.path()), defaults};
  }

  // Its tokens are the same each time.
  static Request request(std::optional<int32_t> max_tokens, int64_t seed = 1) {
    return {.prompt = Ids{1, 2, 3}, .options = {.max_tokens = max_tokens, .seed = seed}};
  }

  // Waits for the engine to fall idle, and says whether that was before any request could fill the context.
  bool engine_stops_early() {
    const auto is_busy = [](const EngineStatistics& now) { return now.num_running + now.num_waiting > 0; };
    while (is_busy(engine_.statistics())) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return engine_.statistics().num_generated_tokens < context - 3;
  }

  TinyModel model_{{.max_context = context, .num_layers = 1}};
  Engine engine_{model_.folder(),
                 {.device = "cpu",
                  .max_batch = 8,
                  .kv_tokens = 2 * context,
                  .threads = 1,
                  .random_weights = true,
                  .num_token_ids = 256}};
};

TEST_F(Responding, PiecesJoinToTheTextOfTheTokens) {
  const Responder text = responder(true);
  Answer answer = text.start(request(40));
  std::string joined;
  while (const auto piece = answer.next()) joined += *piece;
  const Completion& completion = answer.wait();
  EXPECT_EQ(completion.token_ids.size(), 40);
  EXPECT_EQ(completion.finish_reason, "length");
  EXPECT_EQ(joined, completion.text);
  Ids all = completion.prompt_token_ids;
  all.insert(all.end(), completion.token_ids.begin(), completion.token_ids.end());
  EXPECT_EQ("\1\2\3" + joined, text.prompter().tokenizer()->decode(all));
}

TEST_F(Responding, WithoutATokenizerIdsPrintAsNumbers) {
  const Responder numbers = responder(false);
  const Completion completion = numbers.start(request(2)).wait();
  EXPECT_EQ(completion.text, format_text("{} {}", completion.token_ids.at(0), completion.token_ids.at(1)));
  EXPECT_THAT(error_of([&] { numbers.start({.prompt = Ids{1}, .options = {.stop = {"a"}}}); }),
              HasSubstr("need a tokenizer"));
}

TEST_F(Responding, StopStringCancelsARequestThatNobodyReads) {
  const Responder text = responder(true);
  Ids tokens = text.start(request(40)).wait().token_ids;
  const auto ascii = std::find_if(tokens.begin(), tokens.end(), [](int32_t id) { return id < 128; });
  ASSERT_NE(ascii, tokens.end());
  tokens.erase(ascii + 1, tokens.end());
  Request endless = request({});
  endless.options.stop = {std::string(1, static_cast<char>(tokens.back()))};
  Answer answer = text.start(endless);
  EXPECT_TRUE(engine_stops_early());
  EXPECT_EQ(answer.wait().token_ids, tokens);
  EXPECT_EQ(answer.wait().finish_reason, "stop");
}

TEST_F(Responding, AnyEndTokenOfTheCheckpointStops) {
  const int32_t first = responder(false).start(request(1)).wait().token_ids.at(0);
  const Completion completion =
      responder(false, {.end_tokens = {TinyModel::vocab_size, 400, first}}).start(request(9)).wait();
  EXPECT_THAT(completion.token_ids, ElementsAre(first));
  EXPECT_EQ(completion.text, "");
}

TEST_F(Responding, CancellingOrDroppingEndsTheRequest) {
  std::optional<Answer> outlives_its_responder;
  {
    const Responder numbers = responder(false);
    numbers.start(request({}));
    Answer cancelled = numbers.start(request({}));
    ASSERT_TRUE(cancelled.next());
    cancelled.cancel();
    EXPECT_EQ(cancelled.wait().finish_reason, "");
    EXPECT_TRUE(engine_stops_early());
    outlives_its_responder = numbers.start(request({}));
  }
  EXPECT_EQ(outlives_its_responder->wait().finish_reason, "");
}

TEST_F(Responding, BadRequestLeavesTheOthersAsTheyWouldBeAlone) {
  const Responder numbers = responder(false);
  std::vector<Answer> answers;
  for (int64_t seed = 0; seed < 12; ++seed) {
    answers.push_back(numbers.start(request(8, seed)));
    EXPECT_THAT(error_of([&] { numbers.start({.prompt = Ids{1}, .options = {.stop_token_ids = {191222}}}); }),
                HasSubstr("191222"));
    EXPECT_THAT(error_of([&] { numbers.start({.prompt = Ids{TinyModel::vocab_size}}); }), HasSubstr("token id 500"));
  }
  for (int64_t seed = 0; seed < 12; ++seed) {
    EXPECT_EQ(answers[seed].wait().token_ids, numbers.start(request(8, seed)).wait().token_ids);
  }
}

}  // namespace
}  // namespace tessera::protocol
