// Each tensor is copied to the host, checked for its type and shape, and dealt out to the rows.
#include "api/batch_input.h"

#include <algorithm>
#include <map>
#include <span>
#include <string_view>

#include "base/format.h"
#include "checkpoint/safetensors.h"

namespace tessera {
namespace {

using Requests = std::vector<GenerationRequest>;

[[noreturn]] void refuse_shape(std::string_view name, const Tensor& tensor, std::string_view wanted) {
  fail("{} has the shape {}, but must be {}.", name, format_shape(tensor.shape()), wanted);
}

Tensor on_host(const Tensor& tensor, const Stream& stream) {
  if (tensor.memory() == Memory::pinned) stream.synchronize();  // a copy into it may be under way
  return tensor.memory() == Memory::device ? tensor.to(Memory::host, stream) : tensor;
}

std::vector<int32_t> integers_of(std::string_view name, const Tensor& tensor, const Stream& stream) {
  if (tensor.dtype() != DType::int32) fail("{} is {}, but must be int32.", name, name_of(tensor.dtype()));
  const Tensor host = on_host(tensor, stream);
  return {host.data<int32_t>(), host.data<int32_t>() + host.size()};
}

std::vector<float> floats_of(std::string_view name, const Tensor& tensor, const Stream& stream) {
  const DType dtype = tensor.dtype();
  if (dtype != DType::fp32 && dtype != DType::fp16 && dtype != DType::bf16) {
    fail("{} is {}, but must be fp32, fp16 or bf16.", name, name_of(dtype));
  }
  std::vector<float> values(tensor.size());
  convert(on_host(tensor, stream).data(), dtype, values.data(), DType::fp32, tensor.size());
  return values;
}

void refuse_twice(bool is_in_options, std::string_view name) {
  if (is_in_options) fail("{} is given both as a tensor and in the options. Leave one out.", name);
}

Requests read_prompts(const GenerationInput& input) {
  const Shape& shape = input.ids.shape();
  const bool is_packed = shape.size() == 1;
  if (input.ids.empty() || (!is_packed && shape.size() != 2)) {
    refuse_shape("ids", input.ids, "[batch, width] or, packed, [all the tokens], and not empty");
  }
  const std::vector<int32_t> ids = integers_of("ids", input.ids, input.stream);
  std::vector<int32_t> lengths;
  if (!input.lengths.empty()) {
    if (input.lengths.shape() != Shape{is_packed ? input.lengths.size() : shape[0]}) {
      refuse_shape("lengths", input.lengths, "[batch]");
    }
    lengths = integers_of("lengths", input.lengths, input.stream);
  } else if (is_packed) {
    fail("ids has one dimension, so it is packed, but lengths is empty. Give lengths, or ids of [batch, width].");
  } else {
    for (int64_t row = 0; row < shape[0]; ++row) {
      int64_t length = shape[1];
      while (length > 0 && ids[row * shape[1] + length - 1] == input.pad_id) --length;
      lengths.push_back(static_cast<int32_t>(length));
    }
  }
  if (input.options.size() != 1 && input.options.size() != lengths.size()) {
    fail("options has {} entries, but must have one, or one for each of the {} rows.", input.options.size(),
         lengths.size());
  }

  Requests requests;
  int64_t first = 0;
  for (const int32_t length : lengths) {
    const size_t row = requests.size();
    const int64_t room = is_packed ? std::ssize(ids) - first : shape[1];
    if (length < 1 || length > room) fail("row {} has {} tokens, but ids has room for 1 to {}.", row, length, room);
    GenerationRequest& request = requests.emplace_back(input.options[row % input.options.size()]);
    refuse_twice(!request.prompt.empty(), "the prompt");
    request.prompt.assign(ids.begin() + first, ids.begin() + first + length);
    first += is_packed ? length : shape[1];
  }
  if (first != std::ssize(ids)) fail("lengths adds up to {}, but the packed ids are {}.", first, ids.size());
  return requests;
}

void read_bias(const GenerationInput& input, int64_t vocab_size, Requests& requests) {
  const Tensor& tensor = input.embedding_bias;
  if (tensor.empty()) return;
  const bool is_shared = tensor.shape() == Shape{vocab_size};
  if (!is_shared && tensor.shape() != Shape{std::ssize(requests), vocab_size}) {
    refuse_shape("embedding_bias", tensor, format_text("[{0}] or [{1}, {0}]", vocab_size, requests.size()));
  }
  const std::vector<float> values = floats_of("embedding_bias", tensor, input.stream);
  for (int64_t row = 0; row < std::ssize(requests); ++row) {
    refuse_twice(!requests[row].embedding_bias.empty(), "embedding_bias");
    const auto first = values.begin() + (is_shared ? 0 : row * vocab_size);
    requests[row].embedding_bias.assign(first, first + vocab_size);
  }
}

// The values before the padding, which must run to the end.
std::span<const int32_t> unpadded(std::string_view name, std::span<const int32_t> values) {
  const auto end = std::ranges::find(values, -1);
  if (std::any_of(end, values.end(), [](int32_t value) { return value != -1; })) {
    fail("{} has a value after a -1, which may only pad the end of a row.", name);
  }
  return {values.begin(), end};
}

void read_words(std::string_view name, const Tensor& tensor, const Stream& stream,
                std::vector<std::vector<int32_t>> GenerationRequest::* words, Requests& requests) {
  if (tensor.empty()) return;
  const int64_t size = tensor.shape().empty() ? 0 : tensor.shape().back();
  const bool is_shared = tensor.shape() == Shape{2, size};
  if (!is_shared && tensor.shape() != Shape{std::ssize(requests), 2, size}) {
    refuse_shape(name, tensor, format_text("[2, n] or [{}, 2, n]", requests.size()));
  }
  const std::vector<int32_t> values = integers_of(name, tensor, stream);
  for (int64_t row = 0; row < std::ssize(requests); ++row) {
    const auto list = std::span(values).subspan(is_shared ? 0 : row * 2 * size, 2 * size);
    int32_t first = 0;
    for (const int32_t end : unpadded(name, list.subspan(size))) {
      if (end <= first || end > size) {
        fail("{} has a word that ends at {} after one that ends at {}. The ends must rise from 1 to at most {}.", name,
             end, first, size);
      }
      (requests[row].*words).emplace_back(list.begin() + first, list.begin() + end);
      first = end;
    }
  }
}

void read_tables(const GenerationInput& input, const ModelConfig& model, Requests& requests) {
  const Tensor& tensor = input.prompt_table;
  if (tensor.empty()) {
    if (!input.tasks.empty()) fail("tasks needs a prompt_table. Give one, or leave tasks out.");
    return;
  }
  if (tensor.shape().size() != 3 || tensor.shape()[2] != model.width) {
    refuse_shape("prompt_table", tensor, format_text("[tasks, virtual tokens, {}]", model.width));
  }
  std::vector<int32_t> tasks(requests.size());
  if (!input.tasks.empty()) {
    if (input.tasks.shape() != Shape{std::ssize(requests)}) refuse_shape("tasks", input.tasks, "[batch]");
    tasks = integers_of("tasks", input.tasks, input.stream);
  }
  std::map<int32_t, std::shared_ptr<const std::vector<float>>> tables;
  for (size_t row = 0; row < requests.size(); ++row) {
    refuse_twice(requests[row].prompt_table != nullptr, "prompt_table");
    if (std::ranges::max(requests[row].prompt) < model.vocab_size) continue;
    const int32_t task = tasks[row];
    if (task < 0 || task >= tensor.shape()[0]) {
      fail("row {} has the task {}, but prompt_table has tasks from 0 to {}.", row, task, tensor.shape()[0] - 1);
    }
    auto& table = tables[task];
    if (!table) table = std::make_shared<std::vector<float>>(floats_of("prompt_table", tensor[task], input.stream));
    requests[row].prompt_table = table;
  }
}

void read_drafts(const GenerationInput& input, int64_t vocab_size, Requests& requests) {
  const Shape& shape = input.draft_ids.shape();
  if (input.draft_ids.empty()) {
    if (!input.draft_logits.empty()) fail("draft_logits needs draft_ids. Give them, or leave it out.");
    return;
  }
  if (shape.size() != 2 || shape[0] != std::ssize(requests)) {
    refuse_shape("draft_ids", input.draft_ids, format_text("[{}, drafts]", requests.size()));
  }
  if (const Shape wanted{shape[0], shape[1], vocab_size};
      !input.draft_logits.empty() && input.draft_logits.shape() != wanted) {
    refuse_shape("draft_logits", input.draft_logits, format_shape(wanted));
  }
  const std::vector<int32_t> ids = integers_of("draft_ids", input.draft_ids, input.stream);
  for (int64_t row = 0; row < shape[0]; ++row) {
    GenerationRequest& request = requests[row];
    refuse_twice(!request.draft_tokens.empty() || !request.draft_logits.empty(), "draft_ids");
    const auto drafts = unpadded("draft_ids", std::span(ids).subspan(row * shape[1], shape[1]));
    request.draft_tokens.assign(drafts.begin(), drafts.end());
    if (drafts.empty()) {
      request.draft_acceptance_threshold.reset();  // it is meant for the other rows
    } else if (!input.draft_logits.empty()) {
      request.draft_logits =
          floats_of("draft_logits", input.draft_logits[row].slice(0, std::ssize(drafts)), input.stream);
    }
  }
}

void complete(GenerationRequest& request, const std::vector<int32_t>& end_tokens, const Engine& engine) {
  request.stop_tokens.insert(request.stop_tokens.end(), end_tokens.begin(), end_tokens.end());
  if (request.beam_width > 1 && request.num_choices == 1) request.num_choices = request.beam_width;
  if (request.logprobs > 0 || request.prompt_logprobs > 0) {
    fail("generate returns no alternatives. Set logprobs and prompt_logprobs to 0, or use Engine::submit.");
  }
  if (request.generation_logits && !request.max_tokens) {
    fail("generation_logits would need room for a whole context of them. Set max_tokens.");
  }
  engine.validate(request);
}

}  // namespace

Requests requests_of(const GenerationInput& input, const Engine& engine) {
  const ModelConfig& model = engine.config();
  if (input.end_id && (*input.end_id < -1 || *input.end_id >= model.vocab_size)) {
    fail("end_id is {}, but must be from 0 to {}, or -1 for none.", *input.end_id, model.vocab_size - 1);
  }
  std::vector<int32_t> end_tokens = input.end_id ? std::vector{*input.end_id} : engine.end_tokens();
  std::erase(end_tokens, -1);

  Requests requests = read_prompts(input);
  read_bias(input, model.vocab_size, requests);
  read_words("bad_words", input.bad_words, input.stream, &GenerationRequest::bad_words, requests);
  read_words("stop_words", input.stop_words, input.stream, &GenerationRequest::stop_sequences, requests);
  read_tables(input, model, requests);
  read_drafts(input, model.vocab_size, requests);
  for (size_t row = 0; row < requests.size(); ++row) {
    try {
      complete(requests[row], end_tokens, engine);
    } catch (const Error& error) {
      fail("row {}: {}", row, error.what());
    }
  }
  return requests;
}

}  // namespace tessera
