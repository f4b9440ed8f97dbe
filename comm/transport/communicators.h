// Loads NCCL, and opens and closes one process's ranks of a communicator.
#pragma once

#include <nccl.h>

#include <chrono>
#include <mutex>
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

// Holds a communicator for each local GPU. They are non-blocking, since only such a communicator
// may be aborted while it waits for a peer. So this class must poll them, and enforce timeouts.
class Communicators {
 public:
  static constexpr std::chrono::minutes kPatience{2};

  explicit Communicators(std::vector<Device> gpus)
      : gpus_(std::move(gpus)), in_use_(gpus_.size()) {}
  ~Communicators();

  const std::vector<Device>& gpus() const { return gpus_; }
  bool open() const { return !comms_.empty(); }
  ncclComm_t operator[](int local) const { return comms_[local]; }

  // Makes the GPUs the ranks from `first` on. If this or a group fails, `Abort` must follow.
  absl::Status Open(const ncclUniqueId& id, int first, int ranks);
  // Aborts without waiting for any GPU. No other thread may be using the communicators.
  void Abort();

  // Both make `count` calls as one NCCL group, and wait until NCCL has queued them. `GroupOn` uses
  // one communicator, while other threads may be using the others.
  absl::Status GroupOn(int local, int count, absl::FunctionRef<ncclResult_t(int)> call,
                       absl::FunctionRef<bool()> give_up);
  absl::Status GroupOnAll(int count, absl::FunctionRef<ncclResult_t(int)> call,
                          std::chrono::seconds patience = kPatience);

  // Returns the failure of any communicator. Any thread may call this.
  absl::Status Health();

 private:
  absl::Status Close();

  const std::vector<Device> gpus_;
  std::vector<ncclComm_t> comms_;
  std::vector<std::mutex> in_use_;  // One thread at a time may use a communicator.
};

}  // namespace plait::internal
