// The GPU back end's host side: the device, the choice of its kernels, its memory, one stream, and graphs.
#include "cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <exception>
#include <map>

#include "base/format.h"
#include "cuda/all_reduce.h"
#include "cuda/packed_weight.h"
#include "cuda/sm80/kernels.h"
#include "cuda/stream.h"
#include "tessera/tile/arch/gpu_path.h"

namespace tessera {
namespace cuda {
namespace {

template <auto destroy>
struct Destroy {
  void operator()(auto* handle) const { destroy(handle); }
};

using Graph = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using GraphInstance = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

struct Scratch {
  AttentionWork attention;
  void* reordered = nullptr;  // the input of a Linear that has an order
  SplitMemory splits;
};

// Says why the device cannot be used, if so.
cudaDeviceProp open_device(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "starting");
  if (properties.major < 8) {
    fail("{} has compute capability {}.{}, but Tessera's kernels need 8.0 or later. Pass --device cpu.",
         static_cast<const char*>(properties.name), properties.major, properties.minor);
  }
  check(cudaSetDevice(index), "starting");
  return properties;
}

// For 16-bit models. Hopper's code runs on no other chip, not even a later one.
Path choose_path(const cudaDeviceProp& properties) {
  using tile::detail::GpuPath;
  const GpuPath requested = tile::detail::requested_gpu_path();
  if (requested == GpuPath::unknown) throw Error(tile::detail::unknown_gpu_path);
  if (requested == GpuPath::sm90 && properties.major != 9) {
    fail("TESSERA_GPU_PATH is sm90, but {} has compute capability {}.{}. Unset it.",
         static_cast<const char*>(properties.name), properties.major, properties.minor);
  }
  return properties.major == 9 && requested != GpuPath::sm80 ? Path::sm90 : Path::sm80;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Stream& stream)
      : index_(stream.gpu().value()),
        properties_(open_device(index_)),
        path_(choose_path(properties_)),
        stream_(stream),
        queue_(native_handle(stream), describe_chip(index_, path_)),
        sm80_queue_(queue_.stream(), queue_.chip()) {}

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

  InputCodes input_codes(const Quantization& how) const override {
    return path_ == Path::sm80 ? sm80_input_codes(how) : how.input;
  }

  int64_t scratch_bytes(const Workload& workload) const override {
    check_supported(workload);
    Workspace measure;
    carve(measure, workload);
    return measure.used_bytes();
  }

  void configure(const Workload& workload, void* scratch) override {
    Workspace memory(scratch);
    scratch_ = carve(memory, workload);
    if (uint32_t* counts = scratch_.splits.num_finished) {
      check(cudaMemsetAsync(counts, 0, SplitMemory::num_counts(queue_.num_sms()) * sizeof *counts, queue().stream()),
            "starting");
    }
    dtype_ = workload.dtype;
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
    if (weight.dtype == DType::fp32 && how.codes != Codes::none) {
      fail("the GPU runs quantized weights in bf16 and fp16. Pass --dtype bf16, or --device cpu for fp32.");
    }
    if (input_codes(how) == InputCodes::fp8 && how.group_size % 128 != 0) {
      fail("with FP8 inputs the GPU needs groups that are multiples of 128, but this model's have {}. Use w4a16.",
           how.group_size);
    }
    return blocks_of(as_packed(weight)).bytes();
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
      const HostRows landed{landing_.get(), rows.dtype, count, transposed ? 1 : line, transposed ? line : 1};
      on_path(weight.dtype, [&](auto& queue) { cuda::pack_rows(queue, as_packed(weight), first_row + done, landed); });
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
      const HostCodes landed{send(rows.codes, weight.num_inputs), send(rows.scales, num_groups),
                             send(rows.zero_points, num_groups), count};
      on_path(weight.dtype, [&](auto& queue) { cuda::pack_codes(queue, as_packed(weight), first_row + done, landed); });
    }
  }

