// The routes, who may use them, and the server's life: loading, ready, draining, stopped.
#include "server/server.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <ctime>
#include <future>
#include <nlohmann/json.hpp>

#include "base/format.h"
#include "engine/engine.h"
#include "protocol/responder.h"
#include "server/service.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace tessera::server {
namespace {

using protocol::Failure;

constexpr std::string_view chat_page =
#include "server/chat_page.inc"
    ;
constexpr std::string_view model_prefix = "/v1/models/";
constexpr std::chrono::seconds time_to_send_errors{1};

constexpr std::array<std::pair<std::string_view, Operation>, 4> operations = {{
    {"/v1/chat/completions", Operation::chat},
    {"/v1/completions", Operation::completion},
    {"/tokenize", Operation::tokenize},
    {"/detokenize", Operation::detokenize},
}};

std::optional<Operation> operation_at(std::string_view path) {
  const auto* entry = std::ranges::find(operations, path, [](const auto& route) { return route.first; });
  return entry == operations.end() ? std::nullopt : std::optional(entry->second);
}

// The time taken depends only on the length of what the client sent.
bool has_key(const std::string& authorization, std::string_view key) {
  constexpr std::string_view scheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), scheme.data(), scheme.size()) != 0) return false;
  const std::string_view given = std::string_view(authorization).substr(scheme.size());
  volatile size_t difference = given.size() ^ key.size();
  for (size_t i = 0; i < given.size(); ++i) {
    difference = difference | static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (const char* at = text.begin(); at != text.end();) {
    uint8_t byte = 0;
    const bool escaped = *at == '%' && text.end() - at > 2 && std::from_chars(at + 1, at + 3, byte, 16).ptr == at + 3;
    decoded += escaped ? static_cast<char>(byte) : *at;
    at += escaped ? 3 : 1;
  }
  return decoded;
}

class Routes final : public HttpHandler {
 public:
  Routes(const Options& options, HttpServer& http, const std::function<Model()>& load, const Log& log)
      : options_(options),
        http_(http),
        log_(log),
        service_(options, metrics_, log),
        loading_(std::async(std::launch::async, load)) {}

  // Why the server stopped, unless it was told to.
  const std::optional<std::string>& failure() const { return failure_; }

  std::optional<HttpResponse> screen(const HttpRequest& request) override {
    if (request.method == "OPTIONS" && allows(request.origin)) return preflight(request);
    const std::string& path = request.path;
    const bool is_public = path == "/" || path == "/health" || path == "/metrics";
    if (!is_public && options_.api_key && !has_key(request.authorization, *options_.api_key)) {
      return error_with({"WWW-Authenticate", "Bearer"},
                        {.message = "the API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                         .status = 401,
                         .code = "invalid_api_key"});
    }
    if (operation_at(path)) {
      if (request.method == "POST") return {};
      return wrong_method(path, "POST");
    }
    if (!is_public && path != "/v1/models" && !path.starts_with(model_prefix)) {
      return service_.error_response(
          {.message =
               format_text("there is no route {:.200}. OpenAI's clients need a base URL that ends in /v1.", path),
           .status = 404,
           .code = "unknown_url"});
    }
    return request.method == "GET" || request.method == "HEAD" ? get(path) : wrong_method(path, "GET, HEAD");
  }

  std::unique_ptr<Reply> accept(HttpRequest request, Wake wake) override {
    if (const std::optional<Failure> closed = why_closed()) return service_.refuse(*closed);
    return service_.start(*model_, *operation_at(request.path), std::move(request.body), std::move(wake));
  }

  HttpResponse refusal(int status, std::string message) override {
    if (status == 429) return service_.error_response(overloaded(std::move(message)));
    return service_.error_response({.message = std::move(message), .status = status});
  }

  Headers common_headers(const HttpRequest& request) override {
    Headers headers = {{"X-Content-Type-Options", "nosniff"}};
    if (!options_.allowed_origins.empty()) headers.emplace_back("Vary", "Origin");
    if (allows(request.origin)) {
      headers.emplace_back("Access-Control-Allow-Origin", request.origin);
      headers.emplace_back("Access-Control-Expose-Headers", "Retry-After");
    }
    return headers;
  }

  void on_signal() override {
    if (drain_deadline_) {
      drain_deadline_ = Clock::now();
      return;
    }
    drain_deadline_ = Clock::now() + options_.drain_timeout;
    http_.drain(*drain_deadline_ + time_to_send_errors);
    log_("Finishing open requests; signal again to end them now");
  }

