// One coroutine for each connection, all on one thread. Deadlines are plain fields, which one timer sweeps.
#include "server/http.h"

#include <sys/resource.h>

#include <array>
#include <atomic>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <csignal>
#include <list>

#include "base/format.h"

namespace tessera::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

constexpr size_t max_header_bytes = size_t{32} << 10;
constexpr size_t block_bytes = size_t{64} << 10;
constexpr size_t max_held_body_bytes = size_t{256} << 20;  // over all requests; a body of one block is always taken
constexpr rlim_t wanted_open_files = 65536;
constexpr int idle_timeouts = 4;  // outlasts the connection pools of clients and proxies, so that they close first
constexpr std::chrono::milliseconds tick{100};
constexpr Clock::time_point never = Clock::time_point::max();

// What the connections of a server have in common.
struct Shared {
  Clock::duration client_timeout;
  size_t max_body_bytes;
  HttpHandler* handler = nullptr;
  bool draining = false;
  std::atomic<size_t> held_body_bytes = 0;
  std::array<char, block_bytes> block;  // lent to whichever connection is reading, so that idle ones hold no buffer
};

class Body {
 public:
  explicit Body(std::atomic<size_t>& total_bytes) : total_bytes_(total_bytes) {}
  Body(const Body&) = delete;
  ~Body() { total_bytes_ -= held_bytes_; }

  // Counts the body as `bytes` long, and returns whether there is room for that.
  bool hold(size_t bytes) {
    const size_t total_bytes = total_bytes_ += bytes - std::exchange(held_bytes_, bytes);
    return bytes <= block_bytes || total_bytes <= max_held_body_bytes;
  }

  std::string text;

 private:
  std::atomic<size_t>& total_bytes_;
  size_t held_bytes_ = 0;
};

// Thrown for a request that cannot be read. A connection that cannot go on throws a system_error instead.
struct Unreadable {
  int status;
  std::string message;
};

std::string text_of(boost::beast::string_view view) { return {view.data(), view.size()}; }

