// The tokenizer's promises that no oracle states: errors, limits, threads, and long input.
#include "text/tokenizer.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <thread>

#include "base/format.h"
#include "text/tiny_tokenizers.h"

namespace tessera {
namespace {

using Ids = std::vector<int32_t>;

template <class Action>
testing::AssertionResult fails_with(std::string_view words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "there was no error";
}

std::string repeated(std::string_view text, size_t count) {
  std::string out;
  for (size_t i = 0; i < count; ++i) out += text;
  return out;
}

// a is 0, a space 1, aa 2 and two spaces 3. Anything else is 4.
Tokenizer with_sections(const std::string& sections) {
  return Tokenizer::parse("{" + sections + R"(, "model": {"type": "BPE", "unk_token": "?",
      "vocab": {"a": 0, " ": 1, "aa": 2, "  ": 3, "?": 4}, "merges": [["a", "a"], [" ", " "]]}})");
}

Tokenizer splitting_on(const std::string& regex) {
  return with_sections(R"("pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" + regex +
                       "\"}}");
}

TEST(Tokenizer, FramesATextOnlyWhenAsked) {
  const Tokenizer tokenizer = tiny_byte_fallback();
  const int32_t bos = *tokenizer.id_of("<s>");
  const int32_t hi = *tokenizer.id_of("▁Hi");
  EXPECT_EQ(tokenizer.encode("Hi", true), (Ids{bos, hi}));
  EXPECT_EQ(tokenizer.encode("Hi", false), (Ids{hi}));
  EXPECT_EQ(tokenizer.encode("<s>Hi", false), (Ids{bos, hi}));
  EXPECT_EQ(tokenizer.encode("", true), (Ids{bos}));
}

TEST(Tokenizer, LooksUpTokensBothWays) {
  const Tokenizer tokenizer = Tokenizer::parse(R"({"added_tokens": [{"id": 2, "content": "<s>", "special": true}],
      "model": {"type": "BPE", "vocab": {"a": 0, "b": 7}, "merges": []}})");
  EXPECT_EQ(tokenizer.num_ids(), 8);
  EXPECT_EQ(tokenizer.id_of("b"), 7);
  EXPECT_EQ(tokenizer.id_of("c"), std::nullopt);
  EXPECT_EQ(tokenizer.token_of(2), "<s>");
  EXPECT_TRUE(tokenizer.is_special(2));
  EXPECT_FALSE(tokenizer.is_special(7));
  for (const int32_t id : {-1, 5, 8}) EXPECT_EQ(tokenizer.token_of(id), std::nullopt);
}

TEST(Tokenizer, AddedTokenNeverTakesAnotherTokensId) {
  const Tokenizer tokenizer = Tokenizer::parse(R"({"added_tokens": [{"content": "<s>"}, {"content": "b"}],
      "model": {"type": "BPE", "vocab": {"a": 0, "b": 2}, "merges": []}})");
  EXPECT_EQ(tokenizer.encode("ab<s>", false), (Ids{0, 2, 3}));
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer = tiny_byte_fallback();
  for (const char* bad : {"\x80", "\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80",
                          "\xF5\x80\x80\x80", "\xE2\x82", "\xE2\x82z"}) {
    EXPECT_TRUE(fails_with("not valid UTF-8 at byte 2", [&] { tokenizer.encode(std::string("Hi") + bad, false); }));
  }
}

TEST(Tokenizer, RefusesTextPastItsLimit) {
  const std::string text = repeated(std::string(1'000'000, 'a'), 64) + "a";
  EXPECT_TRUE(fails_with("at most 64000000", [&] { tiny_byte_fallback().encode(text, false); }));
}

TEST(Tokenizer, RefusesAStripWhoseCountsWouldOnlyRoundOrWrapToSupportedOnes) {
  const auto strip = [](std::string_view start, std::string_view stop) {
    with_sections(format_text(R"("decoder": {{"type": "Sequence", "decoders": [{{"type": "Fuse"}},
        {{"type": "Strip", "content": " ", "start": {}, "stop": {}}}]}})",
                              start, stop));
  };
  EXPECT_NO_THROW(strip("1", "0"));
  for (const char* count : {"1e39", "0.5", "4294967296", "4294967297", "false"}) {
    EXPECT_TRUE(fails_with("a Strip", [&] { strip(count, "0"); })) << count;
    EXPECT_TRUE(fails_with("a Strip", [&] { strip("1", count); })) << count;
  }
}

