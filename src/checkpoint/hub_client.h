// Asks the hub about one repository's files and downloads them. It uses only /resolve/ addresses, which mirrors serve.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "checkpoint/http.h"
#include "checkpoint/hub_settings.h"
#include "tessera/progress.h"

namespace tessera {

struct RemoteFile {
  std::string name;
  bool exists = false;
  std::string commit;  // for a missing file, empty unless the hub vouches that this commit lacks it
  std::string etag;    // names the contents; safe as a file name
  int64_t bytes = 0;
};

class HubClient {
 public:
  HubClient(HubSettings settings, std::string repository);

  RemoteFile look_up(const std::string& revision, const std::string& name);

  // Goes on from what `partial` already holds. On return that is the whole file, and on the disk.
  void download(const RemoteFile& file, const std::filesystem::path& partial, const Progress& progress);

 private:
  std::string url(const std::string& revision, const std::string& name) const;
  HttpResponse send(HttpRequest request);
  [[noreturn]] void fail_refused(const HttpResponse& response, const std::string& revision) const;

  HubSettings settings_;
  std::string repository_;
  HttpClient http_;
};

}  // namespace tessera
