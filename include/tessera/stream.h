// Streams of ordered work, the events between them, and the memory that they allocate. All three are shared handles:
// a copy names the same thing, and the last one releases it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace tessera {

namespace detail {
class StreamDriver;
class EventDriver;
}  // namespace detail

enum class Memory : uint8_t {
  host,
  pinned,  // host memory that a stream copies without waiting; on the CPU's stream, ordinary memory
  device,
};

std::string_view name_of(Memory memory);

// The bytes that a stream has allocated and that are still held.
struct MemoryCounters {
  int64_t host_bytes = 0;
  int64_t pinned_bytes = 0;
  int64_t device_bytes = 0;

  bool operator==(const MemoryCounters&) const = default;
};

struct PoolUsage {
  int64_t reserved_bytes = 0;  // taken from the GPU
  int64_t used_bytes = 0;

  int64_t free_bytes() const { return reserved_bytes - used_bytes; }
};

// A run of bytes.
class Buffer {
 public:
  Buffer() = default;
  // The caller's memory. If there is an `owner`, it is kept for as long as the buffer or a slice of it.
  static Buffer wrap(void* data, int64_t size_bytes, Memory memory = Memory::host, std::shared_ptr<void> owner = {});

  std::byte* get() const { return data_.get(); }
  int64_t size_bytes() const { return data_ ? size_bytes_ : 0; }
  Memory memory() const { return memory_; }
  explicit operator bool() const { return data_ != nullptr; }

  // It shares the memory, and keeps all of it alive.
  Buffer slice(int64_t first_byte, int64_t size_bytes) const;
  // Keeps the first bytes. Growing moves them to a new allocation of the same stream, which other handles do not
  // follow. Wrapped memory and slices cannot grow.
  void resize(int64_t size_bytes);
  void reset() { *this = {}; }

 private:
  friend class Stream;

  std::shared_ptr<std::byte> data_;
  int64_t size_bytes_ = 0;
  int64_t capacity_bytes_ = 0;
  Memory memory_ = Memory::host;
  std::shared_ptr<detail::StreamDriver> allocator_;  // null if it cannot grow
};

// A point in a stream's work. One that was never recorded has been reached.
class StreamEvent {
 public:
  StreamEvent() = default;
  explicit StreamEvent(std::shared_ptr<detail::EventDriver> driver) : driver_(std::move(driver)) {}

  bool is_reached() const;
  // Blocks until it is reached. Throws an Error if the device has failed.
  void synchronize() const;

  const std::shared_ptr<detail::EventDriver>& driver() const { return driver_; }

 private:
  std::shared_ptr<detail::EventDriver> driver_;
};

// Any thread may call. A call on a GPU's stream makes that GPU the thread's current one.
class Stream {
 public:
  // A stream on the CPU, whose work is done when each call returns. It refuses device memory.
  Stream();
  // A lower priority runs first. Throws an Error that says why, if the GPU cannot be used.
  static Stream on_gpu(int index = 0, int priority = 0);
  explicit Stream(std::shared_ptr<detail::StreamDriver> driver) : driver_(std::move(driver)) {}

  // The GPU's index, or nothing for the CPU.
  std::optional<int> gpu() const;

  // Aligned to 256 bytes; contents are unspecified. Device memory comes from the stream's pool and returns to it, both
  // in the stream's order: another stream may use it only between events.
  Buffer allocate(int64_t bytes, Memory memory = Memory::host) const;
  MemoryCounters counters() const;
  // All zero on the CPU.
  PoolUsage pool() const;
  // Waits for the stream, and gives free memory back to the GPU while more than `keep_bytes` stay reserved.
  void trim_pool(int64_t keep_bytes = 0) const;

  // What kind of memory an address is in, as far as this stream can tell.
  Memory memory_of(const void* address) const;
  // Between any two kinds of memory, which must not overlap. Pinned memory must stay untouched until a later event is
  // reached; with other host memory the call waits until it is done with it.
  void copy(void* to, const void* from, int64_t bytes) const;
  void zero(void* data, int64_t bytes) const;

  // Moves the event, and its copies if it has been recorded before, to the end of the work enqueued so far.
  void record(StreamEvent& event) const;
  // Later work waits for the event. On the CPU, the call does.
  void wait(const StreamEvent& event) const;
  void synchronize() const;

  const std::shared_ptr<detail::StreamDriver>& driver() const { return driver_; }

 private:
  std::shared_ptr<detail::StreamDriver> driver_;
};

}  // namespace tessera
