#include "checkpoint/hub_cache.h"

#include <sys/file.h>

#include <fstream>

#include "base/files.h"
#include "checkpoint/descriptor.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

std::string folder_name(std::string repository) {
  return "models--" + repository.replace(repository.find('/'), 1, "--");
}

// Readers see the old contents or the new, never a part.
void replace_file(const fs::path& path, std::string_view contents) {
  fs::create_directories(path.parent_path());
  const fs::path temporary = format_text("{}.{}.tmp", path.string(), gettid());
  const Descriptor file(temporary, O_WRONLY | O_CREAT | O_TRUNC);
  if (write(file.number(), contents.data(), contents.size()) != std::ssize(contents)) fail_on_file("write", temporary);
  fs::rename(temporary, path);
}

}  // namespace

HubCache::HubCache(const fs::path& root, const std::string& repository)
    : folder_(root / folder_name(repository)), locks_(root / ".locks" / folder_name(repository)) {}

std::optional<std::string> HubCache::find_commit(const std::string& revision) const {
  const fs::path ref = folder_ / "refs" / revision;
  std::string commit = fs::is_regular_file(ref) ? read_text_file(ref) : revision;
  commit.erase(commit.find_last_not_of("\r\n") + 1);
  if (!is_commit(commit) || !fs::exists(snapshot(commit))) return {};
  return commit;
}

void HubCache::note_commit(const std::string& revision, const std::string& commit) const {
  if (revision != commit && find_commit(revision) != commit) replace_file(folder_ / "refs" / revision, commit);
}

bool HubCache::is_known_missing(const std::string& commit, const std::string& name) const {
  return fs::exists(folder_ / ".no_exist" / commit / name);
}

void HubCache::note_missing(const std::string& commit, const std::string& name) const {
  // The note only saves a request, so a read-only cache does without it.
  const fs::path note = folder_ / ".no_exist" / commit / name;
  std::error_code ignored;
  fs::create_directories(note.parent_path(), ignored);
  const std::ofstream empty_file(note);
}

void HubCache::add(const RemoteFile& file, const Waiting& waiting,
                   const std::function<void(const fs::path&)>& download) const {
  const fs::path blob = folder_ / "blobs" / file.etag;
  const fs::path link = snapshot(file.commit) / file.name;
  for (const fs::path& folder : {locks_, blob.parent_path(), link.parent_path()}) fs::create_directories(folder);

  const fs::path lock_path = locks_ / (file.etag + ".lock");
  const Descriptor lock(lock_path, O_RDWR | O_CREAT);
  if (flock(lock.number(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK && waiting) waiting(file.name);
    if (flock(lock.number(), LOCK_EX) != 0) fail_on_file("lock", lock_path);
  }

  if (!fs::exists(blob) || fs::file_size(blob) != static_cast<uint64_t>(file.bytes)) {
    // Never huggingface_hub's ETAG.incomplete: its parallel downloaders leave holes, which resuming would keep.
    const fs::path partial = blob.string() + ".tessera.incomplete";
    download(partial);
    fs::rename(partial, blob);
  }
  if (!fs::exists(link)) {
    fs::remove(link);  // in case it dangles
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
  }
}

}  // namespace tessera
