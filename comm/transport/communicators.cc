#include "plait/comm/transport/communicators.h"

#include <atomic>
#include <memory>
#include <span>
#include <thread>
#include <utility>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/api.h"
#include "plait/runtime/cuda/memory.h"

namespace plait::internal {
namespace {

// Returns the failure of any communicator, or else whether any is still busy with its last group.
ncclResult_t StateOf(std::span<const ncclComm_t> comms) {
  ncclResult_t overall = ncclSuccess;
  for (ncclComm_t comm : comms) {
    if (comm == nullptr) continue;
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = Nccl().ncclCommGetAsyncError(comm, &state);
    if (asked != ncclSuccess) return asked;
    if (state != ncclSuccess && state != ncclInProgress) return state;
    if (state == ncclInProgress) overall = state;
  }
  return overall;
}

absl::Status RunGroup(std::span<const ncclComm_t> comms, int count,
                      absl::FunctionRef<ncclResult_t(int)> call, absl::FunctionRef<bool()> give_up,
                      std::chrono::seconds patience) {
  ABSL_RETURN_IF_ERROR(CheckNccl(Nccl().ncclGroupStart()));
  absl::Status status;
  for (int i = 0; i < count && status.ok(); ++i) status = CheckNccl(call(i));
  status.Update(CheckNccl(Nccl().ncclGroupEnd()));
  ABSL_RETURN_IF_ERROR(status);
  ncclResult_t state = ncclSuccess;
  cuda::Poll([&] { return (state = StateOf(comms)) != ncclInProgress || give_up(); }, patience);
  if (state != ncclInProgress) return CheckNccl(state);
  return absl::DeadlineExceededError("NCCL did not reach every GPU in time");
}

std::atomic<int> aborts_under_way = 0;

// Unlike closing a communicator, aborting it does not depend on its peers. But it waits for the
// other work of its GPU, which may have stalled, so this aborts on a new thread.
void AbortInBackground(Device gpu, std::vector<ncclComm_t> comms) {
  const auto begun = std::make_shared<std::atomic<bool>>();
  ++aborts_under_way;
  std::thread([gpu, begun, comms = std::move(comms)] {
    {
      const cuda::DeviceGuard guard(gpu.gpu);
      Nccl().ncclGroupStart();
      for (ncclComm_t comm : comms) {
        if (comm != nullptr) Nccl().ncclCommAbort(comm);
      }
      *begun = true;
      Nccl().ncclGroupEnd();
    }
    --aborts_under_way;
  }).detach();
  // Until the abort begins, NCCL owns the stream of a group that is still being queued. The wait
  // must be shorter than the second that other processes allow this one after a deadline.
  cuda::Poll([&] { return begun->load(); }, std::chrono::milliseconds(500));
}

bool AwaitAborts(std::chrono::seconds patience) {
  return cuda::Poll([] { return aborts_under_way == 0; }, patience);
}

constexpr std::chrono::seconds kClosingPatience(3);

}  // namespace

const NcclLibrary& Nccl() {
  static const NcclLibrary& library = *new NcclLibrary;
  return library;
}

// The name of the result says little. The reason is in the last error, which is process-wide.
absl::Status CheckNccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string_view reason = absl::NullSafeStringView(Nccl().ncclGetLastError(nullptr));
  return absl::UnavailableError(absl::StrCat("NCCL failed: ", Nccl().ncclGetErrorString(result),
                                             reason.empty() ? "" : ": ", reason));
}

Communicators::~Communicators() {
  if (open() && !Close().ok()) Abort();
  AwaitAborts(kClosingPatience);
}

absl::Status Communicators::Open(const ncclUniqueId& id, int first, int ranks) {
  if (!AwaitAborts(std::chrono::seconds(10))) {
    return absl::UnavailableError("NCCL cannot start while a GPU holds up its last abort");
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  comms_.resize(gpus_.size());
  return GroupOnAll(Count(gpus_), [&](int local) {
    const cuda::DeviceGuard guard(gpus_[local].gpu);
    return Nccl().ncclCommInitRankConfig(&comms_[local], ranks, id, first + local, &config);
  });
}

absl::Status Communicators::Close() {
  ABSL_RETURN_IF_ERROR(Health());
  // Destroying a communicator frees memory, and so waits for all the work of its GPU.
  if (cuda::HasAbandonedWork()) return absl::UnavailableError("a GPU may have stalled");
  const auto finalize = [&](int local) { return Nccl().ncclCommFinalize(comms_[local]); };
  ABSL_RETURN_IF_ERROR(GroupOnAll(Count(comms_), finalize, kClosingPatience));
  const std::scoped_lock freeing(cuda::FreeingLock());
  const cuda::DeviceGuard guard(gpus_[0].gpu);
  for (ncclComm_t comm : std::exchange(comms_, {})) Nccl().ncclCommDestroy(comm);
  return absl::OkStatus();
}

void Communicators::Abort() {
  if (open()) AbortInBackground(gpus_[0], std::exchange(comms_, {}));
}

absl::Status Communicators::GroupOn(int local, int count, absl::FunctionRef<ncclResult_t(int)> call,
                                    absl::FunctionRef<bool()> give_up) {
  const std::scoped_lock lock(in_use_[local]);
  const cuda::DeviceGuard guard(gpus_[local].gpu);
  return RunGroup({&comms_[local], 1}, count, call, give_up, kPatience);
}

absl::Status Communicators::GroupOnAll(int count, absl::FunctionRef<ncclResult_t(int)> call,
                                       std::chrono::seconds patience) {
  const cuda::DeviceGuard guard(gpus_[0].gpu);
  return RunGroup(comms_, count, call, [] { return false; }, patience);
}

absl::Status Communicators::Health() {
  for (int local = 0; local < Count(comms_); ++local) {
    // If it is held, a group is polling.
    const std::unique_lock lock(in_use_[local], std::try_to_lock);
    if (lock) ABSL_RETURN_IF_ERROR(CheckNccl(StateOf({&comms_[local], 1})));
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