HttpRequest request_of(const Parser::value_type& message) {
  const auto target = message.target();
  return {.method = text_of(message.method_string()),
          .path = text_of(target.substr(0, target.find('?'))),
          .authorization = text_of(message[http::field::authorization]),
          .origin = text_of(message[http::field::origin]),
          .requested_headers = text_of(message[http::field::access_control_request_headers])};
}

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::io_context& io, tcp::socket socket, Shared& shared)
      : io_(io), socket_(std::move(socket)), shared_(shared), woken_(io, never) {}

  awaitable<void> serve() {
    socket_.non_blocking(true);
    socket_.set_option(tcp::no_delay(true));
    while (keep_alive_) {
      deadline_ = Clock::now() + idle_timeouts * shared_.client_timeout;
      while (input_.empty()) co_await receive();
      busy_ = true;
      co_await exchange();
      busy_ = false;
    }
    // Closing with input unread would reset the connection, and could take the response with it.
    socket_.shutdown(tcp::socket::shutdown_send);
    renew_deadline();
    for (;; input_.clear()) co_await receive();
  }

  bool busy() const { return busy_; }
  Clock::time_point deadline() const { return deadline_; }

  void wake() {
    wake_pending_ = true;
    woken_.cancel();
  }

  // Whatever the coroutine waits for then fails.
  void close() {
    reply_.reset();
    error_code ignored;
    std::ignore = socket_.close(ignored);
    woken_.cancel();
  }

 private:
  // How a response is to be framed.
  struct Framing {
    Headers headers;
    bool chunked = true;  // HTTP/1.0 has no chunks: there a stream ends with its connection
    bool head_only = false;
  };

  void renew_deadline() { deadline_ = Clock::now() + shared_.client_timeout; }

  // Returns false once the client has closed its side.
  bool read_available() {
    error_code error;
    input_.append(shared_.block.data(), socket_.read_some(asio::buffer(shared_.block), error));
    return !error || error == asio::error::would_block;
  }

  awaitable<void> receive() {
    co_await socket_.async_wait(tcp::socket::wait_read, use_awaitable);
    if (!read_available()) throw boost::system::system_error(asio::error::eof);
  }

  awaitable<void> send(std::string_view bytes) {
    while (!bytes.empty()) {
      renew_deadline();
      bytes.remove_prefix(co_await socket_.async_write_some(asio::buffer(bytes), use_awaitable));
    }
  }

  // Returns whether the parser needs more input than there is.
  bool parse(Parser& parser) {
    if (input_.empty()) return true;
    error_code error;
    input_.erase(0, parser.put(asio::buffer(input_), error));
    if (error == http::error::body_limit) {
      throw Unreadable{413, format_text("the body is larger than {} MiB. Send less.", shared_.max_body_bytes >> 20)};
    }
    if (error == http::error::header_limit || (error == http::error::need_more && input_.size() > max_header_bytes)) {
      throw Unreadable{431, format_text("the header is larger than {} KiB. Send less.", max_header_bytes >> 10)};
    }
    if (error && error != http::error::need_more) {
      throw Unreadable{400, format_text("the request is not HTTP/1.1: {}.", error.message())};
    }
    return error == http::error::need_more;
  }

  awaitable<void> read_header(Parser& parser) {
    parser.header_limit(max_header_bytes);
    parser.body_limit(shared_.max_body_bytes);
    renew_deadline();
    while (!parser.is_header_done()) {
      if (parse(parser)) co_await receive();
    }
    // Its body would be read as the next request.
    if (parser.get().count(http::field::transfer_encoding) != 0 && !parser.chunked()) {
      throw Unreadable{400, "Transfer-Encoding must be chunked, or be left out."};
    }
  }

  awaitable<std::shared_ptr<const std::string>> read_body(Parser& parser) {
    if (boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      co_await send("HTTP/1.1 100 Continue\r\n\r\n");
    }
    const auto body = std::make_shared<Body>(shared_.held_body_bytes);
    std::string& text = parser.get().body();
    parser.eager(true);
    for (size_t due_bytes = 0; !parser.is_done();) {
      if (text.size() >= due_bytes) {
        due_bytes = text.size() + block_bytes;
        renew_deadline();
      }
      if (parse(parser)) co_await receive();
      if (!body->hold(text.size())) throw Unreadable{429, "too many large requests are arriving at once. Try again."};
    }
    input_.shrink_to_fit();
    body->text = std::move(text);
    co_return std::shared_ptr<const std::string>(body, &body->text);
  }

  awaitable<void> exchange() {
    HttpHandler& handler = *shared_.handler;
    Framing framing;
    std::optional<HttpResponse> response;
    try {
      Parser parser;
      co_await read_header(parser);
      HttpRequest request = request_of(parser.get());
      framing = {handler.common_headers(request), parser.get().version() >= 11, request.method == "HEAD"};
      response = handler.screen(request);
      if (!response) {
        request.body = co_await read_body(parser);
        reply_ = handler.accept(std::move(request), waker());
      }
      keep_alive_ = parser.is_done() && parser.keep_alive() && framing.chunked;
    } catch (const Unreadable& fault) {
      response = handler.refusal(fault.status, fault.message);
      keep_alive_ = false;
    }

    if (reply_) watch_for_close();
    while (!response) {
      response = reply().response();
      if (!response) co_await wait_for_wake();
    }
    keep_alive_ = keep_alive_ && !shared_.draining;
    std::string bytes = head_of(*response, framing);
    if (!framing.head_only) bytes += response->body;
    co_await send(bytes);
    if (response->streamed) co_await stream(framing);
    reply_.reset();
    socket_.cancel();
  }

  awaitable<void> stream(const Framing& framing) {
    std::string bytes;
    for (bool more = true; more; bytes.clear()) {
      more = reply().read(bytes);
      if (framing.chunked) {
        if (!bytes.empty()) bytes = format_text("{:x}\r\n{}\r\n", bytes.size(), bytes);
        if (!more) bytes += "0\r\n\r\n";
      }
      if (!bytes.empty()) co_await send(bytes);
      if (more) co_await wait_for_wake();
    }
  }

  std::string head_of(const HttpResponse& response, const Framing& framing) const {
    std::string head = format_text("HTTP/1.1 {} {}\r\n", response.status,
                                   text_of(http::obsolete_reason(static_cast<http::status>(response.status))));
    for (const Headers* headers : {&framing.headers, &response.headers}) {
      for (const auto& [name, value] : *headers) head += format_text("{}: {}\r\n", name, value);
    }
    head += format_text("Content-Type: {}\r\n", response.content_type);
    if (!response.streamed) head += format_text("Content-Length: {}\r\n", response.body.size());
    if (response.streamed && framing.chunked) head += "Transfer-Encoding: chunked\r\n";
    if (!keep_alive_) head += "Connection: close\r\n";
    return head + "\r\n";
  }

  Reply& reply() {
    if (!reply_) throw boost::system::system_error(asio::error::operation_aborted);
    return *reply_;
  }

  // Only the server's thread ever locks the pointer, so only it destroys a connection.
  Wake waker() {
    return [&io = io_, weak = weak_from_this()] {
      asio::post(io, [weak] {
        if (const auto self = weak.lock()) self->wake();
      });
    };
  }

  awaitable<void> wait_for_wake() {
    deadline_ = never;
    error_code cancelled;
    if (reply_ && !wake_pending_) co_await woken_.async_wait(asio::redirect_error(use_awaitable, cancelled));
    wake_pending_ = false;
  }

  // Goes on reading while there is a reply, since nothing else tells that its client has left. Requests that arrive
  // meanwhile are kept for later or, past one block, dropped along with the connection once this one is answered.
  void watch_for_close() {
    socket_.async_wait(tcp::socket::wait_read, [self = shared_from_this()](const error_code& error) {
      if (error || !self->reply_) return;
      if (!self->read_available()) return self->close();
      if (self->input_.size() > block_bytes) {
        self->input_.clear();
        self->keep_alive_ = false;
      }
      self->watch_for_close();
    });
  }

  asio::io_context& io_;
  tcp::socket socket_;
  Shared& shared_;
  std::string input_;  // received, and not yet parsed
  std::unique_ptr<Reply> reply_;
  asio::steady_timer woken_;  // never expires: cancelling it is the signal
  Clock::time_point deadline_ = never;
  bool wake_pending_ = false;
  bool keep_alive_ = true;
  bool busy_ = false;
};