  void on_tick() override {
    if (stopped_) return;
    try {
      if (!model_ && loading_.wait_for(Clock::duration::zero()) == std::future_status::ready) {
        model_.emplace(loading_.get());
        log_(format_text("Ready: serving '{}' at {}/v1", options_.model_name, http_.url()));
      }
      if (model_) model_->engine.check_health();
    } catch (const std::exception& error) {
      failure_ = error.what();
      return stop(protocol::server_failure(error.what()));
    }
    if (drain_deadline_ && Clock::now() >= *drain_deadline_) {
      stop(unavailable("the server shut down before the answer was complete. Send the request again."));
    }
  }

 private:
  void stop(Failure failure) {
    stopped_ = true;
    service_.abort(std::move(failure));
    http_.wake_all();
    http_.drain(Clock::now() + time_to_send_errors);
  }

  std::optional<Failure> why_closed() const {
    if (stopped_ || drain_deadline_) return unavailable("the server is shutting down.");
    if (!model_) return unavailable("the model is loading. Try again.");
    return {};
  }

  std::optional<Failure> why_unhealthy() const {
    if (std::optional<Failure> closed = why_closed()) return closed;
    const std::optional<Clock::time_point> progress = model_->engine.statistics().last_progress;
    if (!progress || Clock::now() - *progress < options_.stall_timeout) return {};
    return unavailable(format_text("the engine has stalled: no step has finished for {:.1f} s.",
                                   std::chrono::duration<double>(Clock::now() - *progress).count()));
  }

  bool allows(const std::string& origin) const {
    const auto matches = [&](const std::string& allowed) { return allowed == "*" || allowed == origin; };
    return !origin.empty() && std::ranges::any_of(options_.allowed_origins, matches);
  }

  static HttpResponse preflight(const HttpRequest& request) {
    return {.content_type = "text/plain",
            .headers = {{"Access-Control-Allow-Methods", "GET, POST"},
                        {"Access-Control-Allow-Headers", request.requested_headers},
                        {"Access-Control-Max-Age", "600"}}};
  }

  HttpResponse error_with(Headers::value_type header, const Failure& failure) {
    HttpResponse response = service_.error_response(failure);
    response.headers.push_back(std::move(header));
    return response;
  }

  HttpResponse wrong_method(std::string_view path, const char* methods) {
    return error_with({"Allow", methods},
                      {.message = format_text("{:.200} takes only {}.", path, methods), .status = 405});
  }

  HttpResponse get(std::string_view path) {
    if (path == "/") {
      return {.content_type = "text/html; charset=utf-8",
              .headers = {{"Content-Security-Policy",
                           "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; "
                           "style-src 'unsafe-inline'; frame-ancestors 'none'"}},
              .body = std::string(chat_page)};
    }
    if (path == "/metrics") {
      return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
              .body = metrics_.text(model_ ? &model_->engine : nullptr)};
    }
    if (const std::optional<Failure> failure = path == "/health" ? why_unhealthy() : why_closed()) {
      return service_.error_response(*failure);
    }
    if (path == "/health") return {.body = R"({"status":"ok"})"};
    if (path == "/v1/models") {
      std::string objects = model_object(options_.model_name);
      for (const std::string& adapter : model_->responder.adapters()) objects += ',' + model_object(adapter);
      return {.body = format_text(R"({{"object":"list","data":[{}]}})", objects)};
    }
    try {
      const std::string name = percent_decoded(path.substr(model_prefix.size()));
      model_->responder.check_model(name, options_.model_name);
      return {.body = model_object(name)};
    } catch (const protocol::RequestError& error) {
      return service_.error_response(error.failure());
    }
  }

  std::string model_object(const std::string& name) const {
    const auto quoted = [](const std::string& text) {
      return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
    };
    return format_text(R"({{"id":{},"object":"model","created":{},"owned_by":"tessera","max_model_len":{}{}}})",
                       quoted(name), started_at_, model_->engine.memory_plan().limits.max_context,
                       name == options_.model_name ? "" : R"(,"parent":)" + quoted(options_.model_name));
  }

  const Options& options_;
  HttpServer& http_;
  const Log& log_;
  const std::time_t started_at_ = std::time(nullptr);
  Metrics metrics_;
  Service service_;
  std::future<Model> loading_;
  std::optional<Model> model_;
  std::optional<Clock::time_point> drain_deadline_;
  std::optional<std::string> failure_;
  bool stopped_ = false;
};

}  // namespace

void serve(const Options& options, const std::function<Model()>& load, const Log& log) {
  HttpServer http(options.http, protocol::max_request_bytes);
  log(format_text("Listening on {}", http.url()));
  Routes routes(options, http, load, log);
  http.run(routes);
  if (routes.failure()) log("error: " + *routes.failure());
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();
#endif
  std::quick_exit(routes.failure() ? EXIT_FAILURE : EXIT_SUCCESS);
}

}  // namespace tessera::server
