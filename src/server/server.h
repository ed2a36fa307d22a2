// Serves a model over HTTP, with OpenAI's API, from before it is loaded until the process ends.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/http.h"

namespace tessera {
class Engine;
namespace protocol {
class Responder;
}
}  // namespace tessera

namespace tessera::server {

struct Options {
  HttpOptions http;
  std::string model_name;
  std::optional<std::string> api_key;
  std::vector<std::string> allowed_origins;  // for CORS; "*" is any
  int32_t max_queue = 1024;                  // open sequences beyond the engine's batch
  Clock::duration drain_timeout = std::chrono::seconds(30);
  Clock::duration stall_timeout = std::chrono::seconds(60);
};

struct Model {
  const Engine& engine;
  const protocol::Responder& responder;
};

// Prints one line, which may quote a client. Any thread may call it.
using Log = std::function<void(std::string_view line)>;

// Opens the port, or throws an Error, and then calls `load` on another thread. Ends the process with status 0 after a
// signal, and with status 1 if loading or the device fails. It runs no destructors, since neither a download nor a
// device that hangs can be interrupted.
[[noreturn]] void serve(const Options& options, const std::function<Model()>& load, const Log& log);

}  // namespace tessera::server
