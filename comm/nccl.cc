#include "plait/comm/nccl.h"

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "plait/runtime/cuda/api.h"
#include "plait/runtime/cuda/memory.h"
#include "plait/runtime/library.h"
#include "plait/runtime/outcome.h"
#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

struct NcclLibrary {
  Library library{"libnccl.so.2", "ncclGetUniqueId"};
  PLAIT_LIBRARY_FUNCTION(ncclAllGather);
  PLAIT_LIBRARY_FUNCTION(ncclCommAbort);
  PLAIT_LIBRARY_FUNCTION(ncclCommGetAsyncError);
  PLAIT_LIBRARY_FUNCTION(ncclCommInitRankConfig);
  PLAIT_LIBRARY_FUNCTION(ncclGetErrorString);
  PLAIT_LIBRARY_FUNCTION(ncclGetUniqueId);
  PLAIT_LIBRARY_FUNCTION(ncclGroupEnd);
  PLAIT_LIBRARY_FUNCTION(ncclGroupStart);
  PLAIT_LIBRARY_FUNCTION(ncclRecv);
  PLAIT_LIBRARY_FUNCTION(ncclSend);
};

const NcclLibrary& Nccl() {
  static const NcclLibrary& library = *new NcclLibrary;
  return library;
}

absl::Status CheckNccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("NCCL failed: ", Nccl().ncclGetErrorString(result)));
}

std::atomic<int> aborts_under_way = 0;

// Unlike destroying a communicator, aborting it does not depend on its peers. But it waits for the
// other work of its GPU, which may have stalled.
void AbortInBackground(Device gpu, std::vector<ncclComm_t> comms) {
  ++aborts_under_way;
  std::thread([gpu, comms = std::move(comms)] {
    {
      const cuda::DeviceGuard guard(gpu.gpu);
      Nccl().ncclGroupStart();
      for (ncclComm_t comm : comms) {
        if (comm != nullptr) Nccl().ncclCommAbort(comm);
      }
      Nccl().ncclGroupEnd();
    }
    --aborts_under_way;
  }).detach();
}

bool AwaitAborts(std::chrono::seconds patience) {
  return cuda::Poll([] { return aborts_under_way == 0; }, patience);
}

using Messages = std::vector<GpuTransport::Message>;

// If each rank has a row of equal blocks, and the messages are exactly those that fill every row
// from the ranks' own blocks: where each row starts.
std::optional<std::vector<Address>> AsAllGather(const Messages& messages, int ranks) {
  const int64_t bytes = messages[0].bytes;
  std::vector<Address> rows(ranks, {kNone, 0});
  const auto in_row = [&](int rank, int block, const Address& address) {
    const Address start{address.slot, address.offset - block * bytes};
    if (rows[rank].slot == kNone) rows[rank] = start;
    return rows[rank].slot == start.slot && rows[rank].offset == start.offset;
  };
  std::set<std::pair<int, int>> pairs;
  const bool fits = std::ranges::all_of(messages, [&](const GpuTransport::Message& m) {
    return m.bytes == bytes && pairs.emplace(m.sender, m.receiver).second &&
           in_row(m.sender, m.sender, m.from) && in_row(m.receiver, m.sender, m.to);
  });
  if (!fits || Count(pairs) != ranks * (ranks - 1)) return std::nullopt;
  return rows;
}

// One thread drives every rank of this process, so each use of NCCL is a group. The communicators
// do not block, which leaves it to this class to wait for them, and to give up.
class NcclTransport final : public GpuTransport {
 public:
  // With an `id`, the GPUs are the ranks from `first` on of a communicator that spans processes.
  NcclTransport(std::span<const Device> gpus, int first, int ranks, std::optional<ncclUniqueId> id)
      : gpus_(gpus.begin(), gpus.end()), first_(first), ranks_(ranks), id_(id) {}
  ~NcclTransport() override {
    Abort();
    AwaitAborts(std::chrono::seconds(3));
  }

