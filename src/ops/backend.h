// What a device must do to run a model. Work is enqueued in order, from one thread at a time; operations never
// allocate or wait.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ops/operations.h"
#include "ops/sampling.h"
#include "tessera/stream.h"

namespace tessera {

struct DeviceInfo {
  std::string name;
  bool is_gpu = false;
  int64_t free_bytes = 0;
};

// Rows of a weight as a checkpoint stores them, in host memory of any alignment. One of the strides is 1.
struct HostRows {
  const void* data = nullptr;
  DType dtype = DType::bf16;
  int32_t num_rows = 0;
  int64_t row_stride = 0;  // in elements
  int64_t column_stride = 1;
};

// What a back end must know of a model to check that it can run it and to size its scratch memory.
struct Workload {
  DType dtype = DType::bf16;
  Heads heads;
  int32_t width = 0;  // of the residual
  int32_t page_size = 0;
  StepLimits limits;
  int32_t vocab_size = 0;
  std::optional<DType> kv_dtype;     // fp8 or int8; without it, `dtype`
  std::array<int32_t, 2> windows{};  // each layer's attention window is one of these; 0 is none
  int32_t max_ordered_inputs = 0;    // of any Linear with an `input_order`
  int32_t num_experts = 0;
  int32_t num_chosen_experts = 0;
  bool deterministic = false;  // a token's results may not depend on what else is in its step, to the last bit
};

// Everything that the launches of a forward pass depend on.
struct GraphKey {
  int32_t num_tokens = 0;
  int32_t num_samples = 0;
  bool single_tokens = false;
  int32_t variant = 0;  // tells apart passes of one shape that enqueue other operations: with adapters, say

  auto operator<=>(const GraphKey&) const = default;
};

class Backend : public Sampling {
 public:
  // Start-up.
  virtual DeviceInfo info() const = 0;
  // All of its work is in this stream's order, and all of its memory in this stream's counters.
  virtual const Stream& stream() const = 0;
  virtual DType activation_dtype(DType weight_dtype) const = 0;
  // What this back end multiplies a weight by. With `none`, a weight that takes codes reads the plain rows instead.
  virtual InputCodes input_codes(const Quantization& how) const { return how.input; }
  // Throws an Error that names whatever this back end cannot run.
  virtual int64_t scratch_bytes(const Workload& workload) const = 0;
  // Gives the back end its piece of the workspace, before any operation.
  virtual void configure(const Workload& workload, void* scratch) = 0;
  virtual Buffer allocate(int64_t bytes) = 0;
  // For weights, which fill all of it at once, and for a KV cache, which fills slowly and from many places.
  virtual Buffer allocate_weights(int64_t bytes) { return allocate(bytes); }
  virtual Buffer allocate_cache(int64_t bytes) { return allocate(bytes); }
  // Host memory that `upload` and `download` reach without waiting.
  virtual Buffer allocate_staging(int64_t bytes) = 0;

  // Weights. `weight_bytes` ignores `weight.data`. Each row is packed exactly once; the source may go on return.
  // `weight_bytes` throws an Error for a quantization that this back end cannot run. Plain or random rows that go into
  // a quantized weight are rounded with nearest_scale() and nearest_code().
  virtual int64_t weight_bytes(const Weight& weight) const = 0;
  virtual void pack_rows(const Weight& weight, int32_t first_row, const HostRows& rows) = 0;
  virtual void pack_codes(const Weight& weight, int32_t first_row, const HostCodes& rows) = 0;
  // Element (row, column) becomes random_weight(seed, row, column, deviation).
  virtual void randomize(const Weight& weight, uint64_t seed, float deviation) = 0;

  // Copies. Staging memory must stay untouched until a later marker is reached; with other host memory the call
  // waits until it is done with it.
  virtual void upload(void* to, const void* from_host, int64_t bytes) = 0;
  virtual void download(void* to_host, const void* from, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;

  // `wait` returns once the work enqueued before the marker's last `mark` is done, and throws if the device failed.
  static constexpr int num_markers = 8;
  virtual void mark(int marker) = 0;
  virtual void wait(int marker) = 0;

  // Has the effect of `enqueue()`, which may call only operations. A back end may record them the first time that it
  // sees a key and replay them afterwards.
  virtual void run_graph(const GraphKey& key, const std::function<void()>& enqueue) = 0;

  // Operations. `prepare` completes a batch, and comes before any other operation on it.
  virtual void prepare(const Batch& batch) = 0;
  virtual void embed(const Embed& op) = 0;
  virtual void add_norm(const AddNorm& op) = 0;
  virtual void linear(const Linear& op) = 0;
  virtual void rope_angles(const RopeAngles& op) = 0;
  virtual void rope_store(const RopeStore& op) = 0;
  virtual void attention(const Attention& op) = 0;
  // Has the effect of those two, but may leave the queries in `qkv` as they were.
  virtual void store_and_attend(const RopeStore& store, const Attention& op) { rope_store(store), attention(op); }
  virtual void route(const Route& op) = 0;
  virtual void combine(const Combine& op) = 0;
  virtual void adapt(const Adapt& op) = 0;
  virtual void copy_pages(const CopyPages& op) = 0;
};

}  // namespace tessera
