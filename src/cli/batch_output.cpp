#include "cli/batch_output.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/format.h"
#include "base/json.h"

namespace tessera::cli {
namespace {

// A response repeats its prompt as token ids, so it can be several times as long as its request.
constexpr size_t max_response_bytes = 16 * protocol::max_request_bytes;

// Null for text that is not JSON.
Json json_or_null(std::string_view text) {
  try {
    return parse_json(text, "a line");
  } catch (const Error&) {
    return nullptr;
  }
}

bool is_response(const Json& value) { return value.contains("error") || value.contains("choices"); }

// A killed batch leaves the start of a response, which is JSON only if nothing but its line feed is missing.
bool could_start_response(std::string_view text) {
  const Json value = json_or_null(text);
  return text.starts_with('{') && (value.is_null() || is_response(value));
}

bool has_prompt(const Json& object, const protocol::Prompt& prompt) {
  return object.contains("prompt_token_ids") && object["prompt_token_ids"] == Json(prompt.token_ids);
}

// Chats are not compared by their tokens, since a template may print the date.
bool answers(const Json& response, const Line& line, const protocol::Prompter& prompter) {
  const Json custom_id = response.value("custom_id", Json());
  if (response.contains("error")) {
    const Json request = json_or_null(line.text);
    return custom_id.is_null() || (request.contains("custom_id") && request["custom_id"] == custom_id);
  }
  try {
    const protocol::Request request = line.request();
    if (custom_id != (request.custom_id ? *request.custom_id : Json())) return false;
    if (request.chat() != nullptr) return response.value("object", Json()) == "chat.completion";
    const std::vector<protocol::Prompt> prompts = prompter.prepare_each(request);
    if (prompts.size() == 1) return has_prompt(response, prompts.front());
    const Json& choices = response["choices"];
    if (!choices.is_array() || choices.size() != prompts.size() * request.options.n) return false;
    for (size_t i = 0; i < prompts.size(); ++i) {
      if (!has_prompt(choices[i * request.options.n], prompts[i])) return false;
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

[[noreturn]] void refuse(const File& output, const Line& line, std::string_view reason) {
  fail(
      "cannot resume {}: its line {} {}. Resume with the requests and model that wrote it, or choose another --output.",
      output.name(), line.number, reason);
}

}  // namespace

void check_distinct(const File& input, const File& output) {
  const struct stat from = input.status();
  const struct stat to = output.status();
  if (S_ISREG(to.st_mode) && from.st_dev == to.st_dev && from.st_ino == to.st_ino) {
    fail("{} is also the file of requests. Send the responses to another file.", output.name());
  }
}

void claim_output(const File& output, bool resume) {
  if (!S_ISREG(output.status().st_mode)) {
    if (resume) fail("cannot resume {}, which is not a regular file", output.name());
    return;
  }
  // Other failures come from file systems without locks, which are still worth writing to.
  if (flock(output.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another batch is writing to {}. Wait for it to end, or choose another --output.", output.name());
  }
  if (!resume && output.status().st_size > 0) {
    fail("{} already exists. Add --resume to go on after its last line, or remove it to start again.", output.name());
  }
}

Tally skip_answered(const File& output, LineReader& requests, const protocol::Prompter& prompter) {
  const File written(output.name(), O_RDONLY);
  LineReader responses(written, max_response_bytes);
  Tally tally;
  while (const std::optional<Line> line = responses.next_nonblank()) {
    if (!line->ended) {
      if (!could_start_response(line->text)) refuse(output, *line, "is not a response");
      if (ftruncate(output.descriptor(), line->start_byte) != 0) output.fail_to("shorten");
      break;
    }
    const Json response = json_or_null(line->text);
    if (!is_response(response)) refuse(output, *line, "is not a response");
    const std::optional<Line> request = requests.next_nonblank();
    if (!request) refuse(output, *line, "comes after the answer to the last request");
    if (!answers(response, *request, prompter)) {
      refuse(output, *line, format_text("does not answer line {} of the requests", request->number));
    }
    if (response.contains("error")) {
      tally.add_error(request->number, "it failed in an earlier run");
    } else {
      tally.add_success();
    }
  }
  return tally;
}

}  // namespace tessera::cli
