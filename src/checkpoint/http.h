// HTTP requests through the system's libcurl, which is loaded only when one is made.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"

namespace tessera {

// No whole response arrived. Its message is only the reason.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpResponse {
  using Headers = std::map<std::string, std::string, std::less<>>;  // by lower-case name

  long status = 0;
  Headers headers;
  std::string redirect_url;  // absolute; redirects are not followed

  std::string header(std::string_view name) const;  // empty if absent
};

struct HttpRequest {
  std::string url;
  std::string bearer_token;  // optional
  std::string ca_file;       // optional, in place of the system's certificates
  long timeout_s = 0;        // for connecting, and for a stall
  int64_t first_byte = 0;
  // Takes each piece of a successful response's body. Without it the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
};

// Keeps connections open between requests.
class HttpClient {
 public:
  HttpClient();
  ~HttpClient();

  HttpResponse send(const HttpRequest& request);

 private:
  struct Curl;
  std::unique_ptr<Curl> curl_;
};

}  // namespace tessera
