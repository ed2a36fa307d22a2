// How a model is divided between processes, and the place of one of them.
#pragma once

#include <cstdint>
#include <vector>

namespace tessera {

// Ranks are numbered a stage at a time: rank = pipeline_rank * tp + tensor_rank.
struct World {
  int32_t tp = 1;  // ranks that share each layer
  int32_t pp = 1;  // stages
  int32_t rank = 0;

  constexpr int32_t size() const { return tp * pp; }
  constexpr int32_t tensor_rank() const { return rank % tp; }
  constexpr int32_t pipeline_rank() const { return rank / tp; }
  constexpr bool is_first_stage() const { return pipeline_rank() == 0; }
  constexpr bool is_last_stage() const { return pipeline_rank() == pp - 1; }

  // The ranks of this one's stage.
  std::vector<int32_t> tensor_group() const { return ranks(pipeline_rank() * tp, 1, tp); }
  // The ranks that hold this one's place in each stage, from the first on.
  std::vector<int32_t> pipeline_group() const { return ranks(tensor_rank(), tp, pp); }

 private:
  static std::vector<int32_t> ranks(int32_t first, int32_t step, int32_t count) {
    std::vector<int32_t> group(count);
    for (int32_t index = 0; index < count; ++index) group[index] = first + index * step;
    return group;
  }
};

}  // namespace tessera
