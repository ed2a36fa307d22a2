// Runs calibration text through the model's forward pass a layer at a time, and watches what each weight is given.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "calibrate/layer.h"
#include "model/forward.h"
#include "model/weights.h"

namespace tessera {

class Observer {
 public:
  // Configures the CPU back end, and embeds the windows, of which the first is the longest. `layout` is from
  // `load_vectors` in fp32.
  Observer(Backend& backend, Algebra& algebra, const Checkpoint& checkpoint, Layout& layout,
           std::vector<std::vector<int32_t>> windows);

  struct Pass {
    bool observe = false;   // fills in the layer's statistics
    bool products = false;  // those too
    bool advance = false;   // keeps the outputs for the next layer
  };

  // Runs every window through the layer, as its values now are. Calls `on_window` with the fraction that is done.
  void run(ObservedLayer& layer, const Pass& pass, const std::function<void(double)>& on_window);

 private:
  void carve(Workspace& workspace, const Workload& workload);
  Batch prepare(const std::vector<int32_t>& window);
  // Copies what one layer hands the next, to or from the activations.
  void transfer(size_t window, bool save);
  void watch_cache(const RopeStore& op, ObservedLayer& layer);

  Backend& backend_;
  Algebra& algebra_;
  const ModelSpec& spec_;
  Weights& weights_;
  std::vector<std::vector<int32_t>> windows_;
  std::vector<std::vector<std::byte>> states_;  // for each window

  Buffer memory_;  // holds the rest
  void* scratch_ = nullptr;
  Activations activations_;
  Batch batch_;
  KvLayer cache_;
  KvLayer keys_alone_;
  Matrix qkv_copy_;
};

}  // namespace tessera
