// What stands behind a Stream and a StreamEvent. This class is the CPU's stream, and a GPU's overrides it.
#pragma once

#include <array>
#include <atomic>

#include "tessera/stream.h"
#include "tessera/workspace.h"

namespace tessera {

// A row of fp32, fp16 or bf16.
struct LogitRow {
  const void* data = nullptr;
  DType dtype = DType::fp32;
};

namespace detail {

class EventDriver {
 public:
  virtual ~EventDriver() = default;

  virtual bool is_reached() const = 0;
  virtual void synchronize() const = 0;
};

class StreamDriver {
 public:
  virtual ~StreamDriver() = default;

  virtual std::optional<int> gpu() const { return std::nullopt; }

  // Sizes are at least 1.
  virtual void* allocate(int64_t bytes, Memory memory);
  virtual void release(void* data, int64_t bytes, Memory memory) noexcept;
  virtual PoolUsage pool() const { return {}; }
  virtual void trim_pool(int64_t /*keep_bytes*/) {}

  virtual Memory memory_of(const void* /*address*/) const { return Memory::host; }
  virtual void copy(void* to, const void* from, int64_t bytes);
  virtual void zero(void* data, int64_t bytes);
  // Widens a row into each of `out`'s, which is fp32 and not empty. Minus infinity becomes the lowest finite float.
  virtual void gather_logits(const LogitRow* rows, const Matrix& out);

  virtual void record(StreamEvent& event) { event = {}; }
  virtual void wait(const StreamEvent& event) { event.synchronize(); }
  virtual void synchronize() {}

  std::atomic<int64_t>& held_bytes(Memory memory) { return held_bytes_.at(static_cast<size_t>(memory)); }

 private:
  std::array<std::atomic<int64_t>, 3> held_bytes_{};
};

}  // namespace detail
}  // namespace tessera
