#include "checkpoint/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <exception>

#include "base/format.h"

namespace tessera {
namespace {

// It stays loaded, since its TLS library registers work to do at exit.
void* load_libcurl() {
  void* library = dlopen("libcurl.so.4", RTLD_NOW);
  if (library == nullptr) throw NetworkError(format_text("downloads need the libcurl4 package: {}", dlerror()));
  return library;
}

struct Transfer {
  const HttpRequest& request;
  HttpResponse response;
  std::exception_ptr failure;  // an exception cannot pass through libcurl
};

size_t on_header(char* data, size_t /*one*/, size_t size, void* context) {
  HttpResponse& response = static_cast<Transfer*>(context)->response;
  std::string line(data, size);
  line.erase(line.find_last_not_of(" \t\r\n") + 1);
  if (line.starts_with("HTTP/")) {
    // A proxy's response may have come first.
    response = {.status = std::strtol(line.c_str() + std::min(line.find(' '), line.size()), nullptr, 10)};
  } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
    std::string name = line.substr(0, colon);
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    response.headers[name] = line.erase(0, line.find_first_not_of(" \t", colon + 1));
  }
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  try {
    if (transfer.response.status / 100 == 2) transfer.request.receive(transfer.response, {data, size});
    return size;
  } catch (...) {
    transfer.failure = std::current_exception();
    return 0;
  }
}

}  // namespace

struct HttpClient::Curl {
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library, name));
  }

  void* library = load_libcurl();
  decltype(curl_easy_reset)* reset = find<decltype(curl_easy_reset)>("curl_easy_reset");
  decltype(curl_easy_setopt)* set = find<decltype(curl_easy_setopt)>("curl_easy_setopt");
  decltype(curl_easy_perform)* perform = find<decltype(curl_easy_perform)>("curl_easy_perform");
  decltype(curl_easy_getinfo)* get = find<decltype(curl_easy_getinfo)>("curl_easy_getinfo");
  decltype(curl_easy_strerror)* explain = find<decltype(curl_easy_strerror)>("curl_easy_strerror");
  std::unique_ptr<CURL, decltype(curl_easy_cleanup)*> handle{find<decltype(curl_easy_init)>("curl_easy_init")(),
                                                             find<decltype(curl_easy_cleanup)>("curl_easy_cleanup")};
};

std::string HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpClient::HttpClient() = default;
HttpClient::~HttpClient() = default;

HttpResponse HttpClient::send(const HttpRequest& request) {
  if (!request.url.starts_with("https://") && !request.url.starts_with("http://")) {
    throw NetworkError(format_text("{:?} is not an http or https address", request.url));
  }
  if (!curl_) curl_ = std::make_unique<Curl>();
  CURL* handle = curl_->handle.get();
  const auto set = [&](CURLoption option, auto value) { curl_->set(handle, option, value); };

  Transfer transfer{request};
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_USERAGENT, "tessera");
  set(CURLOPT_ACCEPT_ENCODING, "identity");  // so that sizes are those of the file
  set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
  set(CURLOPT_CONNECTTIMEOUT, request.timeout_s);
  set(CURLOPT_LOW_SPEED_TIME, request.timeout_s);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_BUFFERSIZE, 512L << 10);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, on_body);
  set(CURLOPT_WRITEDATA, &transfer);
  if (request.first_byte > 0) set(CURLOPT_RANGE, format_text("{}-", request.first_byte).c_str());
  if (!request.ca_file.empty()) set(CURLOPT_CAINFO, request.ca_file.c_str());
  if (!request.bearer_token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
  }

  const CURLcode result = curl_->perform(handle);
  const char* redirect_url = nullptr;
  curl_->get(handle, CURLINFO_REDIRECT_URL, &redirect_url);
  if (redirect_url != nullptr) transfer.response.redirect_url = redirect_url;
  curl_->reset(handle);

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (result != CURLE_OK) throw NetworkError(curl_->explain(result));
  return std::move(transfer.response);
}

}  // namespace tessera