void raise_open_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, wanted_open_files));
  setrlimit(RLIMIT_NOFILE, &limit);
}

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const HttpOptions& options, size_t max_body_bytes) : shared_{options.client_timeout, max_body_bytes} {
    raise_open_file_limit();
    try {
      const auto found = tcp::resolver(io_).resolve(options.host, std::to_string(options.port), tcp::resolver::passive);
      acceptor_ = tcp::acceptor(io_, found.begin()->endpoint());
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {}, port {}: {}. Choose another --host or --port.", options.host, options.port,
           error.code().message());
    }
  }

  std::string url() const {
    const tcp::endpoint local = acceptor_.local_endpoint();
    const std::string address = local.address().to_string();
    return format_text("http://{}:{}", local.address().is_v6() ? "[" + address + "]" : address, local.port());
  }

  void run(HttpHandler& handler) {
    shared_.handler = &handler;
    asio::co_spawn(io_, accept_all(), rethrow);
    asio::co_spawn(io_, relay_signals(), rethrow);
    asio::co_spawn(io_, keep_time(), rethrow);
    io_.run();
  }

  void drain(Clock::time_point deadline) {
    shared_.draining = true;
    drain_deadline_ = std::min(drain_deadline_, deadline);
  }

  void wake_all() {
    for (const auto& connection : connections_) connection->wake();
  }

 private:
  awaitable<void> accept_all() {
    asio::steady_timer pause(io_);
    for (;;) {
      error_code error;
      tcp::socket socket(io_);
      co_await acceptor_.async_accept(socket, asio::redirect_error(use_awaitable, error));
      if (error) {  // out of descriptors: clients wait in the backlog until some are closed
        pause.expires_after(tick);
        co_await pause.async_wait(use_awaitable);
        continue;
      }
      const auto entry =
          connections_.insert(connections_.end(), std::make_shared<Connection>(io_, std::move(socket), shared_));
      // Every connection ends by an exception, which concerns no other.
      asio::co_spawn(io_, (*entry)->serve(), [this, entry](const std::exception_ptr& /*reason*/) {
        (*entry)->close();
        connections_.erase(entry);
      });
    }
  }

  awaitable<void> relay_signals() {
    for (;;) {
      co_await signals_.async_wait(use_awaitable);
      shared_.handler->on_signal();
    }
  }

  awaitable<void> keep_time() {
    asio::steady_timer timer(io_);
    for (bool serving = true; serving;) {
      timer.expires_after(tick);
      co_await timer.async_wait(use_awaitable);
      shared_.handler->on_tick();
      const Clock::time_point now = Clock::now();
      bool busy = false;
      for (const auto& connection : connections_) {
        if (connection->deadline() < now) connection->close();
        busy = busy || connection->busy();
      }
      serving = !shared_.draining || (busy && now < drain_deadline_);
    }
    for (const auto& connection : connections_) connection->close();
    io_.stop();
  }

  Shared shared_;  // first, since the coroutines that `io_` destroys use it
  asio::io_context io_{1};
  tcp::acceptor acceptor_{io_};
  asio::signal_set signals_{io_, SIGTERM, SIGINT};
  std::list<std::shared_ptr<Connection>> connections_;
  Clock::time_point drain_deadline_ = never;
};

HttpServer::HttpServer(const HttpOptions& options, size_t max_body_bytes)
    : listener_(std::make_unique<Listener>(options, max_body_bytes)) {}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const { return listener_->url(); }

void HttpServer::run(HttpHandler& handler) { listener_->run(handler); }

void HttpServer::drain(Clock::time_point deadline) { listener_->drain(deadline); }

void HttpServer::wake_all() { listener_->wake_all(); }

}  // namespace tessera::server
