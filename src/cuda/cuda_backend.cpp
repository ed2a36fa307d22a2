// The Hopper back end's host side: the device, its memory, one stream, and graphs.
#include "cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <exception>
#include <map>

#include "base/format.h"
#include "cuda/all_reduce.h"
#include "cuda/kernels.h"
#include "cuda/packed_weight.h"
#include "cuda/stream.h"

namespace tessera {
namespace cuda {
namespace {

template <auto destroy>
struct Destroy {
  void operator()(auto* handle) const { destroy(handle); }
};

using Graph = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using GraphInstance = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

// Says why the device cannot be used, if so.
cudaDeviceProp open_device(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "starting");
  if (properties.major != 9) {
    fail("{} has compute capability {}.{}, but Tessera's kernels need Hopper (9.0). Pass --device cpu.",
         static_cast<const char*>(properties.name), properties.major, properties.minor);
  }
  check(cudaSetDevice(index), "starting");
  return properties;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Stream& stream)
      : index_(stream.gpu().value()),
        properties_(open_device(index_)),
        stream_(stream),
        queue_(native_handle(stream), describe_chip(index_)) {}

  const Stream& stream() const override { return stream_; }

  Queue& queue() {
    select();
    return queue_;
  }

  DeviceInfo info() const override {
    size_t free_bytes = 0, total_bytes = 0;
    select();
    check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring its memory");
    return {properties_.name, true, static_cast<int64_t>(free_bytes)};
  }

  DType activation_dtype(DType weight_dtype) const override { return weight_dtype; }

  int64_t scratch_bytes(const Workload& workload) const override {
    check_supported(workload);
    Workspace measure;
    AttentionWork::carve(measure, workload, queue_.num_sms());
    carve_reordered(measure, workload);
    return measure.used_bytes();
  }

  void configure(const Workload& workload, void* scratch) override {
    Workspace memory(scratch);
    work_ = AttentionWork::carve(memory, workload, queue_.num_sms());
    reordered_ = carve_reordered(memory, workload);
    deterministic_ = workload.deterministic;
    graphs_.clear();
    landing_.reset();
  }

  Buffer allocate(int64_t bytes) override { return stream_.allocate(bytes, Memory::device); }
  Buffer allocate_staging(int64_t bytes) override { return stream_.allocate(bytes, Memory::pinned); }

  int64_t weight_bytes(const Weight& weight) const override {
    if (weight.num_inputs % 8 != 0) {
      fail("the GPU needs layer widths that are multiples of 8, but this model has one of {}. Pass --device cpu.",
           weight.num_inputs);
    }
    const Quantization& how = weight.quantization;
    if (how.input == InputCodes::fp8 && how.group_size % 128 != 0) {
      fail("with FP8 inputs the GPU needs groups that are multiples of 128, but this model's have {}. Use w4a16.",
           how.group_size);
    }
    return blocks_of(weight).bytes();
  }

  // The rows go up in pieces, and a kernel converts and reorders each.
  void pack_rows(const Weight& weight, int32_t first_row, const HostRows& rows) override {
    const int64_t element_bytes = size_of(rows.dtype), row_bytes = weight.num_inputs * element_bytes;
    if (!landing_) landing_ = allocate(landing_bytes);
    const auto rows_per_piece = static_cast<int32_t>(landing_bytes / row_bytes);
    const bool transposed = rows.column_stride != 1;
    for (int32_t done = 0; done < rows.num_rows; done += rows_per_piece) {
      const int32_t count = std::min(rows_per_piece, rows.num_rows - done);
      const int64_t line = transposed ? count : weight.num_inputs, num_lines = transposed ? weight.num_inputs : count;
      const int64_t line_stride = transposed ? rows.column_stride : std::max(rows.row_stride, line);
      check(cudaMemcpy2DAsync(landing_.get(), line * element_bytes,
                              static_cast<const std::byte*>(rows.data) + done * rows.row_stride * element_bytes,
                              line_stride * element_bytes, line * element_bytes, num_lines, cudaMemcpyHostToDevice,
                              queue().stream()),
            "loading weights");
      cuda::pack_rows(queue_, weight, first_row + done,
                      {landing_.get(), rows.dtype, count, transposed ? 1 : line, transposed ? line : 1});
    }
  }

  void pack_codes(const Weight& weight, int32_t first_row, const HostCodes& rows) override {
    const int64_t num_groups = weight.quantization.num_groups(weight.num_inputs);
    if (!landing_) landing_ = allocate(landing_bytes);
    const auto rows_per_piece =
        static_cast<int32_t>((landing_bytes - 3 * Workspace::alignment_bytes) / (weight.num_inputs + 5 * num_groups));
    for (int32_t done = 0; done < rows.num_rows; done += rows_per_piece) {
      const int32_t count = std::min(rows_per_piece, rows.num_rows - done);
      Workspace landing(landing_.get());
      const auto send = [&]<class T>(const T* from, int64_t per_row) -> const T* {
        if (from == nullptr) return nullptr;
        T* to = landing.take<T>(count * per_row);
        upload(to, from + done * per_row, count * per_row * sizeof(T));
        return to;
      };
      cuda::pack_codes(queue_, weight, first_row + done,
                       {send(rows.codes, weight.num_inputs), send(rows.scales, num_groups),
                        send(rows.zero_points, num_groups), count});
    }
  }

