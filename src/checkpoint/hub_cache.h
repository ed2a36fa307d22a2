// One repository's part of huggingface_hub's cache, which both programs may use at once:
//
//   models--org--name/blobs/ETAG               a file's contents; ETAG.tessera.incomplete until they are whole
//                     snapshots/COMMIT/FILE    a relative link to a blob
//                     .no_exist/COMMIT/FILE    says that the commit has no such file
//                     refs/REVISION            holds a commit
//   .locks/models--org--name/ETAG.lock         held while a blob is written
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "checkpoint/hub.h"
#include "checkpoint/hub_client.h"

namespace tessera {

class HubCache {
 public:
  HubCache(const std::filesystem::path& root, const std::string& repository);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  // The commit that the revision named when it was last used, if that has a snapshot.
  std::optional<std::string> find_commit(const std::string& revision) const;
  void note_commit(const std::string& revision, const std::string& commit) const;

  bool is_known_missing(const std::string& commit, const std::string& name) const;
  void note_missing(const std::string& commit, const std::string& name) const;

  // Puts the file in its commit's snapshot. Unless its contents are here already, `download` must complete them at the
  // path that it is given.
  void add(const RemoteFile& file, const Waiting& waiting,
           const std::function<void(const std::filesystem::path&)>& download) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace tessera
