// Chooses between NCCL and our own all-reduce, and maps the peers' mailboxes for the latter.
#include "cuda/cuda_collectives.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <thread>

#include "base/format.h"
#include "cuda/all_reduce.h"
#include "cuda/nccl.h"
#include "cuda/sm80/kernels.h"

namespace tessera {
namespace cuda {
namespace {

constexpr const char* connecting = "connecting the ranks";

// Untimed estimates. A second round is worth it once one shot would send this much, and NCCL's many more blocks are
// worth a separate norm once each of ours would take several rows.
constexpr int64_t max_one_shot_sent_bytes = 2 << 20;
constexpr int32_t max_peer_rows = 4 * max_reduce_blocks;

enum class Method : uint8_t { automatic, nccl, one_shot, two_shot };

Method requested_method() {
  const char* value = std::getenv("TESSERA_ALL_REDUCE");
  const std::string_view name = value != nullptr ? value : "";
  if (name.empty()) return Method::automatic;
  if (name == "nccl") return Method::nccl;
  if (name == "one-shot") return Method::one_shot;
  if (name == "two-shot") return Method::two_shot;
  fail("TESSERA_ALL_REDUCE is {:?}. Set it to nccl, one-shot or two-shot, or unset it.", name);
}

template <class Value>
std::vector<Value> all_gather(const Peers& peers, const Value& own) {
  std::vector<Value> all(peers.count);
  std::memcpy(all.data(), peers.all_gather(std::as_bytes(std::span(&own, 1))).data(), all.size() * sizeof own);
  return all;
}

// Owns this rank's mailboxes, and its view of the others'.
class PeerMemory {
 public:
  // Null in every rank, unless each can map the memory of all.
  static std::unique_ptr<PeerMemory> connect(const Peers& peers, int32_t width) {
    auto memory = std::make_unique<PeerMemory>();
    Mailboxes& boxes = memory->boxes;
    boxes = {.rank = peers.index, .num_ranks = peers.count, .slot_bytes = round_up(width * 2, 128)};
    check(cudaHostAlloc(reinterpret_cast<void**>(&boxes.alarm), sizeof(Alarm), cudaHostAllocMapped), connecting);
    *boxes.alarm = Alarm::none;
    std::byte*& own = boxes.of_rank[peers.index];
    check(cudaMalloc(reinterpret_cast<void**>(&own), boxes.size_bytes()), connecting);
    check(cudaMemset(own, 0, boxes.size_bytes()), connecting);
    check(cudaDeviceSynchronize(), connecting);

    cudaIpcMemHandle_t handle{};
    bool works = cudaIpcGetMemHandle(&handle, own) == cudaSuccess;
    const std::vector<cudaIpcMemHandle_t> handles = all_gather(peers, handle);
    for (int32_t rank = 0; rank < peers.count && works; ++rank) {
      works = rank == peers.index || cudaIpcOpenMemHandle(reinterpret_cast<void**>(&boxes.of_rank[rank]), handles[rank],
                                                          cudaIpcMemLazyEnablePeerAccess) == cudaSuccess;
    }
    cudaGetLastError();
    return std::ranges::count(all_gather(peers, int{works}), 0) == 0 ? std::move(memory) : nullptr;
  }

  ~PeerMemory() {
    for (int32_t rank = 0; rank < boxes.num_ranks; ++rank) {
      if (boxes.of_rank[rank] != nullptr) (rank == boxes.rank ? cudaFree : cudaIpcCloseMemHandle)(boxes.of_rank[rank]);
    }
    cudaFreeHost(boxes.alarm);
  }

  std::atomic_ref<Alarm> alarm() const { return std::atomic_ref(*boxes.alarm); }

  Mailboxes boxes;
};

// NCCL refuses two ranks on one GPU of one host, so each claims a host of its own, and they meet over sockets.
void let_ranks_share_gpus(const CudaRanks& ranks) {
  setenv("NCCL_HOSTID", format_text("tessera-rank-{}", ranks.rank).c_str(), 1);
  if (ranks.is_one_machine) setenv("NCCL_IB_DISABLE", "1", 0);
}

class CudaCollectives final : public Collectives {
 public:
  CudaCollectives(Backend& backend, const CudaRanks& ranks)
      : backend_(backend),
        method_(requested_method()),
        num_ranks_(ranks.stage.count),
        stage_index_(ranks.pipeline.index),
        needs_rank_order_(ranks.deterministic && num_ranks_ > 2) {
    queue_of(backend);  // NCCL takes the thread's current device
    if (ranks.shares_gpus) let_ranks_share_gpus(ranks);
    if (ranks.is_one_machine) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (num_ranks_ > 1) connect_stage(ranks);
    if (ranks.pipeline.count > 1) pipeline_.emplace(ranks.pipeline);
    warm_up(ranks);
  }

  void localize(const LocalTokens& op) override {
    on_path([&](auto& queue) { cuda::localize(queue, op); });
  }

  void all_reduce(const Matrix& matrix) override {
    if (!reduce_with_peers({.delta = matrix})) stage_->all_reduce(matrix, fenced_stream());
  }

  void reduce_add_norm(const AddNorm& op) override {
    if (reduce_with_peers(op)) return;
    stage_->all_reduce(op.delta, fenced_stream());
    backend_.add_norm(op);
  }

