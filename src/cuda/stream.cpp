// A GPU's stream, its events and its pool of memory.
#include "cuda/stream.h"

#include <cstring>
#include <limits>
#include <mutex>

#include "base/format.h"
#include "cuda/queue.h"

namespace tessera {
namespace cuda {
namespace {

void select_gpu(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail("the GPU needs NVIDIA's driver, version 580 or later. Install it, or pass --device cpu.");
  }
  if (status != cudaSuccess) fail("no GPU can be used: {}. Pass --device cpu.", cudaGetErrorString(status));
  if (index < 0 || index >= count) fail("there is no GPU cuda:{}: this machine has {}, numbered from 0.", index, count);
  check(cudaSetDevice(index), "starting");
}

class GpuEvent final : public detail::EventDriver {
 public:
  GpuEvent(cudaEvent_t event, Ownership ownership) : event_(event), ownership_(ownership) {}
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent() override {
    if (ownership_ == Ownership::take) cudaEventDestroy(event_);
  }

  cudaEvent_t handle() const { return event_; }

  bool is_reached() const override {
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check(status, "running");
    return status == cudaSuccess;
  }

  void synchronize() const override { check(cudaEventSynchronize(event_), "running"); }

 private:
  cudaEvent_t event_;
  Ownership ownership_;
};

class GpuStream final : public detail::StreamDriver {
 public:
  GpuStream(cudaStream_t stream, int index, Ownership ownership, DeviceMemory device_memory)
      : stream_(stream), index_(index), ownership_(ownership), is_pooled_(device_memory == DeviceMemory::pooled) {}
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;

  ~GpuStream() override {
    cudaSetDevice(index_);
    if (pool_ != nullptr) {
      cudaStreamSynchronize(stream_);  // so that the memory is back with the GPU on return
      cudaMemPoolDestroy(pool_);
    }
    if (ownership_ == Ownership::take) cudaStreamDestroy(stream_);
  }

  cudaStream_t handle() const { return stream_; }
  std::optional<int> gpu() const override { return index_; }

  void* allocate(int64_t bytes, Memory memory) override {
    if (memory == Memory::host) return StreamDriver::allocate(bytes, memory);
    void* data = nullptr;
    select();
    if (memory == Memory::pinned) {
      check(cudaMallocHost(&data, bytes), "pinning host memory");
      return data;
    }
    const cudaError_t status =
        is_pooled_ ? cudaMallocFromPoolAsync(&data, bytes, open_pool(), stream_) : cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail("the GPU cannot spare {} of memory. Stop other programs that use it, or lower --memory-fraction.",
           format_bytes(bytes));
    }
    check(status, "allocating memory");
    return data;
  }

  void release(void* data, int64_t bytes, Memory memory) noexcept override {
    if (memory == Memory::host) return StreamDriver::release(data, bytes, memory);
    cudaSetDevice(index_);
    if (memory == Memory::pinned) {
      cudaFreeHost(data);
    } else if (is_pooled_) {
      cudaFreeAsync(data, stream_);
    } else {
      cudaFree(data);
    }
  }

  PoolUsage pool() const override {
    uint64_t reserved = 0, used = 0;
    select();
    check(cudaMemPoolGetAttribute(open_pool(), cudaMemPoolAttrReservedMemCurrent, &reserved), "measuring its pool");
    check(cudaMemPoolGetAttribute(open_pool(), cudaMemPoolAttrUsedMemCurrent, &used), "measuring its pool");
    return {static_cast<int64_t>(reserved), static_cast<int64_t>(used)};
  }

  void trim_pool(int64_t keep_bytes) override {
    synchronize();
    check(cudaMemPoolTrimTo(open_pool(), keep_bytes), "trimming its pool");
  }

  Memory memory_of(const void* address) const override {
    cudaPointerAttributes attributes{};
    select();
    check(cudaPointerGetAttributes(&attributes, address), "looking up an address");
    if (attributes.type == cudaMemoryTypeUnregistered) return Memory::host;
    return attributes.type == cudaMemoryTypeHost ? Memory::pinned : Memory::device;
  }

  void copy(void* to, const void* from, int64_t bytes) override {
    select();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying memory");
  }

  void zero(void* data, int64_t bytes) override {
    if (memory_of(data) == Memory::device) return check(cudaMemsetAsync(data, 0, bytes, stream_), "zeroing memory");
    synchronize();
    std::memset(data, 0, bytes);
  }

  void gather_logits(const LogitRow* rows, const Matrix& out) override {
    select();
    cuda::gather_logits(stream_, rows, out);
  }

  void record(StreamEvent& event) override {
    select();
    if (!event.driver()) {
      cudaEvent_t made = nullptr;
      check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "making an event");
      event = wrap_event(made, Ownership::take);
    }
    check(cudaEventRecord(native_handle(event), stream_), "running");
  }

  void wait(const StreamEvent& event) override {
    select();
    if (event.driver()) check(cudaStreamWaitEvent(stream_, native_handle(event)), "running");
  }

  void synchronize() override {
    select();
    check(cudaStreamSynchronize(stream_), "running");
  }

 private:
  // CUDA's current device belongs to the calling thread, and any thread may call.
  void select() const { check(cudaSetDevice(index_), "running"); }

  // It keeps what is freed until it is trimmed.
  cudaMemPool_t open_pool() const {
    const std::lock_guard lock(pool_mutex_);
    if (pool_ != nullptr) return pool_;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index_;
    check(cudaMemPoolCreate(&pool_, &properties), "making a pool");
    uint64_t kept_bytes = std::numeric_limits<uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "making a pool");
    return pool_;
  }

  cudaStream_t stream_;
  int index_;
  Ownership ownership_;
  bool is_pooled_;
  mutable std::mutex pool_mutex_;
  mutable cudaMemPool_t pool_ = nullptr;
};

}  // namespace

Stream open_stream(int index, int priority, DeviceMemory device_memory) {
  select_gpu(index);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority), "starting");
  return Stream(std::make_shared<GpuStream>(stream, index, Ownership::take, device_memory));
}

}  // namespace cuda

Stream Stream::on_gpu(int index, int priority) {
  return cuda::open_stream(index, priority, cuda::DeviceMemory::pooled);
}

Stream wrap_stream(cudaStream_t stream, int gpu, Ownership ownership) {
  cuda::select_gpu(gpu);
  return Stream(std::make_shared<cuda::GpuStream>(stream, gpu, ownership, cuda::DeviceMemory::pooled));
}

StreamEvent wrap_event(cudaEvent_t event, Ownership ownership) {
  if (event == nullptr) fail("the event to wrap is null. Make one with cudaEventCreate.");
  return StreamEvent(std::make_shared<cuda::GpuEvent>(event, ownership));
}

cudaStream_t native_handle(const Stream& stream) {
  if (!stream.gpu()) fail("a stream on the CPU has no CUDA handle. Use one from Stream::on_gpu().");
  return static_cast<const cuda::GpuStream&>(*stream.driver()).handle();
}

cudaEvent_t native_handle(const StreamEvent& event) {
  return event.driver() ? static_cast<const cuda::GpuEvent&>(*event.driver()).handle() : nullptr;
}

}  // namespace tessera
