// From the engine's tokens to an answer's text: with scripted events, then with a tiny model.
#include <gmock/gmock.h>

#include <array>
#include <nlohmann/json.hpp>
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

const std::optional<Tokenizer>& tokenizer() {
  static const std::optional<Tokenizer> bytes = Tokenizer::parse(byte_tokenizer_json());
  return bytes;
}

// Its end token is '.'.
Transcript transcript_for(const Request& request, const ReplySyntax& syntax = {}) {
  return {request, {{.token_ids = {'a'}}}, tokenizer(), syntax, {'.'}};
}

// The last token carries `finish`.
Choice transcribe(const Request& request, const Ids& tokens, FinishReason finish, const ReplySyntax& syntax = {}) {
  Transcript transcript = transcript_for(request, syntax);
  for (const int32_t& token : tokens) {
    transcript.add(0, {.token = token, .finish = &token == &tokens.back() ? finish : FinishReason::none});
  }
  return transcript.completion().choices.front();
}

std::string text_of(const Request& request, std::string_view bytes, FinishReason finish) {
  return transcribe(request, byte_ids(bytes), finish).reply.content;
}

Request stopping_at(const std::string& stop) { return {.options = {.stop = {stop}}}; }

TEST(Transcript, EndTokenIsCountedButNotPrinted) {
  const Choice choice = transcribe({}, byte_ids("ab."), FinishReason::stop);
  EXPECT_EQ(choice.reply.content, "ab");
  EXPECT_EQ(choice.token_ids, byte_ids("ab."));
  EXPECT_EQ(choice.finish_reason, "stop");
  EXPECT_EQ(text_of({}, "{}", FinishReason::stop), "{}");  // a grammar's stop
}

TEST(Transcript, EndsAtTheTokenThatCompletesAStopString) {
  for (const char* generated : {"abDEF", "abDEFlate"}) {
    const Choice choice = transcribe(stopping_at("DEF"), byte_ids(generated), FinishReason::length);
    EXPECT_EQ(choice.reply.content, "ab");
    EXPECT_EQ(choice.token_ids, byte_ids("abDEF"));
    EXPECT_EQ(choice.finish_reason, "stop");
  }
}

TEST(Transcript, HeldTextIsReleasedOnlyAtTheEnd) {
  EXPECT_EQ(text_of(stopping_at("DEF"), "abDE", FinishReason::none), "ab");
  EXPECT_EQ(text_of(stopping_at("DEF"), "abDE", FinishReason::length), "abDE");
  EXPECT_EQ(text_of(stopping_at("DE."), "abDE.", FinishReason::stop), "abDE");
  EXPECT_EQ(text_of({}, "a\xf0\x9f", FinishReason::none), "a");
  EXPECT_EQ(text_of({}, "a\xf0\x9f", FinishReason::length).substr(0, 4), "a\uFFFD");
}

TEST(Transcript, CompletionKeepsItsFirstSpaceAndChatDoesNot) {
  EXPECT_EQ(transcribe({}, {space_hi_id}, FinishReason::length).reply.content, " Hi");
  EXPECT_EQ(transcribe({.prompts = {Chat{}}}, {space_hi_id}, FinishReason::length).reply.content, "Hi");
}

TEST(Transcript, ChatHeldToAFormatKeepsItsFirstSpace) {
  const Request request{.prompts = {Chat{}}, .format = OutputFormat{}};
  EXPECT_EQ(transcribe(request, {space_hi_id}, FinishReason::length).reply.content, " Hi");
}

TEST(Transcript, FailureOfOneChoiceEndsAllAndKeepsTheEnginesMessage) {
  Transcript transcript = transcript_for({.options = {.n = 2}});
  transcript.add(0, {.token = 'a'});
  transcript.add(1, {.finish = FinishReason::error, .error = "the logits are not finite"});
  EXPECT_TRUE(transcript.finished());
  EXPECT_EQ(transcript.error(), "the logits are not finite");
}

