// The few calls of Open MPI that ranks need. The library is loaded when they start, so nothing else depends on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace tessera {

// One thread at a time may call. Ranks are those of MPI_COMM_WORLD.
class Mpi {
 public:
  using Request = void*;  // null once it is complete

  // Prefers the library that was installed with the launcher, if one is given. Throws an Error if there is none.
  explicit Mpi(const std::filesystem::path& launcher = {});
  ~Mpi();

  // Both return when every rank has called them, and can be called once in a process.
  void initialize();
  void finalize();

  int32_t rank() const { return rank_; }
  int32_t size() const { return size_; }

  // The memory is in use until the request is complete. A message may be shorter than the room for it.
  Request send(int32_t to, int32_t tag, std::span<const std::byte> bytes);
  Request receive(int32_t from, int32_t tag, std::span<std::byte> room);
  // Lets MPI work, and returns whether the request is complete.
  bool test(Request& request);

 private:
  struct Library;

  std::unique_ptr<Library> library_;
  int32_t rank_ = 0;
  int32_t size_ = 0;
};

}  // namespace tessera
