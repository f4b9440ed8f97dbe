// Implements the optional MPI part. It is a separate library, so that nothing else links to MPI.
#include <mpi.h>

#include <array>
#include <cstring>
#include <mutex>

#include "plait/comm/transport/mpi_part.h"

namespace plait::internal {
namespace {

// Serialises the MPI calls of all transports.
std::mutex mpi_mutex;

class MpiTransport final : public HostTransport {
 public:
  MpiTransport(MPI_Comm communicator, bool started_here)
      : communicator_(communicator), started_here_(started_here) {
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void MakePrivate() override {
    const std::scoped_lock lock(mpi_mutex);
    if (!Check(MPI_Comm_dup(communicator_, &communicator_))) return;
    Check(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
    first_tag_ = 0;
  }

  void Close() override {
    const std::scoped_lock lock(mpi_mutex);
    MPI_Comm_free(&communicator_);
    if (started_here_) MPI_Finalize();
  }

  Request Send(int to, int tag, const std::byte* data, int64_t bytes) override {
    const std::scoped_lock lock(mpi_mutex);
    Handle handle;
    Check(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, to, first_tag_ + tag, communicator_,
                    &handle.request));
    return handle.Bits();
  }

  Request Receive(int from, int tag, std::byte* data, int64_t room) override {
    const std::scoped_lock lock(mpi_mutex);
    Handle handle;
    Check(MPI_Irecv(data, static_cast<int>(room), MPI_BYTE, from, first_tag_ + tag, communicator_,
                    &handle.request));
    return handle.Bits();
  }

  int64_t Test(Request& request) override {
    const std::scoped_lock lock(mpi_mutex);
    Handle handle(request);
    int ended = 0;
    MPI_Status status{};
    if (error_ == MPI_SUCCESS) Check(MPI_Test(&handle.request, &ended, &status));
    request = handle.Bits();
    if (error_ != MPI_SUCCESS) return kBroken;
    if (ended == 0) return kPending;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    return bytes > 0 ? bytes : 0;
  }

  void Abandon(Request& request) override {
    const std::scoped_lock lock(mpi_mutex);
    if (Handle handle(request); handle.request != MPI_REQUEST_NULL) {
      MPI_Request_free(&handle.request);
    }
  }

  std::string fault() const override {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    if (error_ != MPI_SUCCESS) MPI_Error_string(error_, text.data(), &length);
    return text.data();
  }

 private:
  // A request is a pointer in some MPI libraries, and an int in others.
  // NOLINTBEGIN(bugprone-sizeof-expression,bugprone-multi-level-implicit-pointer-conversion)
  struct Handle {
    Handle() = default;
    explicit Handle(Request bits) { std::memcpy(&request, &bits, sizeof(request)); }
    Request Bits() const {
      Request bits = 0;
      std::memcpy(&bits, &request, sizeof(request));
      return bits;
    }

    MPI_Request request = MPI_REQUEST_NULL;
  };
  static_assert(sizeof(MPI_Request) <= sizeof(Request));
  // NOLINTEND(bugprone-sizeof-expression,bugprone-multi-level-implicit-pointer-conversion)

  bool Check(int result) {
    if (error_ == MPI_SUCCESS) error_ = result;
    return result == MPI_SUCCESS;
  }

  MPI_Comm communicator_;
  bool started_here_;
  int rank_ = 0;
  int size_ = 1;
  int first_tag_ = 32766;  // These last two tags that every MPI has are unlikely to be the host's.
  int error_ = MPI_SUCCESS;
};

}  // namespace
}  // namespace plait::internal

[[gnu::visibility("default")]] plait::HostTransport* PlaitOpenMpi1(const void* communicator,
                                                                   size_t bytes, const char** why) {
  const std::scoped_lock lock(plait::internal::mpi_mutex);
  const auto refuse = [&](const char* reason) {
    *why = reason;
    return nullptr;
  };
  int started = 0;
  int ended = 0;
  int threads = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (ended != 0) return refuse("MPI has been finalized");
  if (communicator != nullptr && bytes != sizeof(MPI_Comm)) {
    return refuse("this is not an MPI_Comm of the MPI library that Plait was built with");
  }
  if (started != 0) {
    MPI_Query_thread(&threads);
  } else if (communicator != nullptr) {
    return refuse("MPI has not been initialized, or Plait was built with another MPI library");
  } else if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads) != MPI_SUCCESS) {
    return refuse("MPI cannot be initialized");
  }
  if (threads < MPI_THREAD_SERIALIZED) {
    return refuse("MPI must be initialized by MPI_Init_thread, with MPI_THREAD_SERIALIZED or more");
  }
  MPI_Comm chosen =
      communicator == nullptr ? MPI_COMM_WORLD : *static_cast<const MPI_Comm*>(communicator);
  if (chosen == MPI_COMM_NULL) return refuse("the communicator is MPI_COMM_NULL");
  return new plait::internal::MpiTransport(chosen, /*started_here=*/started == 0);
}