  void gather(const GatherColumns& op) override {
    cudaStream_t stream = fenced_stream();
    stage_->all_gather(op.part, op.scratch, stream);
    const int64_t element_bytes = size_of(op.part.dtype);
    for (int32_t rank = 0; rank < num_ranks_; ++rank) {
      const int32_t first = rank * op.part.num_columns;
      cuda::check(cudaMemcpy2DAsync(
                      static_cast<std::byte*>(op.whole.data) + first * element_bytes, op.whole.stride * element_bytes,
                      op.scratch + rank * num_spanned(op.part) * element_bytes, op.part.stride * element_bytes,
                      std::min(op.part.num_columns, op.whole.num_columns - first) * element_bytes, op.part.num_rows,
                      cudaMemcpyDeviceToDevice, stream),
                  "gathering from the ranks");
    }
  }

  void send(const Matrix& matrix) override { pipeline_->send(matrix, stage_index_ + 1, fenced_stream()); }
  void receive(const Matrix& matrix) override { pipeline_->receive(matrix, stage_index_ - 1, fenced_stream()); }

  void check() override {
    if (peers_ && peers_->alarm() != Alarm::none) fail("the GPU gave up waiting for another rank's.");
    if (stage_) stage_->check();
    if (pipeline_) pipeline_->check();
  }

  // On threads, which NCCL keeps until the back end has destroyed its graphs.
  void abort() override {
    if (peers_) peers_->alarm() = Alarm::aborted;
    for (std::optional<Communicator>* each : {&stage_, &pipeline_}) {
      if (*each) aborting_.emplace_back([each] { (*each)->abort(); });
    }
  }

 private:
  template <class Enqueue>
  void on_path(Enqueue enqueue) {
    Sm80Queue* sm80 = sm80_queue_of(backend_);
    sm80 != nullptr ? enqueue(*sm80) : enqueue(queue_of(backend_));
  }

  void connect_stage(const CudaRanks& ranks) {
    stage_.emplace(ranks.stage);
    // Ranks that chose differently would wait for each other for ever.
    method_ = all_gather(ranks.stage, method_).front();
    if (method_ != Method::nccl && num_ranks_ <= max_peers && ranks.is_stage_on_one_machine) {
      peers_ = PeerMemory::connect(ranks.stage, ranks.width);
    }
    if (peers_ || !(needs_rank_order_ || method_ > Method::nccl)) return;
    fail("{} needs the all-reduce over CUDA IPC, which needs up to {} GPUs of one machine with peer access.",
         needs_rank_order_ ? "With --tp above 2, --deterministic" : "TESSERA_ALL_REDUCE", max_peers);
  }

  // NCCL connects, and takes its memory, when each kind and size of call is first made.
  void warm_up(const CudaRanks& ranks) {
    constexpr int32_t most_columns = 1 << 20;
    const Buffer memory = backend_.allocate(int64_t{num_ranks_ + 1} * most_columns * size_of(DType::fp32));
    backend_.stream().zero(memory.get(), memory.size_bytes());
    for (const int32_t num_columns : {8, most_columns}) {
      const Matrix row{memory.get(), DType::fp32, 1, num_columns, num_columns};
      if (stage_) stage_->all_reduce(row, fenced_stream());
      if (stage_) stage_->all_gather(row, row.row(1), fenced_stream());
      if (stage_index_ > 0) receive(row);
      if (stage_index_ + 1 < ranks.pipeline.count) send(row);
    }
    backend_.stream().synchronize();
  }

  // Returns false if NCCL is to do it.
  bool reduce_with_peers(const AddNorm& op) {
    const Matrix& delta = op.delta;
    if (!peers_ || delta.dtype == DType::fp32) return false;
    if (method_ == Method::automatic && !needs_rank_order_ && delta.num_rows > max_peer_rows) return false;
    const int64_t sent_bytes = (num_ranks_ - 1) * num_spanned(delta) * size_of(delta.dtype);
    const bool two_shot = method_ == Method::automatic ? num_ranks_ > 2 && sent_bytes > max_one_shot_sent_bytes
                                                       : method_ == Method::two_shot;
    on_path([&](auto& queue) { peer_all_reduce(queue, peers_->boxes, op, two_shot); });
    return true;
  }

  // For work that does not let our next kernel start early.
  cudaStream_t fenced_stream() {
    Queue& queue = queue_of(backend_);
    queue.fence();
    return queue.stream();
  }

  Backend& backend_;  // gone by the time that this is destroyed
  Method method_;
  int32_t num_ranks_;  // in the stage
  int32_t stage_index_;
  bool needs_rank_order_;  // NCCL's order depends on where a token lies in its step; a sum of two has only one
  std::optional<Communicator> stage_;
  std::optional<Communicator> pipeline_;
  std::unique_ptr<PeerMemory> peers_;
  std::vector<std::jthread> aborting_;
};

}  // namespace
}  // namespace cuda

void check_cuda_collectives() {
  cuda::requested_method();
  cuda::Communicator::check_library();
}

std::unique_ptr<Collectives> make_cuda_collectives(Backend& backend, const CudaRanks& ranks) {
  return std::make_unique<cuda::CudaCollectives>(backend, ranks);
}

std::string gpu_bus_id(const Backend& backend) {
  char id[32] = {};
  cuda::check(cudaDeviceGetPCIBusId(id, sizeof id, backend.stream().gpu().value()), "starting");
  return id;
}

}  // namespace tessera
