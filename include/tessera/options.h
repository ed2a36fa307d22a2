// The engine's settings, named as the command line's flags. One that is left unset is chosen for the device.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tessera/logger.h"
#include "tessera/progress.h"

namespace tessera {

// One finished step. The whole batch decoded in it if `num_decodes` is the batch size.
struct StepRecord {
  std::chrono::steady_clock::time_point finished_at;
  // Wall-clock time since the step before it finished or, if that is later, since it was planned.
  std::chrono::steady_clock::duration duration{};
  int32_t num_tokens = 0;
  int32_t num_sequences = 0;
  int32_t num_decodes = 0;  // sequences that computed nothing but their newest output token, and its drafts
};

struct AdapterOption {
  std::string name;
  std::string folder;  // as PEFT saves it: LoRA or prompt tuning
};

struct EngineOptions {
  std::string device = "auto";  // auto, cpu, cuda or cuda:N
  std::string dtype = "auto";   // auto, bf16, fp16 or fp32
  std::optional<int32_t> max_context;
  std::optional<int32_t> max_batch;
  std::optional<int32_t> max_step_tokens;
  std::optional<int64_t> kv_tokens;
  double memory_fraction = 0.9;  // of the device's free memory
  std::optional<int32_t> page_size;
  bool prefix_cache = true;
  std::optional<int32_t> threads;  // of the CPU back end
  bool cuda_graphs = true;
  bool deterministic = false;  // as the CPU always is
  bool random_weights = false;
  std::string quantize;               // empty, fp8, int8, w8a16, w4a16 or w4a8
  std::optional<int32_t> group_size;  // of `quantize`
  std::string kv_dtype = "auto";      // auto, fp8 or int8
  std::optional<int32_t> attention_window;
  std::string draft;                    // empty, "ngram", or a model: a folder or a Hugging Face id
  std::optional<int32_t> draft_tokens;  // the most that one step checks for a sequence, whoever made them: 1 to 16
  std::vector<AdapterOption> adapters;
  std::optional<int32_t> max_beam_width;  // 1 to 64; by default the most that --max-batch allows
  int32_t tp = 1;                         // ranks that share each layer
  int32_t pp = 1;                         // stages, each of `tp` ranks and some consecutive layers
  std::vector<int32_t> devices;           // the GPU of each rank on a machine; empty counts up from `device`

  // The rest are not flags.

  // How many ids the tokenizer has. Ids from here on pad the model's vocabulary, and are never sampled. By
  // default it is read from tokenizer.json, if there is one.
  std::optional<int32_t> num_token_ids;
  // No part of the API. 2 keeps the host a step ahead of a GPU. The CPU computes in the caller's time, and gets 1.
  std::optional<int32_t> plans_outstanding;
  // No part of the API. How long a step waits for a constraint's mask. A later one's choice sits out until it comes.
  std::chrono::steady_clock::duration mask_patience = std::chrono::milliseconds(10);
  // Rows kept on the device for the `prompt_table`s of running requests.
  int32_t max_virtual_tokens = 0;
  // By default, warnings and errors go to standard error. What was chosen is announced at LogLevel::info.
  Logger logger;
  // Called by the constructor, on its thread, as files download and weights load.
  Progress on_load_progress;
  // Called on the step thread, before the step's events are delivered. It must be quick and not throw.
  std::function<void(const StepRecord&)> on_step;
  // Called once, on a thread of its own, with the error that open requests get because a rank is lost.
  std::function<void(const std::string&)> on_lost_rank;
};

}  // namespace tessera