TEST(Transcript, MarkerThatIsASpecialTokenReachesTheParser) {
  Ids tokens = byte_ids(R"(f[ARGS]{"a": 1}g[ARGS]{}.)");
  tokens.insert(tokens.begin() + 15, tool_calls_id);
  tokens.insert(tokens.begin(), {bos_id, tool_calls_id});
  const Request chat{.prompts = {Chat{}}};
  const Choice both = transcribe(chat, tokens, FinishReason::stop, {.tool_format = ToolFormat::mistral_args});
  EXPECT_EQ(both.reply, (Reply{.tool_calls = {{"f", R"({"a": 1})"}, {"g", "{}"}}}));
  EXPECT_EQ(both.finish_reason, "tool_calls");
  const Choice one =
      transcribe(chat, tokens, FinishReason::none, {.tool_format = ToolFormat::mistral_args, .parallel_calls = false});
  EXPECT_EQ(one.reply.tool_calls.size(), 1);
  EXPECT_EQ(one.finish_reason, "tool_calls");
  EXPECT_EQ(transcribe(chat, tokens, FinishReason::stop).reply.content, R"(f[ARGS]{"a": 1}g[ARGS]{})");
}

// As OpenAI's clients put a stream together: texts and lists are joined, and lists with an index are merged by it.
void merge(Json& whole, const Json& part) {
  if (part.is_object()) {
    for (const auto& [key, value] : part.get_ref<const Json::object_t&>()) merge(whole[key], value);
  } else if (part.is_array()) {
    for (const Json& item : part) {
      merge(whole[item.contains("index") ? item["index"].get<size_t>() : whole.size()], item);
    }
  } else if (whole.is_string() && part.is_string()) {
    whole.get_ref<std::string&>() += part.get_ref<const std::string&>();
  } else if (!part.is_null()) {
    whole = part;
  }
}

// Both choices say `text`, and a reader takes chunks after every `stride` tokens.
void expect_chunks_to_join(const std::string& body, Route route, const std::string& text, const ReplySyntax& syntax) {
  const Request request = parse_request(body, "the request", route);
  for (size_t stride = 1; stride <= text.size(); ++stride) {
    Transcript transcript(request, {{.text = "hi", .token_ids = {bos_id, 'h', 'i'}}}, tokenizer(), syntax, {'.'});
    ResponseWriter writer(request, tokenizer());
    const TokenScores scores{.logprob = -2, .num_top = 1, .top = {{'x', -1}}};
    const auto prompt_scores = std::make_shared<const std::vector<TokenScores>>(2, scores);
    Json choices;
    Json last;
    for (size_t i = 1; i <= text.size(); ++i) {
      for (const size_t index : {1, 0}) {
        transcript.add(index, {.token = static_cast<unsigned char>(text[i - 1]),
                               .finish = i == text.size() ? FinishReason::stop : FinishReason::none,
                               .scores = scores,
                               .prompt_scores = request.options.echo ? prompt_scores : nullptr});
      }
      if (i % stride != 0 && i != text.size()) continue;
      for (const std::string& chunk : writer.chunks(transcript.completion(), "m")) {
        last = parse_json(chunk, "a chunk");
        merge(choices, last["choices"]);
      }
    }
    EXPECT_THAT(writer.chunks(transcript.completion(), "m"), ElementsAre());
    const Json whole = parse_json(writer.whole(transcript.completion(), "m"), "the response");
    EXPECT_EQ(last["choices"].dump() + last["usage"].dump() + last["id"].dump(),
              "[]" + whole["usage"].dump() + whole["id"].dump());
    for (Json& choice : choices) {
      if (route != Route::chat) continue;
      for (Json& call : choice["delta"]["tool_calls"]) call.erase("index");
      choice["message"] = choice["delta"];
      choice.erase("delta");
    }
    ASSERT_EQ(parse_sorted_json(choices.dump(), "").dump(), parse_sorted_json(whole["choices"].dump(), "").dump());
  }
}

