// Takes a request's body through the workers and the engine, and back as a reply.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "protocol/failure.h"
#include "protocol/request.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/server.h"
#include "server/workers.h"

namespace tessera::server {

enum class Operation : uint8_t { chat, completion, tokenize, detokenize };

protocol::Failure unavailable(std::string message);
protocol::Failure overloaded(std::string message);

// Its methods are for the server's thread. It must outlive its replies.
class Service {
 public:
  Service(const Options& options, Metrics& metrics, const Log& log);

  std::unique_ptr<Reply> start(const Model& model, Operation operation, std::shared_ptr<const std::string> body,
                               Wake wake);
  // Ends each open reply with `failure` when it is next polled.
  void abort(protocol::Failure failure) { abort_ = std::move(failure); }

  // Each counts the error in the metrics.
  HttpResponse error_response(const protocol::Failure& failure);
  std::unique_ptr<Reply> refuse(const protocol::Failure& failure);

 private:
  class Places;
  struct Job;
  class JobReply;

  // On a worker.
  void begin(Job& job, const Model& model, Operation operation, std::string_view body, const Wake& wake);
  void check_model(const Model& model, std::string_view name) const;
  protocol::Request read_request(const Model& model, std::string_view body, protocol::Route route);

  const Options& options_;
  Metrics& metrics_;
  const Log& log_;
  std::optional<protocol::Failure> abort_;

  std::mutex mutex_;
  std::set<std::string> logged_fields_;

  // Apart, so that a response never waits behind other clients' templates and grammars, nor a small request behind
  // large ones.
  Workers readers_;
  Workers large_reader_;
  Workers writers_;
};

}  // namespace tessera::server
