// Streamed text: the detokenizer and the stop-string matcher.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "text/detokenizer.h"
#include "text/stop_strings.h"
#include "text/tiny_tokenizers.h"

namespace tessera {
namespace {

using Ids = std::vector<int32_t>;
using Chunks = std::vector<std::string>;

constexpr int32_t hi = 260;
constexpr int32_t bos = 261;

// One chunk for each id, and one for the end.
Chunks stream(const Ids& ids, const Ids& prompt = {}, bool skip_special_tokens = true) {
  Detokenizer detokenizer(tiny_byte_fallback(), prompt, skip_special_tokens);
  Chunks chunks;
  for (const int32_t id : ids) chunks.push_back(detokenizer.push(id));
  chunks.push_back(detokenizer.finish());
  return chunks;
}

TEST(Detokenizer, SendsWholeCharactersAndKeepsSpaces) {
  EXPECT_EQ(stream(tiny_byte_fallback().encode("Hi Hi 🦙", true)),
            (Chunks{"", "Hi", " Hi", " ", "", "", "", "🦙", ""}));
}

TEST(Detokenizer, CompletionKeepsItsLeadingSpace) {
  EXPECT_EQ(stream({hi}, {bos, hi}), (Chunks{" Hi", ""}));
  EXPECT_EQ(stream({hi}, {hi, bos, bos, bos, bos}), (Chunks{" Hi", ""}));
  EXPECT_EQ(stream({hi}, {bos}), (Chunks{"Hi", ""}));
}

TEST(Detokenizer, CompletesACharacterThatThePromptBegan) {
  EXPECT_EQ(stream({0x99}, {hi, 0xF0, 0x9F, 0xA6}), (Chunks{"🦙", ""}));
  EXPECT_EQ(stream({hi}, {0xF0, 0x9F, 0xA6, 0x99}), (Chunks{" Hi", ""}));
}

TEST(Detokenizer, PrintsSpecialTokensOnlyWhenAsked) {
  EXPECT_EQ(stream({0xC3, bos, 0xA9}), (Chunks{"", "", "é", ""}));
  EXPECT_EQ(stream({bos, hi}, {}, false), (Chunks{"<s>", " Hi", ""}));
}

TEST(Detokenizer, IdWithoutATokenAddsNothing) { EXPECT_EQ(stream({-1, 262, hi}), (Chunks{"", "", "Hi", ""})); }

TEST(Detokenizer, BrokenBytesAreReplacedAndTheirNeighboursSurvive) {
  EXPECT_EQ(stream({'\n', 0xFF, 0xE2, 0x82, hi, 0xF0, 0x9F}), (Chunks{"\n", "�", "", "", "�� Hi", "", "", "��"}));
}

TEST(StopStrings, StopSpreadOverTokensNeverLeaks) {
  StopStrings stops({"DEFGHIJ"});
  for (const char* token : {"DEF", "G", "HI", "J", "more"}) EXPECT_EQ(stops.push(token), "");
  EXPECT_TRUE(stops.stopped());
  EXPECT_EQ(stops.finish(), "");
}

TEST(StopStrings, HeldTextIsReleasedOnAMismatchOrAtTheEnd) {
  StopStrings stops({"DEFGHIJ", "é!"});
  EXPECT_EQ(stops.push("ABCDEF"), "ABC");
  EXPECT_EQ(stops.push("xè"), "DEFxè");
  EXPECT_EQ(stops.push("é"), "");
  EXPECT_EQ(stops.finish(), "é");
  EXPECT_FALSE(stops.stopped());
}

TEST(StopStrings, RefusesAnEmptyStop) { EXPECT_THROW(StopStrings({"a", ""}), Error); }

// What may have been sent of `text`, and whether it holds a stop, by trying every position.
std::pair<std::string, bool> brute_force(const std::string& text, const Chunks& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      if (std::ranges::count(stops, text.substr(begin, end - begin)) > 0) return {text.substr(0, begin), true};
    }
  }
  for (size_t begin = 0; begin < text.size(); ++begin) {
    for (const std::string& stop : stops) {
      if (stop.starts_with(text.substr(begin))) return {text.substr(0, begin), false};
    }
  }
  return {text, false};
}

TEST(StopStrings, SendsExactlyWhatIsSafeAfterEveryChunk) {
  std::mt19937 random(1);
  const auto letters = [&](size_t count) {
    std::string text;
    while (text.size() < count) text += "aab"[random() % 3];
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    Chunks list(random() % 4);
    for (std::string& stop : list) stop = letters(1 + random() % 8);
    StopStrings stops(list);
    std::string text;
    std::string sent;
    for (int i = 0; i < 10; ++i) {
      const std::string chunk = letters(random() % 5);
      text += chunk;
      sent += stops.push(chunk);
      ASSERT_EQ(std::pair(sent, stops.stopped()), brute_force(text, list)) << "trial " << trial;
    }
    ASSERT_EQ(sent + stops.finish(), stops.stopped() ? sent : text);
  }
}

TEST(StopStrings, HoldsALongNearMatchWithoutRescanningIt) {
  constexpr size_t length = 1 << 20;
  const std::string near_match(length, 'a');
  StopStrings stops({near_match + "b"});
  size_t num_sent = 0;
  for (size_t i = 0; i < 3 * length; ++i) num_sent += stops.push("a").size();
  EXPECT_EQ(num_sent, 2 * length);
  EXPECT_EQ(stops.push("b"), "");
  EXPECT_TRUE(stops.stopped());
}

}  // namespace
}  // namespace tessera
