// Hands an answer's JSON to Python, with what JSON cannot say: log-probabilities by token id, and logits.
#include "answer.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "text/detokenizer.h"

namespace tessera::python {

std::string Answer::response() {
  const WithoutGil unlocked;
  return answer_.response(reading_.model_name);
}

nb::tuple Answer::take_chunks() {
  const protocol::Chunks chunks = answer_.take_chunks(reading_.model_name);
  return nb::make_tuple(chunks.objects, chunks.finished, chunks.failure ? error_of(*chunks.failure) : nb::none());
}

std::vector<int32_t> Answer::prompt_token_ids() const {
  std::vector<int32_t> ids;
  answer_.inspect([&](const protocol::Completion& completion) { ids = completion.prompts.front(); });
  return ids;
}

nb::object Answer::logprobs(size_t choice, size_t first, size_t count) const {
  if (!reading_.num_logprobs) return nb::none();
  // They are copied, since making a Python object may run any code, and the answer is locked meanwhile.
  std::vector<protocol::TokenReport> reports;
  answer_.inspect([&](const protocol::Completion& completion) {
    for (size_t i = first; i < first + count; ++i) reports.push_back(completion.choices.at(choice).logprobs.at(i));
  });
  return scores_of(reports, *reading_.num_logprobs);
}

nb::object Answer::prompt_logprobs() {
  if (!reading_.num_prompt_logprobs) return nb::none();
  return scores_of(answer_.wait().choices.front().prompt_logprobs, *reading_.num_prompt_logprobs);
}

// For each token, itself and then the likeliest. One that is both appears twice, the second time with its rank.
nb::list Answer::scores_of(std::span<const protocol::TokenReport> reports, size_t num_top) const {
  nb::list all;
  for (const protocol::TokenReport& report : reports) {
    nb::list scores;
    const auto add = [&](int32_t id, float logprob, const nb::object& rank) {
      const std::string bytes =
          reading_.tokenizer ? Detokenizer::bytes_of(*reading_.tokenizer, id) : std::to_string(id);
      scores.append(nb::make_tuple(id, logprob, rank, text_of(bytes)));
    };
    if (report.logprob) add(report.id, *report.logprob, nb::none());
    for (size_t i = 0; i < std::min(num_top, report.top.size()); ++i) {
      add(report.top[i].token, report.top[i].logprob, nb::int_(i + 1));
    }
    all.append(scores);
  }
  return all;
}

// The array keeps this answer alive. It is writable, as DLPack's older readers demand: nothing else reads it now.
nb::object Answer::view_of(std::span<const float> logits) {
  const size_t num_rows = logits.size() / reading_.vocab_size;
  return nb::ndarray<nb::numpy, float>(const_cast<float*>(logits.data()), {num_rows, reading_.vocab_size},
                                       nb::find(this))
      .cast();
}

void Answer::bind(nb::module_& module) {
  nb::class_<Answer>(module, "Answer")
      .def("response", &Answer::response)
      .def("take_chunks", &Answer::take_chunks)
      .def("prompt_token_ids", &Answer::prompt_token_ids)
      .def("logprobs", &Answer::logprobs)
      .def("prompt_logprobs", &Answer::prompt_logprobs)
      .def("logits",
           [](Answer& self, size_t choice) { return self.view_of(self.answer_.wait().choices.at(choice).logits); })
      .def("prompt_logits",
           [](Answer& self) {
             const auto& logits = self.answer_.wait().choices.front().prompt_logits;
             return logits ? self.view_of(*logits) : nb::none();
           })
      .def("cancel", [](Answer& self) { self.answer_.cancel(); });
}

}  // namespace tessera::python
