#include "checkpoint/hub_client.h"

#include <cctype>
#include <charconv>
#include <chrono>
#include <thread>
#include <utility>

#include "base/format.h"
#include "checkpoint/descriptor.h"

namespace tessera {
namespace {

constexpr int max_redirects = 10;
constexpr int max_fruitless_attempts = 3;

std::string percent_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || kept.find(c) != std::string_view::npos;
    encoded += plain ? std::string(1, c) : format_text("%{:02X}", byte);
  }
  return encoded;
}

// The scheme, host and port.
std::string_view origin(std::string_view url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

// A redirect to a large file's storage describes the file in headers of its own.
RemoteFile describe(const std::string& name, const HttpResponse& response) {
  const bool linked = !response.redirect_url.empty();
  RemoteFile file{.name = name, .exists = true, .commit = response.header("x-repo-commit"), .bytes = -1};
  file.etag = response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = response.header(linked ? "x-linked-size" : "content-length");
  std::from_chars(size.data(), size.data() + size.size(), file.bytes);
  return file;
}

// A file that grows from its beginning.
class PartialFile {
 public:
  explicit PartialFile(const std::filesystem::path& path)
      : path_(path), file_(path, O_WRONLY | O_CREAT), bytes_(lseek(file_.number(), 0, SEEK_END)) {}

  int64_t bytes() const { return bytes_; }

  void append(std::string_view data) {
    while (!data.empty()) {
      const ssize_t written = pwrite(file_.number(), data.data(), data.size(), bytes_);
      if (written < 0) fail_on_file("write", path_);
      data.remove_prefix(written);
      bytes_ += written;
    }
  }

  void clear() {
    if (ftruncate(file_.number(), 0) != 0) fail_on_file("empty", path_);
    bytes_ = 0;
  }

  void flush() {
    if (fdatasync(file_.number()) != 0) fail_on_file("write", path_);
  }

 private:
  std::filesystem::path path_;
  Descriptor file_;
  int64_t bytes_;
};

// Keeps what was downloaded before only if the response continues it: a server may ignore the range.
void accept_body(const HttpResponse& response, const RemoteFile& file, PartialFile& partial) {
  if (response.status != 206) return partial.clear();
  if (response.header("content-range") != format_text("bytes {}-{}/{}", partial.bytes(), file.bytes - 1, file.bytes)) {
    partial.clear();
    throw NetworkError("the server sent the wrong part of it");
  }
}

}  // namespace

HubClient::HubClient(HubSettings settings, std::string repository)
    : settings_(std::move(settings)), repository_(std::move(repository)) {}

std::string HubClient::url(const std::string& revision, const std::string& name) const {
  return format_text("{}/{}/resolve/{}/{}", settings_.endpoint, repository_, percent_encode(revision, "-._"),
                     percent_encode(name, "-._/"));
}

// Follows redirects, showing the token to the endpoint alone. A HEAD stops at the first response that has the answer.
HttpResponse HubClient::send(HttpRequest request) {
  request.ca_file = settings_.ca_file;
  HttpResponse::Headers from_hub;
  for (int redirects = 0; redirects <= max_redirects; ++redirects) {
    request.bearer_token = origin(request.url) == origin(settings_.endpoint) ? settings_.token : "";
    HttpResponse response = http_.send(request);
    for (const char* name : {"x-repo-commit", "x-linked-etag"}) {
      if (response.headers.contains(name)) from_hub[name] = response.header(name);
    }
    if (response.status == 429 || response.status >= 500) {
      throw NetworkError(format_text("the server answered with HTTP status {}", response.status));
    }
    if (response.redirect_url.empty() || (!request.receive && response.headers.contains("x-linked-size"))) {
      response.headers.merge(from_hub);
      return response;
    }
    request.url = response.redirect_url;
  }
  throw NetworkError("the server redirects without end");
}

void HubClient::fail_refused(const HttpResponse& response, const std::string& revision) const {
  const std::string code = response.header("x-error-code");
  const char* token_advice =
      settings_.token.empty() ? "set HF_TOKEN to your access token" : "check that your access token may read it";
  if (code == "GatedRepo") {
    fail("{0} is gated. Accept its terms at {1}/{0}, and {2}.", repository_, settings_.endpoint, token_advice);
  }
  if (code == "RevisionNotFound") fail("{} has no revision {:?}. Check what follows the @.", repository_, revision);
  fail("{} is not a folder, and {} has no such model (HTTP status {}). Check the spelling; if it is private, {}.",
       repository_, settings_.endpoint, response.status, token_advice);
}

RemoteFile HubClient::look_up(const std::string& revision, const std::string& name) {
  HttpResponse response;
  try {
    response = send({.url = url(revision, name), .timeout_s = settings_.lookup_timeout_s});
  } catch (const NetworkError& error) {
    fail("cannot reach {} for {} of {}: {}. Check the network, or give a folder.", settings_.endpoint, name,
         repository_, error.what());
  }

  const std::string code = response.header("x-error-code");
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) {
    const std::string commit = response.header("x-repo-commit");
    return {.name = name, .commit = is_commit(commit) ? commit : ""};
  }
  if (response.status >= 400) fail_refused(response, revision);
  RemoteFile file = describe(name, response);
  if (!is_commit(file.commit) || !is_plain_name(file.etag) || file.bytes < 0) {
    fail("{} did not give the commit, ETag and size of {}. Check HF_ENDPOINT and any proxy.", settings_.endpoint, name);
  }
  return file;
}

void HubClient::download(const RemoteFile& file, const std::filesystem::path& partial_path, const Progress& progress) {
  PartialFile partial(partial_path);
  if (partial.bytes() > file.bytes) partial.clear();

  const auto fetch_rest = [&] {
    bool accepted = false;
    const auto receive = [&](const HttpResponse& response, std::string_view data) {
      if (!std::exchange(accepted, true)) accept_body(response, file, partial);
      if (partial.bytes() + std::ssize(data) > file.bytes) {
        partial.clear();
        throw NetworkError("the server sent more than the size that it announced");
      }
      partial.append(data);
      if (progress && partial.bytes() < file.bytes) progress(file.name, partial.bytes(), file.bytes);
    };
    const HttpResponse response = send({.url = url(file.commit, file.name),
                                        .timeout_s = settings_.download_timeout_s,
                                        .first_byte = partial.bytes(),
                                        .receive = receive});
    if (response.status >= 400)
      throw NetworkError(format_text("the server refused with HTTP status {}", response.status));
    if (partial.bytes() < file.bytes) throw NetworkError("the server sent less than the size that it announced");
  };

  // A flaky connection is worth retrying for as long as the file grows.
  int64_t most_bytes = partial.bytes();
  for (int fruitless_attempts = 0; partial.bytes() < file.bytes;) {
    try {
      fetch_rest();
    } catch (const NetworkError& error) {
      fruitless_attempts = partial.bytes() > most_bytes ? 0 : fruitless_attempts + 1;
      most_bytes = std::max(most_bytes, partial.bytes());
      if (fruitless_attempts == max_fruitless_attempts) {
        fail("the download of {} from {} stopped at {} of {}: {}. Run the command again to resume.", file.name,
             repository_, format_bytes(partial.bytes()), format_bytes(file.bytes), error.what());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(500) * fruitless_attempts);
    }
  }
  partial.flush();
  if (progress) progress(file.name, file.bytes, file.bytes);
}

}  // namespace tessera