  Carry Prepare(Messages messages) override {
    // A process sees only its own messages, so several could not agree on this.
    if (auto rows = SpansProcesses() ? std::nullopt : AsAllGather(messages, ranks_)) {
      return [this, rows = *std::move(rows), bytes = messages[0].bytes](const Call& call,
                                                                        Ranks streams) {
        return Group(call.outcome, Count(rows), [&](int rank) {
          std::byte* row = call.Locate(rows[rank]);
          return Nccl().ncclAllGather(row + rank * bytes, row, bytes, ncclUint8, comms_[rank],
                                      streams[rank]);
        });
      };
    }
    return [this, messages = std::move(messages)](const Call& call, Ranks streams) {
      return Group(call.outcome, 2 * Count(messages), [&](int index) {
        const Message& m = messages[index / 2];
        const int local = (index % 2 == 0 ? m.sender : m.receiver) - first_;
        if (local < 0 || local >= Count(gpus_)) return ncclSuccess;
        return index % 2 == 0 ? Nccl().ncclSend(call.Locate(m.from), m.bytes, ncclUint8, m.receiver,
                                                comms_[local], streams[local])
                              : Nccl().ncclRecv(call.Locate(m.to), m.bytes, ncclUint8, m.sender,
                                                comms_[local], streams[local]);
      });
    };
  }

  bool connected() const override { return !comms_.empty(); }

