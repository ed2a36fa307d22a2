// An HTTP/1.1 server on one thread. Beast and Asio are slow to compile, and stay behind this interface.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tessera::server {

using Clock = std::chrono::steady_clock;
using Headers = std::vector<std::pair<std::string_view, std::string>>;  // each name is a literal

struct HttpOptions {
  std::string host = "127.0.0.1";
  uint16_t port = 8000;  // 0 takes a free one
  // For a whole header, for each 64 KiB of a body, and for a reader that takes nothing.
  Clock::duration client_timeout = std::chrono::seconds(30);
};

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string origin;
  std::string requested_headers;  // of a CORS preflight
  // Counts against the server's memory for bodies until it is released, which any thread may do.
  std::shared_ptr<const std::string> body;
};

struct HttpResponse {
  int status = 200;
  std::string_view content_type = "application/json";
  Headers headers;
  std::string body;
  bool streamed = false;  // the body comes from Reply::read
};

// Asks for a reply to be polled again. Any thread may call it, for as long as the HttpServer exists.
using Wake = std::function<void()>;

// A response in the making. It is destroyed once it has been sent, or as soon as its client is gone.
class Reply {
 public:
  virtual ~Reply() = default;

  // Nothing while the status is unknown.
  virtual std::optional<HttpResponse> response() = 0;
  // Appends what is ready of a streamed body, and returns whether more will come. It is called only once all earlier
  // bytes are with the kernel, so the server never queues output for a slow reader.
  virtual bool read(std::string& bytes) = 0;
};

// Called on the server's thread, as replies are, so none of these may wait.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // The response, if the header alone decides it. Otherwise the body is read, and the request goes to `accept`.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
  virtual std::unique_ptr<Reply> accept(HttpRequest request, Wake wake) = 0;
  // For a request that breaks the protocol or a limit.
  virtual HttpResponse refusal(int status, std::string message) = 0;
  // What every response to `request` carries.
  virtual Headers common_headers(const HttpRequest& request) = 0;

  // SIGTERM or SIGINT.
  virtual void on_signal() = 0;
  // Called ten times a second.
  virtual void on_tick() = 0;
};

class HttpServer {
 public:
  // Opens the port, or throws an Error. From here on, SIGTERM and SIGINT no longer end the process.
  HttpServer(const HttpOptions& options, size_t max_body_bytes);
  ~HttpServer();

  // "http://127.0.0.1:8000"
  std::string url() const;

  // Serves on the calling thread. No reply is left when it returns.
  void run(HttpHandler& handler);
  // For the handler: `run` returns once no request is being read or answered, or else at `deadline`. Until then the
  // port stays open, and each connection closes after its response.
  void drain(Clock::time_point deadline);
  // For the handler: has every reply polled again.
  void wake_all();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace tessera::server
