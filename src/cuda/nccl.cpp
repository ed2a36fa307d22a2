// These signatures and numbers are the same in every NCCL from 2.10 on, so no header is needed to call it.
#include "cuda/nccl.h"

#include <chrono>
#include <cstring>

#include "base/format.h"
#include "base/shared_library.h"

namespace tessera::cuda {
namespace {

struct UniqueId {
  std::byte bytes[128];
};

constexpr int sum = 0;

constexpr int type_of(const Matrix& matrix) {
  constexpr int fp16 = 6, fp32 = 7, bf16 = 9;
  return matrix.dtype == DType::fp32 ? fp32 : matrix.dtype == DType::fp16 ? fp16 : bf16;
}

}  // namespace

struct Communicator::Library {
  SharedLibrary file{"libnccl.so.2", RTLD_LOCAL,
                     "On GPUs, --tp and --pp need NCCL: install libnccl2, or add the folder of libnccl.so.2 to "
                     "LD_LIBRARY_PATH."};
  const char* (*error_string)(int status) = file["ncclGetErrorString"];
  int (*unique_id)(UniqueId* id) = file["ncclGetUniqueId"];
  int (*init_rank)(void** comm, int count, UniqueId id, int rank) = file["ncclCommInitRank"];
  int (*async_error)(void* comm, int* status) = file["ncclCommGetAsyncError"];
  int (*abort)(void* comm) = file["ncclCommAbort"];
  int (*all_reduce)(const void* in, void* out, size_t count, int type, int op, void* comm,
                    cudaStream_t) = file["ncclAllReduce"];
  int (*all_gather)(const void* in, void* out, size_t count, int type, void* comm,
                    cudaStream_t) = file["ncclAllGather"];
  int (*send)(const void* in, size_t count, int type, int to, void* comm, cudaStream_t) = file["ncclSend"];
  int (*receive)(void* out, size_t count, int type, int from, void* comm, cudaStream_t) = file["ncclRecv"];

  void check(int status) const {
    if (status != 0) fail("NCCL failed: {}. NCCL_DEBUG=WARN with NCCL_DEBUG_FILE tells more.", error_string(status));
  }
};

void Communicator::check_library() { const Library library; }

Communicator::Communicator(const Peers& peers) : library_(std::make_unique<Library>()) {
  UniqueId id{};
  if (peers.index == 0) library_->check(library_->unique_id(&id));
  std::memcpy(&id, peers.all_gather(id.bytes).data(), sizeof id);
  void* handle = nullptr;
  library_->check(library_->init_rank(&handle, peers.count, id, peers.index));
  handle_ = handle;
}

// Aborting frees all that destroying would, and waits for no other rank.
Communicator::~Communicator() { abort(); }

template <class Call>
void Communicator::use(Call call) {
  const std::lock_guard lock(mutex_);
  void* const handle = handle_;
  if (handle == nullptr) fail("NCCL has been stopped, because a rank is lost.");
  library_->check(call(handle));
}

void Communicator::all_reduce(const Matrix& matrix, cudaStream_t stream) {
  use([&](void* comm) {
    return library_->all_reduce(matrix.data, matrix.data, num_spanned(matrix), type_of(matrix), sum, comm, stream);
  });
}

void Communicator::all_gather(const Matrix& part, void* all, cudaStream_t stream) {
  use([&](void* comm) { return library_->all_gather(part.data, all, num_spanned(part), type_of(part), comm, stream); });
}

void Communicator::send(const Matrix& matrix, int32_t to, cudaStream_t stream) {
  use([&](void* comm) { return library_->send(matrix.data, num_spanned(matrix), type_of(matrix), to, comm, stream); });
}

void Communicator::receive(const Matrix& matrix, int32_t from, cudaStream_t stream) {
  use([&](void* comm) {
    return library_->receive(matrix.data, num_spanned(matrix), type_of(matrix), from, comm, stream);
  });
}

void Communicator::check() {
  use([&](void* comm) {
    int status = 0;
    const int asking = library_->async_error(comm, &status);
    return asking != 0 ? asking : status;
  });
}

// A call that keeps the lock for long is itself waiting for the lost rank, and aborting is what ends it.
void Communicator::abort() {
  void* handle = nullptr;
  {
    const std::unique_lock lock(mutex_, std::chrono::milliseconds(200));
    handle = handle_.exchange(nullptr);
  }
  if (handle != nullptr) library_->abort(handle);
}

}  // namespace tessera::cuda
