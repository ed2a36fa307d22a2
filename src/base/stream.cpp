// Buffers, the handles of streams and events, and the CPU's stream.
#include "tessera/stream.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <limits>
#include <new>
#include <system_error>

#include "base/format.h"
#include "base/stream_driver.h"

namespace tessera {
namespace {

constexpr std::align_val_t host_alignment{256};
constexpr int64_t least_mapped_bytes = 64 << 10;

void check_size(int64_t bytes) {
  if (bytes < 0) fail("a size is {} bytes, but must not be negative.", bytes);
}

void check_address(const void* address, int64_t bytes) {
  check_size(bytes);
  if (address == nullptr && bytes > 0)
    fail("the address of {} is null. Give memory of that size.", format_bytes(bytes));
}

}  // namespace

namespace detail {

// A large allocation only reserves addresses: a page of memory is spent when it is first written.
void* StreamDriver::allocate(int64_t bytes, Memory memory) {
  if (memory == Memory::device) fail("device memory needs a GPU's stream. Pass one from Stream::on_gpu().");
  if (bytes < least_mapped_bytes) return ::operator new(bytes, host_alignment);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    const std::string reason = std::generic_category().message(errno);
    fail("cannot reserve {} of memory: {}. Use a smaller model or KV cache.", format_bytes(bytes), reason);
  }
  madvise(data, bytes, MADV_HUGEPAGE);  // only a hint: weights stream faster with fewer TLB misses
  return data;
}

void StreamDriver::release(void* data, int64_t bytes, Memory /*memory*/) noexcept {
  if (bytes < least_mapped_bytes) {
    ::operator delete(data, host_alignment);
  } else {
    munmap(data, bytes);
  }
}

void StreamDriver::copy(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }

void StreamDriver::zero(void* data, int64_t bytes) { std::memset(data, 0, bytes); }

void StreamDriver::gather_logits(const LogitRow* rows, const Matrix& out) {
  using Limits = std::numeric_limits<float>;
  for (int32_t row = 0; row < out.num_rows; ++row) {
    auto* to = static_cast<float*>(out.row(row));
    convert(rows[row].data, rows[row].dtype, to, DType::fp32, out.num_columns);
    std::replace(to, to + out.num_columns, -Limits::infinity(), Limits::lowest());
  }
}

}  // namespace detail

std::string_view name_of(Memory memory) {
  constexpr std::array names{"host", "pinned", "device"};
  return names.at(static_cast<size_t>(memory));
}

Buffer Buffer::wrap(void* data, int64_t size_bytes, Memory memory, std::shared_ptr<void> owner) {
  check_address(data, size_bytes);
  Buffer buffer;
  buffer.data_ = {std::move(owner), static_cast<std::byte*>(data)};
  buffer.size_bytes_ = buffer.capacity_bytes_ = size_bytes;
  buffer.memory_ = memory;
  return buffer;
}

Buffer Buffer::slice(int64_t first_byte, int64_t size_bytes) const {
  if (first_byte < 0 || size_bytes < 0 || size_bytes > this->size_bytes() - first_byte) {
    fail("a slice of {} bytes from byte {} on does not lie within a buffer of {}.", size_bytes, first_byte,
         this->size_bytes());
  }
  return wrap(get() + first_byte, size_bytes, memory_, data_);
}

void Buffer::resize(int64_t size_bytes) {
  check_size(size_bytes);
  if (size_bytes <= (data_ ? capacity_bytes_ : 0)) {
    size_bytes_ = size_bytes;
    return;
  }
  if (!allocator_) {
    fail("a buffer that no stream allocated cannot grow from {} bytes to {}. Allocate another, and copy.",
         this->size_bytes(), size_bytes);
  }
  const Stream stream(allocator_);
  Buffer larger = stream.allocate(size_bytes, memory_);
  stream.copy(larger.get(), get(), size_bytes_);
  if (memory_ != Memory::device) stream.synchronize();
  *this = std::move(larger);
}

bool StreamEvent::is_reached() const { return !driver_ || driver_->is_reached(); }

void StreamEvent::synchronize() const {
  if (driver_) driver_->synchronize();
}

Stream::Stream() : driver_(std::make_shared<detail::StreamDriver>()) {}

std::optional<int> Stream::gpu() const { return driver_->gpu(); }

Buffer Stream::allocate(int64_t bytes, Memory memory) const {
  check_size(bytes);
  const int64_t taken = std::max<int64_t>(bytes, 1);
  void* data = driver_->allocate(taken, memory);
  driver_->held_bytes(memory) += bytes;
  const auto release = [driver = driver_, bytes, taken, memory](void* start) {
    driver->release(start, taken, memory);
    driver->held_bytes(memory) -= bytes;
  };
  Buffer buffer = Buffer::wrap(data, bytes, memory, {data, release});
  buffer.allocator_ = driver_;
  return buffer;
}

MemoryCounters Stream::counters() const {
  return {driver_->held_bytes(Memory::host), driver_->held_bytes(Memory::pinned), driver_->held_bytes(Memory::device)};
}

PoolUsage Stream::pool() const { return driver_->pool(); }

void Stream::trim_pool(int64_t keep_bytes) const {
  check_size(keep_bytes);
  driver_->trim_pool(keep_bytes);
}

Memory Stream::memory_of(const void* address) const { return driver_->memory_of(address); }

void Stream::copy(void* to, const void* from, int64_t bytes) const {
  check_address(to, bytes);
  check_address(from, bytes);
  if (bytes > 0) driver_->copy(to, from, bytes);
}

void Stream::zero(void* data, int64_t bytes) const {
  check_address(data, bytes);
  if (bytes > 0) driver_->zero(data, bytes);
}

void Stream::record(StreamEvent& event) const { driver_->record(event); }

void Stream::wait(const StreamEvent& event) const { driver_->wait(event); }

void Stream::synchronize() const { driver_->synchronize(); }

}  // namespace tessera
