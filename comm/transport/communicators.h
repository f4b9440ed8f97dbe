// NCCL's library, and the life of one process's ranks of a communicator.
#pragma once

#include <nccl.h>

#include <chrono>
#include <mutex>
#include <span>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "plait/runtime/base/library.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal {

struct NcclLibrary {
  Library library{"libnccl.so.2", "ncclGetUniqueId"};
  PLAIT_LIBRARY_FUNCTION(ncclAllGather);
  PLAIT_LIBRARY_FUNCTION(ncclCommAbort);
  PLAIT_LIBRARY_FUNCTION(ncclCommDestroy);
  PLAIT_LIBRARY_FUNCTION(ncclCommFinalize);
  PLAIT_LIBRARY_FUNCTION(ncclCommGetAsyncError);
  PLAIT_LIBRARY_FUNCTION(ncclCommInitRankConfig);
  PLAIT_LIBRARY_FUNCTION(ncclGetErrorString);
  PLAIT_LIBRARY_FUNCTION(ncclGetLastError);
  PLAIT_LIBRARY_FUNCTION(ncclGetUniqueId);
  PLAIT_LIBRARY_FUNCTION(ncclGroupEnd);
  PLAIT_LIBRARY_FUNCTION(ncclGroupStart);
  PLAIT_LIBRARY_FUNCTION(ncclRecv);
  PLAIT_LIBRARY_FUNCTION(ncclSend);
};

const NcclLibrary& Nccl();
absl::Status CheckNccl(ncclResult_t result);

// There is one for each local GPU. They do not block, since only such a communicator may be aborted
// while it waits for a peer. That leaves it to this class to wait for them, and to give up.
class Communicators {
 public:
  static constexpr std::chrono::minutes kPatience{2};

  explicit Communicators(std::vector<Device> gpus)
      : gpus_(std::move(gpus)), in_use_(gpus_.size()) {}
  ~Communicators();

  const std::vector<Device>& gpus() const { return gpus_; }
  bool open() const { return !comms_.empty(); }
  ncclComm_t operator[](int local) const { return comms_[local]; }

  // The GPUs become the ranks from `first` on. After a failure here or in a group, `Abort` is due.
  absl::Status Open(const ncclUniqueId& id, int first, int ranks);
  // It waits for no GPU. No other thread may be using the communicators.
  void Abort();

  // Both make `count` calls as one, and wait until NCCL has queued them. The first is for one
  // communicator, while other threads may be using the others.
  absl::Status GroupOn(int local, int count, absl::FunctionRef<ncclResult_t(int)> call,
                       absl::FunctionRef<bool()> give_up);
  absl::Status GroupOnAll(int count, absl::FunctionRef<ncclResult_t(int)> call,
                          std::chrono::seconds patience = kPatience);

  // Any thread may ask.
  absl::Status Health();

 private:
  absl::Status Close();

  const std::vector<Device> gpus_;
  std::vector<ncclComm_t> comms_;
  std::vector<std::mutex> in_use_;  // A communicator is for one thread at a time.
};

}  // namespace plait::internal
