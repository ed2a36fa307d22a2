#include "checkpoint/hub_settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <initializer_list>

#include "base/files.h"
#include "base/format.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// The first of the variables that is set and not empty, or else nothing.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return "";
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = variable(names);
  if (value.starts_with("~/")) return variable({"HOME"}) + value.substr(1);
  return value.empty() ? fallback : fs::path(value);
}

long seconds_variable(const char* name, long fallback) {
  const std::string value = variable({name});
  if (value.empty()) return fallback;
  long seconds = 0;
  const char* end = value.data() + value.size();
  if (std::from_chars(value.data(), end, seconds).ptr != end || seconds < 1) {
    fail("{} is {:?}, but it must be a positive whole number of seconds", name, value);
  }
  return seconds;
}

std::string read_token(const fs::path& file) {
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  std::error_code ignored;
  if (token.empty() && fs::exists(file, ignored)) token = read_text_file(file);
  // A line break would end the header that carries it.
  std::erase_if(token, [](unsigned char c) { return std::isspace(c) != 0; });
  return token;
}

// Branches and tags may have slashes and more: "refs/pr/1", "v1.0+fix".
bool is_revision(const std::string& revision) {
  const fs::path path = revision;
  return path.has_filename() && path.is_relative() &&
         std::none_of(path.begin(), path.end(), [](const fs::path& part) { return part.native().starts_with('.'); }) &&
         std::ranges::none_of(revision, [](unsigned char c) { return c <= ' '; });
}

}  // namespace

bool is_plain_name(std::string_view name) {
  constexpr size_t longest = 96;
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !name.empty() && name.size() <= longest && name[0] != '.' && name[0] != '-' &&
         std::ranges::all_of(name, allowed);
}

bool is_commit(std::string_view revision) {
  return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

ModelId parse_model_id(std::string_view text) {
  const size_t at = text.find('@');
  const std::string_view repository = text.substr(0, at);
  const std::string revision(at == std::string_view::npos ? "main" : text.substr(at + 1));
  const size_t slash = repository.find('/');
  // The cache writes the slash as "--".
  if (slash == std::string_view::npos || !is_plain_name(repository.substr(0, slash)) ||
      !is_plain_name(repository.substr(slash + 1)) || repository.find("--") != std::string_view::npos ||
      !is_revision(revision)) {
    fail("{:?} is neither a folder nor a Hugging Face id of the form org/name[@revision]", text);
  }
  return {std::string(repository), revision};
}

HubSettings read_hub_settings() {
  const fs::path user_cache = path_variable({"XDG_CACHE_HOME"}, fs::path(variable({"HOME"})) / ".cache");
  const fs::path home = path_variable({"HF_HOME"}, user_cache / "huggingface");
  std::string endpoint = variable({"HF_ENDPOINT"});
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  std::string offline = variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  std::ranges::transform(offline, offline.begin(), [](unsigned char c) { return std::tolower(c); });
  return {
      .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .endpoint = endpoint.empty() ? "https://huggingface.co" : endpoint,
      .token = read_token(path_variable({"HF_TOKEN_PATH"}, home / "token")),
      .ca_file = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE"}),
      .offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true",
      .lookup_timeout_s = seconds_variable("HF_HUB_ETAG_TIMEOUT", 10),
      .download_timeout_s = seconds_variable("HF_HUB_DOWNLOAD_TIMEOUT", 30),
  };
}

}  // namespace tessera
