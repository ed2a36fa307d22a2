// Divides a model between ranks. A rank's shard is a smaller model, which the same code lays out, loads and runs.
#pragma once

#include <cstdint>
#include <vector>

#include "model/spec.h"

namespace tessera {

inline constexpr int32_t max_ranks = 1024;

// Throws an Error that gives the reason, and the values that would do, if the model cannot be divided so.
void check_split(const ModelSpec& whole, int32_t tp, int32_t pp);

// The first layer of each stage, and then the number of layers. Stages weigh as nearly the same as they can, with the
// embedding table in the first and the head in the last.
std::vector<int32_t> stage_bounds(const ModelSpec& whole, int32_t pp);

// For a split that passes `check_split`. The only rank of a world has the whole model.
ModelSpec shard_of(const ModelSpec& whole, const World& world);

// A rank's rows of the embedding table and the head.
struct IdRange {
  int32_t first = 0;
  int32_t count = 0;
  int32_t padded_count = 0;  // the same in every rank; only the last may have fewer ids
};

IdRange ids_of(const ModelSpec& spec);

// These projections are divided by their inputs, so each rank computes a part of every sum. The others are divided by
// their outputs.
constexpr bool divides_inputs(Site site) { return site == Site::attention_out || site == Site::mlp_out; }

}  // namespace tessera
