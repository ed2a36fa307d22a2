// Brings a model up on several ranks. Rank 0 tells the others what to load, and plans the memory of all.
#pragma once

#include <filesystem>
#include <optional>

#include "engine/loaded_model.h"
#include "ranks/steps.h"

namespace tessera {

// Rank 0's hold on the others. They stay for another engine when it is destroyed, or if it fails to load.
class Ranks {
 public:
  // Gives `model`, which must outlive this object, its back end and rank 0's shard. `files` are left as that shard's.
  Ranks(const std::filesystem::path& folder, EngineFiles& files, const EngineOptions& options, LoadedModel& model);
  ~Ranks();

  StepRunner& runner() { return *leader_; }
  // Throws an Error if a rank is lost, even an idle one.
  void check() const { job_.check(); }

 private:
  void release();

  Job& job_;
  std::optional<Leader> leader_;
};

// If these options ask for several ranks, and a launcher has started this process as one above 0, calls `follow`.
void follow_unless_first(const EngineOptions& options);

// Runs shards of whatever rank 0 loads, and ends the process when that one ends.
[[noreturn]] void follow();

}  // namespace tessera