TEST(Stream, ChunksJoinToTheWholeResponseHoweverSlowTheReader) {
  const std::string options =
      R"({"n": 2, "return_token_ids": true, "stream": true, "stream_options": {"include_usage": true}, )";
  expect_chunks_to_join(options + R"("prompt": "hi", "echo": true, "logprobs": 1, "stop": "yz"})", Route::completions,
                        "a🦙y b.", {});
  expect_chunks_to_join(
      options + R"("messages": [], "logprobs": true, "top_logprobs": 1})", Route::chat,
      R"(é</think>So<tool_call>{"name":"f","arguments":{"id":42}}</tool_call><tool_call>{"name":"g"}</tool_call>.)",
      {.reasoning = Reasoning::open, .tool_format = ToolFormat::hermes});
}

TEST(Stream, LongBacklogOfLogProbabilitiesComesInBoundedParts) {
  const Request request{.prompts = {Ids(1500, 'a')}, .options = {.logprobs = 0, .echo = true}};
  Transcript transcript(request, {{.token_ids = Ids(1500, 'a')}}, tokenizer(), {}, {});
  const auto prompt_scores = std::make_shared<const std::vector<TokenScores>>(1499);
  for (int i = 1; i <= 1000; ++i) {
    const FinishReason finish = i == 1000 ? FinishReason::length : FinishReason::none;
    transcript.add(0, {.token = 'b', .finish = finish, .scores = TokenScores{}, .prompt_scores = prompt_scores});
  }
  ResponseWriter writer(request, tokenizer());
  std::string parts;
  do {
    Json choice = parse_json(writer.chunks(transcript.completion(), "m").at(0), "a chunk")["choices"][0];
    const Json& offsets = choice["logprobs"]["text_offset"];
    parts += format_text("{}-{} {};", offsets.front().dump(), offsets.back().dump(), choice["finish_reason"].dump());
  } while (writer.is_behind());
  EXPECT_EQ(parts, R"(0-1023 null;1024-2047 null;2048-2499 "length";)");
}

const Choice& first(const Completion& completion) { return completion.choices.front(); }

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
    return {.prompts = {Ids{1, 2, 3}}, .options = {.max_tokens = max_tokens, .seed = seed}};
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
  EXPECT_EQ(first(completion).token_ids.size(), 40);
  EXPECT_EQ(first(completion).finish_reason, "length");
  EXPECT_EQ(joined, first(completion).reply.content);
  Ids all = completion.prompts.front();
  all.insert(all.end(), first(completion).token_ids.begin(), first(completion).token_ids.end());
  EXPECT_EQ("\1\2\3" + joined, text.prompter().tokenizer()->decode(all));
}

TEST_F(Responding, WithoutATokenizerIdsPrintAsNumbers) {
  const Responder numbers = responder(false);
  const Completion completion = numbers.start(request(2)).wait();
  EXPECT_EQ(first(completion).reply.content,
            format_text("{} {}", first(completion).token_ids.at(0), first(completion).token_ids.at(1)));
  EXPECT_THAT(error_of([&] { numbers.start({.prompts = {Ids{1}}, .options = {.stop = {"a"}}}); }),
              HasSubstr("need a tokenizer"));
}

TEST_F(Responding, StopStringCancelsARequestThatNobodyReads) {
  const Responder text = responder(true);
  Ids tokens = text.start(request(40)).wait().choices.front().token_ids;
  const auto ascii = std::find_if(tokens.begin(), tokens.end(), [](int32_t id) { return id < 128; });
  ASSERT_NE(ascii, tokens.end());
  tokens.erase(ascii + 1, tokens.end());
  Request endless = request({});
  endless.options.stop = {std::string(1, static_cast<char>(tokens.back()))};
  Answer answer = text.start(endless);
  EXPECT_TRUE(engine_stops_early());
  EXPECT_EQ(answer.wait().choices.front().token_ids, tokens);
  EXPECT_EQ(answer.wait().choices.front().finish_reason, "stop");
}