  absl::Status Connect() override {
    if (!AwaitAborts(std::chrono::seconds(10))) {
      return absl::UnavailableError("NCCL cannot start while a GPU holds up its last abort");
    }
    ncclUniqueId id;
    if (id_) {
      id = *id_;
      id_.reset();
    } else if (SpansProcesses()) {
      return absl::UnavailableError(
          "a failed run has closed NCCL between the processes; compile the graph again");
    } else {
      ABSL_RETURN_IF_ERROR(CheckNccl(Nccl().ncclGetUniqueId(&id)));
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    comms_.resize(gpus_.size());
    absl::Status status = Group(nullptr, Count(gpus_), [&](int rank) {
      const cuda::DeviceGuard guard(gpus_[rank].gpu);
      return Nccl().ncclCommInitRankConfig(&comms_[rank], ranks_, id, first_ + rank, &config);
    });
    if (status.ok()) status = Rehearse();
    if (!status.ok()) Abort();
    return status;
  }

  absl::Status Health() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);  // If not, a group is watching.
    return lock.owns_lock() ? CheckNccl(State()) : absl::OkStatus();
  }

  void Abort() override {
    const std::scoped_lock lock(mutex_);
    Disconnect();
  }

 private:
  using Ranks = std::span<CUstream_st* const>;

  static constexpr std::chrono::minutes kPatience{2};

  bool SpansProcesses() const { return ranks_ > Count(gpus_); }

  static absl::Status TooLate() {
    return absl::DeadlineExceededError("NCCL did not reach every GPU in time");
  }

  // NCCL links two ranks when they first talk, which is too slow to leave to a run with a deadline.
  absl::Status Rehearse() {
    const int locals = Count(gpus_);
    std::vector<Memory> rows;
    std::vector<cuda::Owned<cudaStream_t>> streams;
    for (const Device& gpu : gpus_) {
      ABSL_ASSIGN_OR_RETURN(rows.emplace_back(), cuda::AllocateOnGpu(gpu.gpu, ranks_));
      ABSL_ASSIGN_OR_RETURN(streams.emplace_back(), cuda::NewStream(gpu.gpu, /*urgent=*/true));
    }
    absl::Status status = Group(nullptr, 2 * locals * (ranks_ - 1), [&](int index) {
      const int local = index / 2 % locals;
      const int rank = first_ + local;
      const int peer = (rank + 1 + index / 2 / locals) % ranks_;
      std::byte* row = rows[local].get();
      return index % 2 == 0 ? Nccl().ncclSend(row + rank, 1, ncclUint8, peer, comms_[local],
                                              streams[local].get())
                            : Nccl().ncclRecv(row + peer, 1, ncclUint8, peer, comms_[local],
                                              streams[local].get());
    });
    if (status.ok()) {
      status = Group(nullptr, locals, [&](int local) {
        return Nccl().ncclAllGather(rows[local].get() + first_ + local, rows[local].get(), 1,
                                    ncclUint8, comms_[local], streams[local].get());
      });
    }
    for (const cuda::Owned<cudaStream_t>& stream : streams) {
      const auto ended = [&] {
        status.Update(Health());
        return !status.ok() || cuda::Query(stream) != cudaErrorNotReady;
      };
      if (!cuda::Poll(ended, kPatience)) status = TooLate();
      if (!status.ok()) cuda::Abandon(stream);
    }
    return status;
  }

  // Makes `count` calls as one, and waits until NCCL has queued them. A run may cut that short.
  absl::Status Group(Outcome* run, int count, absl::FunctionRef<ncclResult_t(int)> call) {
    const auto overdue = [&] { return run != nullptr && run->Interrupted(); };
    std::unique_lock no_freeing(cuda::FreeingLock(), std::defer_lock);
    cuda::Poll([&] { return no_freeing.try_lock() || overdue(); }, kPatience);
    if (!no_freeing.owns_lock()) return TooLate();
    const std::scoped_lock lock(mutex_);
    const cuda::DeviceGuard guard(gpus_[0].gpu);
    ABSL_RETURN_IF_ERROR(CheckNccl(Nccl().ncclGroupStart()));
    absl::Status status;
    for (int i = 0; i < count && status.ok(); ++i) status = CheckNccl(call(i));
    status.Update(CheckNccl(Nccl().ncclGroupEnd()));
    if (status.ok()) {
      ncclResult_t state = ncclSuccess;
      cuda::Poll([&] { return (state = State()) != ncclInProgress || overdue(); }, kPatience);
      status = state == ncclInProgress ? TooLate() : CheckNccl(state);
    }
    if (!status.ok()) Disconnect();
    return status;
  }

  // A failure of any rank, or else whether any is still busy with the last group.
  ncclResult_t State() const {
    ncclResult_t overall = ncclSuccess;
    for (ncclComm_t comm : comms_) {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = Nccl().ncclCommGetAsyncError(comm, &state);
      if (asked != ncclSuccess) return asked;
      if (state != ncclSuccess && state != ncclInProgress) return state;
      if (state == ncclInProgress) overall = state;
    }
    return overall;
  }

  void Disconnect() {
    if (connected()) AbortInBackground(gpus_[0], std::exchange(comms_, {}));
  }

  const std::vector<Device> gpus_;
  const int first_;
  const int ranks_;
  std::optional<ncclUniqueId> id_;
  std::mutex mutex_;  // The CPU comp nodes of a run ask after its health from other threads.
  std::vector<ncclComm_t> comms_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<GpuTransport>> OpenNccl(std::span<const Device> gpus) {
  ABSL_RETURN_IF_ERROR(Nccl().library.status());
  static auto& known = *new std::map<std::vector<Device>, std::weak_ptr<GpuTransport>>;
  const std::scoped_lock turn(GpuTransport::Turn());
  std::weak_ptr<GpuTransport>& entry = known[{gpus.begin(), gpus.end()}];
  std::shared_ptr<GpuTransport> transport = entry.lock();
  for (const Device& gpu : gpus) {
    ABSL_RETURN_IF_ERROR(Within(gpu.name(), cuda::DeviceGuard(gpu.gpu).status()));
  }
  if (transport == nullptr) {
    entry = transport = std::make_shared<NcclTransport>(gpus, 0, Count(gpus), std::nullopt);
  }
  if (!transport->connected()) ABSL_RETURN_IF_ERROR(transport->Connect());
  return transport;
}

absl::StatusOr<std::string> NcclInvitation(int rank) {
  ABSL_RETURN_IF_ERROR(Nccl().library.status());
  if (rank != 0) return "";
  ncclUniqueId id;
  ABSL_RETURN_IF_ERROR(CheckNccl(Nccl().ncclGetUniqueId(&id)));
  return std::string(id.internal, sizeof(id.internal));
}

absl::StatusOr<std::shared_ptr<GpuTransport>> JoinNccl(const Topology& topology,
                                                       const std::string& invitation) {
  const std::vector<Device> gpus = topology.Gpus();
  if (gpus.empty()) return nullptr;
  ncclUniqueId id;
  invitation.copy(id.internal, sizeof(id.internal));
  const std::vector<int> ranks = topology.GpuRanks();
  std::shared_ptr<GpuTransport> transport = std::make_shared<NcclTransport>(
      gpus, ranks[topology.FirstOf(topology.rank)], std::ranges::max(ranks) + 1, id);
  const std::scoped_lock turn(GpuTransport::Turn());
  ABSL_RETURN_IF_ERROR(transport->Connect());
  return transport;
}

}  // namespace plait::internal
