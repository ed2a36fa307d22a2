#include "checkpoint/hub.h"

#include <vector>

#include "base/format.h"
#include "checkpoint/descriptor.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/hub_client.h"
#include "checkpoint/hub_settings.h"
#include "checkpoint/quantization_plan.h"
#include "checkpoint/safetensors.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

// Whatever else the tokenizer and the chat template read, if it exists.
constexpr const char* tokenizer_companions[] = {
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
};

// A snapshot that was copied or mounted without its blobs has such links, which would pass for files that it lacks.
void refuse_broken_links(const fs::path& folder, const ModelParts& parts) {
  std::vector<const char*> names;
  if (parts.config) names = {"config.json", "generation_config.json", modelopt_settings_file};
  if (parts.tokenizer) {
    names.push_back("tokenizer.json");
    for (const char* name : tokenizer_companions) names.push_back(name);
  }
  for (const char* name : names) refuse_broken_link(folder / name);
}

// Brings files of one commit into the cache. Offline it can only see what is there.
class Snapshot {
 public:
  Snapshot(const HubSettings& settings, const ModelId& id, const Progress& progress, const Waiting& waiting)
      : settings_(settings),
        id_(id),
        progress_(progress),
        waiting_(waiting),
        cache_(settings.cache, id.repository),
        client_(settings, id.repository) {}

  // Each part's main file comes after its companions, so that having it offline means having them.
  fs::path gather(const ModelParts& parts) {
    choose_commit(parts.config || !parts.tokenizer ? "config.json" : "tokenizer.json");
    if (parts.config) {
      fetch("generation_config.json");
      fetch(modelopt_settings_file);
      require("config.json");
    }
    if (parts.tokenizer) {
      for (const char* name : tokenizer_companions) fetch(name);
      if (!fetch("tokenizer.json")) fail_if_unknown("tokenizer.json");
    }
    if (parts.weights) gather_weights();
    cache_.note_commit(id_.revision, commit_);
    return folder();
  }

 private:
  fs::path folder() const { return cache_.snapshot(commit_); }

  // Asks the hub which commit the revision names now. Whatever goes wrong, a cached one will do.
  void choose_commit(const std::string& probe) {
    try {
      if (settings_.offline) fail("HF_HUB_OFFLINE forbids downloading {}. Unset it, or give a folder.", id_.repository);
      commit_ = client_.look_up(id_.revision, probe).commit;
      if (commit_.empty()) {
        fail("{} is not a folder, and {} has no such model with {} at revision {:?}. Check the spelling.",
             id_.repository, settings_.endpoint, probe, id_.revision);
      }
    } catch (const Error& error) {
      commit_ = cache_.find_commit(id_.revision).value_or("");
      if (commit_.empty()) throw;
      offline_reason_ = error.what();
    }
  }

  // Returns whether the snapshot now has the file.
  bool fetch(const std::string& name) {
    if (fs::exists(folder() / name)) return true;
    if (!offline_reason_.empty() || cache_.is_known_missing(commit_, name)) return false;
    RemoteFile file = client_.look_up(commit_, name);
    if (!file.exists) {
      if (file.commit == commit_) cache_.note_missing(commit_, name);
      return false;
    }
    file.commit = commit_;
    cache_.add(file, waiting_, [&](const fs::path& partial) { client_.download(file, partial, progress_); });
    return true;
  }

  // For a file that `fetch` did not find, which offline may only mean that it was never downloaded.
  void fail_if_unknown(const std::string& name) const {
    if (!offline_reason_.empty() && !cache_.is_known_missing(commit_, name)) {
      fail("{:?} is not in the cache, and {}", name, offline_reason_);
    }
  }

  void require(const std::string& name) {
    if (fetch(name)) return;
    fail_if_unknown(name);
    fail("{} has no {:?}. Use a model as transformers saves it, with safetensors weights.", id_.repository, name);
  }

  void gather_weights() {
    if (!fs::exists(folder() / shard_index_file) && fetch(single_weights_file)) return;
    if (fetch(shard_index_file)) {
      for (const std::string& shard : read_shard_names(folder() / shard_index_file)) require(shard);
      return;
    }
    fail_if_unknown(single_weights_file);
    fail_if_unknown(shard_index_file);
    fail("{} has no safetensors weights, and .bin and .gguf files are not supported. Use a copy of the model that has.",
         id_.repository);
  }

  const HubSettings& settings_;
  const ModelId& id_;
  const Progress& progress_;
  const Waiting& waiting_;
  HubCache cache_;
  HubClient client_;
  std::string commit_;
  std::string offline_reason_;  // empty while the hub answers
};

}  // namespace

fs::path resolve_model(std::string_view model, const ModelParts& parts, const Progress& progress,
                       const Waiting& waiting) {
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) {
    refuse_broken_links(model, parts);
    return model;
  }
  if (fs::exists(model, ignored)) {
    fail("{} is a file. Give the folder that holds config.json and the safetensors weights.", model);
  }
  const ModelId id = parse_model_id(model);
  const HubSettings settings = read_hub_settings();
  try {
    return Snapshot(settings, id, progress, waiting).gather(parts);
  } catch (const fs::filesystem_error& error) {
    fail("cannot use the model cache at {}: {}. Set HF_HOME to a folder that you can write to.", error.path1().string(),
         error.code().message());
  }
}

}  // namespace tessera
