// libmpi.so.40 is Open MPI 3 to 5. Its handles are all pointers, so no header is needed to call it.
#include "ranks/mpi.h"

#include "base/format.h"
#include "base/shared_library.h"

namespace tessera {
namespace {

constexpr const char* library_name = "libmpi.so.40";
constexpr int thread_serialized = 2;

std::string find_library(const std::filesystem::path& launcher) {
  if (launcher.empty()) return library_name;
  const std::filesystem::path beside = std::filesystem::canonical(launcher).parent_path() / ".." / "lib" / library_name;
  return std::filesystem::exists(beside) ? beside.string() : library_name;
}

void check(int status) {
  if (status != 0) fail("MPI failed with error code {}, most likely because a rank is lost.", status);
}

}  // namespace

struct Mpi::Library {
  SharedLibrary file;
  void* world = file["ompi_mpi_comm_world"];
  void* byte = file["ompi_mpi_byte"];
  void* errors_return = file["ompi_mpi_errors_return"];
  int (*initialized)(int* flag) = file["MPI_Initialized"];
  int (*init_thread)(int* argc, char*** argv, int required, int* provided) = file["MPI_Init_thread"];
  int (*finalize)() = file["MPI_Finalize"];
  int (*set_errhandler)(void* comm, void* handler) = file["MPI_Comm_set_errhandler"];
  int (*comm_rank)(void* comm, int* rank) = file["MPI_Comm_rank"];
  int (*comm_size)(void* comm, int* size) = file["MPI_Comm_size"];
  int (*isend)(const void* data, int count, void* type, int to, int tag, void* comm, Request*) = file["MPI_Isend"];
  int (*irecv)(void* data, int count, void* type, int from, int tag, void* comm, Request*) = file["MPI_Irecv"];
  int (*test)(Request*, int* flag, void* status) = file["MPI_Test"];
};

// Open MPI's plug-ins look for its symbols in the global scope.
Mpi::Mpi(const std::filesystem::path& launcher)
    : library_(new Library{{find_library(launcher), RTLD_GLOBAL,
                            "--tp and --pp need Open MPI: install it (apt install openmpi-bin), or add its lib folder "
                            "to LD_LIBRARY_PATH."}}) {}

Mpi::~Mpi() = default;

void Mpi::initialize() {
  int is_initialized = 0, provided = 0;
  check(library_->initialized(&is_initialized));
  if (is_initialized != 0) fail("this program has initialized MPI itself, but with --tp or --pp only Tessera may.");
  check(library_->init_thread(nullptr, nullptr, thread_serialized, &provided));
  if (provided < thread_serialized) fail("this Open MPI lacks MPI_THREAD_SERIALIZED. Use a build that has it.");
  check(library_->set_errhandler(library_->world, library_->errors_return));
  check(library_->comm_rank(library_->world, &rank_));
  check(library_->comm_size(library_->world, &size_));
}

void Mpi::finalize() { library_->finalize(); }

Mpi::Request Mpi::send(int32_t to, int32_t tag, std::span<const std::byte> bytes) {
  Request request = nullptr;
  check(library_->isend(bytes.data(), static_cast<int>(bytes.size()), library_->byte, to, tag, library_->world,
                        &request));
  return request;
}

Mpi::Request Mpi::receive(int32_t from, int32_t tag, std::span<std::byte> room) {
  Request request = nullptr;
  check(library_->irecv(room.data(), static_cast<int>(room.size()), library_->byte, from, tag, library_->world,
                        &request));
  return request;
}

bool Mpi::test(Request& request) {
  if (request == nullptr) return true;
  int is_complete = 0;
  check(library_->test(&request, &is_complete, nullptr));
  if (is_complete != 0) request = nullptr;
  return request == nullptr;
}

}  // namespace tessera