TEST(Tokenizer, RefusesStepsThatMultiplyATextWithoutBound) {
  const char* doubling = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"})";
  const std::array<const char*, 3> cases[] = {
      {"normalizer", "normalizers", doubling},
      {"decoder", "decoders", doubling},
      {"pre_tokenizer", "pretokenizers", R"({"type": "ByteLevel"})"},
      {"pre_tokenizer", "pretokenizers", R"({"type": "Metaspace", "replacement": "  "})"}};
  for (const auto& [section, list, step] : cases) {
    const std::string sequence = format_text(R"("{}": {{"type": "Sequence", "{}": [{}{}]}})", section, list,
                                             repeated(std::string(step) + ",", 40), step);
    EXPECT_TRUE(fails_with("times as long", [&] { with_sections(sequence); })) << section << step;
  }
}

TEST(Tokenizer, NamesWhatItDoesNotSupport) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]})", "normalizer: Precompiled"},
      {R"("pre_tokenizer": {"type": "UnicodeScripts"})", "pre_tokenizer: UnicodeScripts"},
      {R"("pre_tokenizer": {"type": "Punctuation", "behavior": "Odd"})", "behavior Odd"},
      {R"("pre_tokenizer": {"type": "Metaspace", "replacement": "_", "prepend_scheme": "last"})", "scheme last"},
      {R"("post_processor": {"type": "BertProcessing"})", "post_processor: BertProcessing"},
      {R"("post_processor": {"type": "TemplateProcessing", "single": []})", "exactly once"},
      {R"("decoder": {"type": "WordPiece"})", "decoder: WordPiece"},
      {R"("decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0})", "decoder: a Strip"},
      {R"("decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "Replace"}]})", "Replace after"},
      {R"("normalizer": {"type": "Prepend"})", "normalizer is malformed"},
      {R"("added_tokens": [7])", "added_tokens is malformed"},
      {R"("post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [9]}},
          "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}]})",
       "the id 9"},
  };
  for (const auto& item : cases) EXPECT_TRUE(fails_with(item.second, [&] { with_sections(item.first); })) << item.first;
}

TEST(Tokenizer, NamesWhatIsWrongWithAModel) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("type": "Unigram")", "Unigram is not supported"},
      {R"("merges": [], "dropout": 0.1)", "dropout"},
      {R"("merges": [], "end_of_word_suffix": "</w>")", "end_of_word_suffix"},
      {R"("merges": [], "vocab": [])", "wrong type"},
      {R"("merges": [], "vocab": {"a": -1})", "token id"},
      {R"("merges": [], "vocab": {"a": 4000000000})", "token id"},
      {R"("merges": [], "vocab": {"a": 0, "b": 0})", "the id 0 or its token appears twice"},
      {R"("merges": [], "vocab": {"a": 0, "a": 1})", "the id 1 or its token appears twice"},
      {R"("merges": [], "vocab": {"a": 0}, "unk_token": "<unk>")", "\"<unk>\""},
      {R"("merges": ["a a"], "vocab": {"a": 0})", "\"aa\""},
      {R"("merges": [["a", "a"], ["a"]])", "merge 2 is not two tokens"},
      {R"("merges": [["a", ["a"]]])", "merge 1 is not two tokens"},
      {R"("merges": [], "vocab": {"a": {}})", "token id"},
      {R"("merges": ["a a a"], "vocab": {"a": 0})", "not two tokens"},
      {R"("merges": [], "vocab": {"a)", "not valid JSON"},
  };
  for (const auto& item : cases) {
    EXPECT_TRUE(fails_with(item.second, [&] { Tokenizer::parse(format_text(R"({{"model": {{{}}}}})", item.first)); }))
        << item.first;
  }
}

TEST(Tokenizer, RefusesARegularExpressionThatItCannotTranslateExactly) {
  const std::pair<const char*, const char*> cases[] = {
      {"[a-z&&b]", "&&"},       {"[a[^b]]", "negated class"}, {"[[:alpha:]]", "POSIX"},
      {R"(\\h)", R"(uses \h)"}, {R"(\\xe9)", R"(uses \x)"},   {"(?m:.)", "a group"},
      {"a(?i)b|c", "a group"},  {"[a", "ends too early"},     {"(a", "does not compile"},
  };
  for (const auto& item : cases) EXPECT_TRUE(fails_with(item.second, [&] { splitting_on(item.first); })) << item.first;
}