  void randomize(const Weight& weight, uint64_t seed, float deviation) override {
    cuda::randomize(queue(), weight, seed, deviation);
  }

  void upload(void* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, int64_t bytes) override { copy(to, from, bytes); }

  void copy(void* to, const void* from, int64_t bytes) override {
    stream_.copy(to, from, bytes);
    queue_.fence();
  }

  void mark(int marker) override { stream_.record(markers_.at(marker)); }
  void wait(int marker) override { markers_.at(marker).synchronize(); }

  void run_graph(const GraphKey& key, const std::function<void()>& enqueue) override {
    GraphInstance& instance = graphs_[key];
    if (!instance) instance = capture(enqueue);
    check(cudaGraphLaunch(instance.get(), queue().stream()), "launching a graph");
    queue_.fence();
  }

  void prepare(const Batch& batch) override { cuda::prepare(queue(), batch, work_); }
  void embed(const Embed& op) override { cuda::embed(queue(), op); }
  void add_norm(const AddNorm& op) override { cuda::add_norm(queue(), op); }
  void rope_angles(const RopeAngles& op) override { cuda::rope_angles(queue(), op); }
  void rope_store(const RopeStore& op) override { cuda::rope_store(queue(), op); }
  void attention(const Attention& op) override { cuda::attention(queue(), op, work_); }
  void route(const Route& op) override { cuda::route(queue(), op); }
  void combine(const Combine& op) override { cuda::combine(queue(), op); }
  void adapt(const Adapt& op) override { cuda::adapt(queue(), op, deterministic_); }
  void copy_pages(const CopyPages& op) override { cuda::copy_pages(queue(), op); }
  void edit_logits(const EditLogits& op) override { cuda::edit_logits(queue(), op); }
  void find_candidates(const FindCandidates& op) override { cuda::find_candidates(queue(), op); }
  void sample(const Sample& op) override { cuda::sample(queue(), op); }
  void score(const Score& op) override { cuda::score(queue(), op); }

  void linear(const Linear& op) override {
    cuda::linear(queue(), op, plan_gemm(op.out.num_rows, blocks_of(op.weight), queue_.chip(), !deterministic_),
                 reordered_);
  }

 private:
  static constexpr int64_t landing_bytes = 16 << 20;

  static void* carve_reordered(Workspace& memory, const Workload& workload) {
    return memory.take<uint16_t>(int64_t{workload.limits.max_tokens} * round_up(workload.max_ordered_inputs, 128));
  }

  static void check_supported(const Workload& workload) {
    if (workload.dtype == DType::fp32) fail("the GPU runs bf16 and fp16. Pass --dtype bf16, or --device cpu for fp32.");
    if (workload.width % 8 != 0 || workload.width > max_norm_width) {
      fail("the GPU runs hidden sizes that are multiples of 8 up to {}, but this model's is {}. Pass --device cpu.",
           max_norm_width, workload.width);
    }
    if (workload.vocab_size > max_vocab_size) {
      fail("the GPU runs vocabularies of up to {} tokens, but this model's has {}. Pass --device cpu.", max_vocab_size,
           workload.vocab_size);
    }
    if (workload.num_experts > max_experts || workload.num_chosen_experts > max_chosen_experts) {
      fail("the GPU chooses up to {} of {} experts, but this model chooses {} of {}. Pass --device cpu.",
           max_chosen_experts, max_experts, workload.num_chosen_experts, workload.num_experts);
    }
    if (int64_t{workload.limits.max_tokens} * workload.num_chosen_experts > max_sorted_rows) {
      fail("the GPU routes at most {} of this model's tokens in a step. Lower --max-step-tokens.",
           max_sorted_rows / workload.num_chosen_experts);
    }
    check_attention_supported(workload);
  }

  // CUDA's current device belongs to the calling thread, and any thread may call.
  void select() const { check(cudaSetDevice(index_), "running"); }

  GraphInstance capture(const std::function<void()>& enqueue) {
    const char* doing = "recording a graph";
    check(cudaStreamBeginCapture(queue().stream(), cudaStreamCaptureModeThreadLocal), doing);
    queue_.fence();
    std::exception_ptr failure;
    try {
      enqueue();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t recorded = nullptr;
    const cudaError_t status = cudaStreamEndCapture(queue_.stream(), &recorded);
    const Graph graph(recorded);
    if (failure) std::rethrow_exception(failure);
    check(status, doing);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiate(&instance, graph.get()), doing);
    return GraphInstance(instance);
  }

  int index_;
  cudaDeviceProp properties_;
  Stream stream_;
  Queue queue_;
  std::array<StreamEvent, num_markers> markers_;
  std::map<GraphKey, GraphInstance> graphs_;
  AttentionWork work_;
  bool deterministic_ = false;
  void* reordered_ = nullptr;  // the input of a Linear that has an order
  Buffer landing_;             // for weights on their way in
};

}  // namespace

Queue& queue_of(Backend& backend) { return dynamic_cast<CudaBackend&>(backend).queue(); }

}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(int device_index) {
  return make_cuda_backend(cuda::open_stream(device_index, 0, cuda::DeviceMemory::direct));
}

std::unique_ptr<Backend> make_cuda_backend(const Stream& stream) { return std::make_unique<cuda::CudaBackend>(stream); }

}  // namespace tessera