TEST_F(Responding, AnyEndTokenOfTheCheckpointStops) {
  const int32_t opener = responder(false).start(request(1)).wait().choices.front().token_ids.at(0);
  const Completion completion =
      responder(false, {.end_tokens = {TinyModel::vocab_size, 400, opener}}).start(request(9)).wait();
  EXPECT_THAT(first(completion).token_ids, ElementsAre(opener));
  EXPECT_EQ(first(completion).reply.content, "");
}

TEST_F(Responding, CancellingOrDroppingEndsTheRequest) {
  std::optional<Answer> outlives_its_responder;
  {
    const Responder numbers = responder(false);
    numbers.start(request({}));
    Answer cancelled = numbers.start(request({}));
    ASSERT_TRUE(cancelled.next());
    cancelled.cancel();
    EXPECT_EQ(cancelled.wait().choices.front().finish_reason, "");
    EXPECT_TRUE(engine_stops_early());
    outlives_its_responder = numbers.start(request({}));
  }
  EXPECT_EQ(outlives_its_responder->wait().choices.front().finish_reason, "");
}

TEST_F(Responding, ListenerIsToldOnceUntilTheChunksAreTaken) {
  const Responder numbers = responder(false);
  Request streamed = request(5);
  streamed.stream = true;
  streamed.options.n = 2;
  for (const bool stream : {true, false}) {
    streamed.stream = stream;
    int num_changes = 0;
    std::array<int, 2> num_tokens{};
    PreparedRequest prepared = numbers.prepare(streamed);
    EXPECT_EQ(prepared.num_sequences(), 2);
    Answer answer = numbers.submit(
        std::move(prepared),
        {.on_change = [&] { ++num_changes; }, .on_token = [&](bool is_first, auto) { ++num_tokens[is_first]; }});
    answer.wait();
    EXPECT_EQ(num_changes, stream ? 2 : 1);  // the first token, and the end
    EXPECT_THAT(num_tokens, ElementsAre(8, 2));
    const Chunks chunks = answer.take_chunks("m");
    EXPECT_EQ(chunks.objects.size(), 2);
    EXPECT_TRUE(chunks.finished && !chunks.failure);
  }
}

TEST_F(Responding, CancelledAnswerIsNoResponse) {
  const Responder numbers = responder(false);
  Request many = request({});
  many.prompts.push_back(many.prompts.front());
  many.options.n = 2;
  Answer answer = numbers.start(many);
  answer.cancel();
  EXPECT_EQ(answer.take_chunks("m").failure.value_or(Failure{}).status, 503);
  EXPECT_THAT(error_of([&] { answer.response("m"); }), HasSubstr("cancelled"));
  EXPECT_TRUE(engine_stops_early());
}

TEST_F(Responding, BadRequestLeavesTheOthersAsTheyWouldBeAlone) {
  const Responder numbers = responder(false);
  std::vector<Answer> answers;
  for (int64_t seed = 0; seed < 12; ++seed) {
    answers.push_back(numbers.start(request(8, seed)));
    EXPECT_THAT(error_of([&] { numbers.start({.prompts = {Ids{1}}, .options = {.stop_token_ids = {191222}}}); }),
                HasSubstr("191222"));
    EXPECT_THAT(error_of([&] { numbers.start({.prompts = {Ids{TinyModel::vocab_size}}}); }), HasSubstr("token id 500"));
  }
  for (int64_t seed = 0; seed < 12; ++seed) {
    EXPECT_EQ(answers[seed].wait().choices.front().token_ids,
              numbers.start(request(8, seed)).wait().choices.front().token_ids);
  }
}

}  // namespace
}  // namespace tessera::protocol
