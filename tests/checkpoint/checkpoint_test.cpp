// Safetensors files, whole and damaged, and generation_config.json.
#include "base/random.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/scratch_folder.h"

namespace tessera {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const std::string two_tensors =
    safetensors_file(R"({"__metadata__":{"format":"pt"},"b":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]},)"
                     R"("a":{"dtype":"U8","shape":[3],"data_offsets":[4,7]}} )",
                     "bbbbaaa");

std::string text_of(const StoredTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
}

std::string opening_error(const ScratchFolder& folder) {
  return error_of([&] { const Safetensors files(folder.path()); });
}

std::string file_error(const std::string& contents) {
  const ScratchFolder folder;
  folder.write("model.safetensors", contents);
  return opening_error(folder);
}

TEST(Safetensors, TensorsHaveTheirTypeShapeAndBytesEvenAfterRelease) {
  const ScratchFolder folder;
  folder.write("model.safetensors", two_tensors);
  const Safetensors files(folder.path());
  ASSERT_EQ(files.tensors().size(), 2);
  const StoredTensor& b = files.tensors().at("b");
  EXPECT_EQ(b.dtype, DType::bf16);
  EXPECT_THAT(b.shape, ElementsAre(1, 2));
  Safetensors::release(b.bytes);
  EXPECT_EQ(text_of(b), "bbbb");
  EXPECT_EQ(files.tensors().at("a").dtype, std::nullopt);
  EXPECT_EQ(text_of(files.tensors().at("a")), "aaa");
}

TEST(Safetensors, TruncationAtAnyByteNamesTheFileAndTheCure) {
  for (size_t size = 0; size < two_tensors.size(); ++size) {
    const std::string message = file_error(two_tensors.substr(0, size));
    EXPECT_THAT(message, HasSubstr("model.safetensors")) << size;
    EXPECT_THAT(message, HasSubstr("Download it again")) << size;
  }
}

TEST(Safetensors, EachFaultInAHeaderIsExplained) {
  const std::pair<std::string, const char*> cases[] = {
      {"{", "not valid JSON"},
      {"[]", "not a JSON object"},
      {std::string(1000, '['), "nested"},
      {R"({"t":3})", R"("t" has no dtype)"},
      {R"({"t":{"dtype":"F32","shape":[-2],"data_offsets":[0,8]}})", "no valid shape"},
      {R"({"t":{"dtype":"F32","shape":[2.0],"data_offsets":[0,8]}})", "no valid shape"},
      {R"({"t":{"dtype":"F32","shape":[2],"data_offsets":[8,0]}})", "no valid data_offsets"},
      {R"({"t":{"dtype":"F32","shape":[2],"data_offsets":[8]}})", "no valid data_offsets"},
      {R"({"t":{"dtype":"U8","shape":[2],"data_offsets":[0,18446744073709551615]}})", "no valid data_offsets"},
      {R"({"t":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})", "does not match"},
      // In 64 bits, this shape wraps around to 8 bytes.
      {R"({"t":{"dtype":"F32","shape":[6,768614336404564651],"data_offsets":[0,8]}})", "does not match"},
      {R"({"t":{"dtype":"F32","shape":[4],"data_offsets":[0,16]}})", "describes 8 bytes more"},
      {R"({"t":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}})", "gap"},
      {R"({"t":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})", "follow its last tensor"},
      {R"({"s":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"t\n":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}})",
       R"("t\n" overlaps)"},
  };
  for (const auto& [header, expected] : cases) {
    EXPECT_THAT(file_error(safetensors_file(header, "12345678")), HasSubstr(expected)) << header;
  }
}

TEST(Safetensors, RandomDamageIsRefusedOrLeavesTensorsWithinTheFile) {
  const ScratchFolder folder;
  for (uint32_t trial = 0; trial < 1000; ++trial) {
    std::string damaged = two_tensors;
    damaged[random_bits(1, trial, 0) % damaged.size()] = "0179-,:\"[]{}\xff"[random_bits(1, trial, 1) % 13];
    folder.write("model.safetensors", damaged);
    error_of([&] {
      const Safetensors files(folder.path());
      for (const auto& [name, tensor] : files.tensors()) EXPECT_THAT(damaged, HasSubstr(text_of(tensor)));
    });
  }
}

TEST(Safetensors, FilesOfOtherKindsAreRecognised) {
  EXPECT_THAT(file_error("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(file_error("<!DOCTYPE html><html>"), HasSubstr("does not begin with a safetensors header"));
  EXPECT_THAT(opening_error(ScratchFolder()), HasSubstr("has neither model.safetensors nor"));
  for (const char* name : {"pytorch_model.bin", "q4.gguf", "model-00001-of-00002.safetensors"}) {
    const ScratchFolder folder;
    folder.write(name, "");
    EXPECT_THAT(opening_error(folder), HasSubstr(std::string("has ") + name));
  }
}

TEST(Safetensors, ShardsAreJoinedAndABadIndexIsExplained) {
  const ScratchFolder folder;
  folder.write("1", two_tensors);
  folder.write("copy", two_tensors);
  folder.write("2", safetensors_file(R"({"c":{"dtype":"F16","shape":[],"data_offsets":[0,2]}})", "cc"));
  folder.write(shard_index_file, "\xEF\xBB\xBF{\"weight_map\":\r\n\r\n{\"a\":\"1\",\"b\":\"1\",\"c\":\"2\"}}\r\n");
  EXPECT_EQ(Safetensors(folder.path()).tensors().size(), 3);

  const std::pair<const char*, const char*> cases[] = {
      {R"({"weight_map":{"a":"3"}})", R"("3", which is missing)"},
      {R"({"weight_map":{"a":"../1"}})", "not a file within its folder"},
      {R"({"weight_map":{"a":"x/../../1"}})", "not a file within its folder"},
      {R"({"weight_map":{"a":"/1"}})", "not a file within its folder"},
      {R"({"weight_map":{"a":""}})", "not a file within its folder"},
      {R"({"weight_map":{"a":"."}})", "is not a file"},
      {R"({"weight_map":{"a":1}})", R"(names no file for "a")"},
      {R"({"weight_map":{"a":"1","b":"copy"}})", "so does another shard"},
      {"[]", "no weight_map"},
      {"{", "not valid JSON"},
  };
  for (const auto& [index, expected] : cases) {
    folder.write(shard_index_file, index);
    EXPECT_THAT(opening_error(folder), HasSubstr(expected)) << index;
  }
}

GenerationConfig generation_config(const char* own_file, const char* model_file = R"({"eos_token_id":128001})") {
  const ScratchFolder folder;
  folder.write("config.json", model_file);
  if (own_file != nullptr) folder.write("generation_config.json", own_file);
  return read_generation_config(folder.path());
}

TEST(GenerationConfig, EveryEndTokenCounts) {
  EXPECT_THAT(generation_config(R"({"eos_token_id":[128001,128009]})").end_tokens, ElementsAre(128001, 128009));
  EXPECT_THAT(generation_config(R"({"eos_token_id":0})").end_tokens, ElementsAre(0));
  EXPECT_THAT(generation_config(R"({"eos_token_id":null})").end_tokens, ElementsAre(128001));
  EXPECT_THAT(generation_config(nullptr).end_tokens, ElementsAre(128001));
  EXPECT_THAT(generation_config(nullptr, R"({"eos_token_id":-1})").end_tokens, ElementsAre());
}

TEST(GenerationConfig, SamplingDefaultsAreReadAndTheRestListed) {
  const GenerationConfig config = generation_config(
      R"({"do_sample":true,"temperature":0.7,"top_k":20,"top_p":0.8,"repetition_penalty":1.1,"typical_p":1.0,)"
      R"("suppress_tokens":[],"bad_words_ids":[[3]],"pad_token_id":0})");
  EXPECT_EQ(config.do_sample, true);
  EXPECT_EQ(config.temperature, 0.7f);
  EXPECT_EQ(config.top_k, 20);
  EXPECT_EQ(config.top_p, 0.8f);
  EXPECT_EQ(config.repetition_penalty, 1.1f);
  EXPECT_THAT(config.bad_words, ElementsAre(ElementsAre(3)));
  EXPECT_THAT(config.unapplied, ElementsAre());
  EXPECT_THAT(generation_config(R"({"do_sample":true,"num_beams":4})").unapplied, ElementsAre("num_beams = 4"));
  EXPECT_EQ(generation_config("{}").temperature, std::nullopt);
}

TEST(GenerationConfig, RarerSettingsOfTransformersAreListedToo) {
  for (const char* key : {"top_h", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "guidance_scale",
                          "dola_layers", "token_healing", "watermarking_config", "num_return_sequences", "max_time",
                          "exponential_decay_length_penalty", "force_words_ids"}) {
    const std::string file = std::string("{\"") + key + "\": 2}";
    EXPECT_THAT(generation_config(file.c_str()).unapplied, ElementsAre(std::string(key) + " = 2"));
  }
}

TEST(GenerationConfig, WrongValuesAreRefusedByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"eos_token_id":"</s>"})", "eos_token_id"},
      {R"({"eos_token_id":[1,4294967297]})", "eos_token_id"},
      {R"({"top_p":1.5})", "top_p = 1.5"},
      {R"({"temperature":-1})", "temperature = -1"},
      {R"({"bad_words_ids":[3]})", "bad_words_ids"},
      {R"({"early_stopping":"soon"})", "early_stopping"},
      {R"({"do_sample":"yes"})", "do_sample"},
      {"[]", "generation_config.json"},
  };
  for (const auto& each : cases) EXPECT_THAT(error_of([&] { generation_config(each.first); }), HasSubstr(each.second));
}

}  // namespace
}  // namespace tessera
