// Why a request got no answer, in the terms of OpenAI's error object.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "base/format.h"

namespace tessera::protocol {

struct Failure {
  std::string message;
  int status = 400;  // of HTTP
  std::string type = "invalid_request_error";
  std::string param;  // the field at fault, or empty
  std::string code;   // or empty
};

// An Error that says more than its message.
class RequestError : public Error {
 public:
  explicit RequestError(Failure failure) : Error(failure.message), failure_(std::move(failure)) {}

  const Failure& failure() const { return failure_; }

 private:
  Failure failure_;
};

inline Failure server_failure(std::string message) {
  return {.message = std::move(message), .status = 500, .type = "server_error"};
}

// Agents look for these words and this code, and then shorten their history.
inline Failure overflow_failure(int32_t max_context, std::string_view details, bool is_chat) {
  return {.message = format_text("this model's maximum context length is {} tokens: {}", max_context, details),
          .param = is_chat ? "messages" : "prompt",
          .code = "context_length_exceeded"};
}

// A plain Error is the request's fault, and any other exception the server's.
inline Failure failure_of(const std::exception& error) {
  if (const auto* typed = dynamic_cast<const RequestError*>(&error)) return typed->failure();
  if (dynamic_cast<const Error*>(&error) != nullptr) return {.message = error.what()};
  return server_failure(error.what());
}

template <class... Args>
[[noreturn]] void refuse(std::string_view param, fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw RequestError({.message = format_text(pattern, std::forward<Args>(arguments)...), .param = std::string(param)});
}

// Runs `work`, and blames the field `param` for a plain Error from it.
template <class Work>
auto blaming(std::string_view param, Work&& work) {
  try {
    return std::forward<Work>(work)();
  } catch (const RequestError&) {
    throw;
  } catch (const Error& error) {
    throw RequestError({.message = error.what(), .param = std::string(param)});
  }
}

}  // namespace tessera::protocol