  void randomize(const Weight& weight, uint64_t seed, float deviation) override {
    on_path(weight.dtype, [&](auto& queue) { cuda::randomize(queue, as_packed(weight), seed, deviation); });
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

  void prepare(const Batch& batch) override {
    on_path(dtype_, [&](auto& queue) { cuda::prepare(queue, batch, scratch_.attention); });
  }
  void embed(const Embed& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::embed(queue, op); });
  }
  void add_norm(const AddNorm& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::add_norm(queue, op); });
  }
  void rope_angles(const RopeAngles& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::rope_angles(queue, op); });
  }
  void rope_store(const RopeStore& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::rope_store(queue, op); });
  }
  void attention(const Attention& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::attention(queue, op, scratch_.attention); });
  }
  void store_and_attend(const RopeStore& store, const Attention& op) override {
    if (runs_sm80(dtype_)) return Backend::store_and_attend(store, op);
    cuda::store_and_attend(queue(), store, op, scratch_.attention);
  }
  void route(const Route& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::route(queue, op); });
  }
  void combine(const Combine& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::combine(queue, op); });
  }
  void adapt(const Adapt& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::adapt(queue, op, deterministic_); });
  }
  void copy_pages(const CopyPages& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::copy_pages(queue, op); });
  }
  void edit_logits(const EditLogits& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::edit_logits(queue, op); });
  }
  void find_candidates(const FindCandidates& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::find_candidates(queue, op); });
  }
  void sample(const Sample& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::sample(queue, op); });
  }
  void score(const Score& op) override {
    on_path(dtype_, [&](auto& queue) { cuda::score(queue, op); });
  }

  void linear(const Linear& op) override {
    select();
    if (runs_sm80(dtype_)) return cuda::linear(sm80_queue_, op, scratch_.splits, scratch_.reordered);
    cuda::linear(queue_, op, plan_gemm(op.out.num_rows, blocks_of(op.weight), queue_.chip(), !deterministic_),
                 scratch_.reordered);
  }

  Sm80Queue* sm80_queue() {
    select();
    return path_ == Path::sm80 ? &sm80_queue_ : nullptr;
  }

 private:
  static constexpr int64_t landing_bytes = 16 << 20;

  bool runs_sm80(DType dtype) const { return path_ == Path::sm80 || dtype == DType::fp32; }

  Weight as_packed(const Weight& weight) const { return path_ == Path::sm80 ? sm80_weight(weight) : weight; }

  Scratch carve(Workspace& memory, const Workload& workload) const {
    const bool sm80 = runs_sm80(workload.dtype);
    const int64_t num_ordered = int64_t{workload.limits.max_tokens} * round_up(workload.max_ordered_inputs, 128);
    return {AttentionWork::carve(memory, workload, queue_.num_sms()),
            memory.take<std::byte>(num_ordered * size_of(workload.dtype)),
            sm80 && !workload.deterministic ? SplitMemory::carve(memory, queue_.num_sms()) : SplitMemory{}};
  }

  static void check_supported(const Workload& workload) {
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

  // Calls `enqueue` with the queue of the path that runs this type.
  void on_path(DType dtype, const auto& enqueue) {
    select();
    runs_sm80(dtype) ? enqueue(sm80_queue_) : enqueue(queue_);
  }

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
  Path path_;
  Stream stream_;
  Queue queue_;
  Sm80Queue sm80_queue_;  // on the same stream; its kernels never overlap, so it needs no fences
  std::array<StreamEvent, num_markers> markers_;
  std::map<GraphKey, GraphInstance> graphs_;
  Scratch scratch_;
  DType dtype_ = DType::bf16;
  bool deterministic_ = false;
  Buffer landing_;  // for weights on their way in
};

}  // namespace

Sm80Queue* sm80_queue_of(Backend& backend) { return dynamic_cast<CudaBackend&>(backend).sm80_queue(); }
Queue& queue_of(Backend& backend) { return dynamic_cast<CudaBackend&>(backend).queue(); }

}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(int device_index) {
  return make_cuda_backend(cuda::open_stream(device_index, 0, cuda::DeviceMemory::direct));
}

std::unique_ptr<Backend> make_cuda_backend(const Stream& stream) { return std::make_unique<cuda::CudaBackend>(stream); }

}  // namespace tessera