// Quadratic work on these inputs would outlast the suite's time limit.
TEST(Tokenizer, EncodesAMegabyteOfOneCharacter) {
  constexpr size_t size = 1 << 20;
  for (const char* regex : {R"( ?\\p{L}+|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)", "(?:a|b| )+"}) {
    const Tokenizer tokenizer = splitting_on(regex);
    EXPECT_TRUE(tokenizer.encode(std::string(size, 'a'), false) == Ids(size / 2, 2));
    EXPECT_TRUE(tokenizer.encode(std::string(size, ' '), false) == Ids(size / 2, 3));
  }
  const Tokenizer stripping = with_sections(R"("added_tokens": [{"content": " ", "lstrip": true, "rstrip": true}])");
  EXPECT_EQ(stripping.encode(std::string(size, ' '), false).size(), size);
}

TEST(Tokenizer, NormalizesAMegabyteOfMisorderedMarks) {
  constexpr size_t count = 1 << 19;
  const Tokenizer tokenizer = Tokenizer::parse(R"({"normalizer": {"type": "NFC"},
      "model": {"vocab": {"\u0323": 0, "\u0301": 1}, "merges": []}})");
  Ids ordered(count, 0);
  ordered.resize(2 * count, 1);
  EXPECT_TRUE(tokenizer.encode(repeated("\u0301", count) + repeated("\u0323", count), false) == ordered);
}

TEST(Tokenizer, NoTokenCoversMoreThanTheBound) {
  const Tokenizer shrinking = Tokenizer::parse(R"({"normalizer": {"type": "NFKC"},
      "model": {"vocab": {"a": 0, "aaaaaa": 1}, "merges": [], "ignore_merges": true}})");
  const std::string bold = repeated("𝐚", 6);
  ASSERT_EQ(shrinking.encode(bold, false), Ids{1});
  EXPECT_EQ(shrinking.max_token_bytes(), bold.size());
  EXPECT_EQ(with_sections(R"("added_tokens": [{"content": "<a long token>"}])").max_token_bytes(), 14);
}

TEST(Tokenizer, ThreadsShareOne) {
  const Tokenizer tokenizer = tiny_byte_fallback();
  std::vector<std::jthread> threads;
  for (size_t count = 1; count <= 4; ++count) {
    threads.emplace_back([&, text = repeated("Hi 🦙 ", count * 20)] {
      for (int i = 0; i < 200; ++i) ASSERT_EQ(tokenizer.decode(tokenizer.encode(text, true)), text);
    });
  }
}

class TokenizerFolder : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }
  void write(const char* name, std::string_view text) const { std::ofstream(folder / name, std::ios::binary) << text; }

  const std::filesystem::path folder = testing::TempDir() + format_text("tessera-tokenizer-{}", getpid());
};

TEST_F(TokenizerFolder, ByteOrderMarksAndCrlfChangeNothing) {
  write("tokenizer.json", "\xEF\xBB\xBF{\"model\":\r\n\r\n{\"vocab\": {\"a\": 0}, \"merges\": []}}\r\n");
  write("tokenizer_config.json", "\xEF\xBB\xBF{\r\n\"eos_token\": \"</s>\"}\r\n\r\n");
  EXPECT_EQ(Tokenizer::load(folder).encode("a</s>", true), (Ids{0, 1}));
}

TEST_F(TokenizerFolder, ErrorsNameTheFile) {
  const auto load = [&] { Tokenizer::load(folder); };
  EXPECT_TRUE(fails_with("has no tokenizer.json", load));
  write("tokenizer.json", std::string(100'000, '['));
  EXPECT_TRUE(fails_with("tokenizer.json is damaged: it is nested", load));
  write("tokenizer.json", "[]");
  EXPECT_TRUE(fails_with("tokenizer.json: model is malformed", load));
  write("tokenizer.json", R"({"model": {"vocab": {"a": 0}, "merges": []}})");
  write("tokenizer_config.json", "7");
  EXPECT_TRUE(fails_with("tokenizer_config.json must hold a JSON object", load));
  write("tokenizer_config.json", R"({"eos_token": 7})");
  EXPECT_TRUE(fails_with("tokenizer_config.json: the token list is malformed", load));
  write("tokenizer_config.json", R"({"split_special_tokens": true})");
  EXPECT_TRUE(fails_with("split_special_tokens is not supported", load));
}

}  // namespace
}  // namespace tessera
