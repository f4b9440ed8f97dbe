#include "plait/comm/transport/nccl.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <utility>

#include "plait/comm/transport/communicators.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/api.h"
#include "plait/runtime/cuda/memory.h"
#include "plait/runtime/cuda/transport_lock.h"

namespace plait::internal {
namespace {

class NcclTransport final : public GpuTransport {
 public:
  // Given an `id`, the GPUs are the ranks from `first` on of a communicator that spans processes.
  NcclTransport(std::span<const Device> gpus, int first, int ranks, std::optional<ncclUniqueId> id)
      : comms_({gpus.begin(), gpus.end()}), first_(first), ranks_(ranks), id_(id) {}

  Carry Prepare(int rank, std::vector<Message> messages, bool gathers) override {
    const int local = rank - first_;
    if (gathers) {
      const Message own = *std::ranges::find(messages, false, &Message::incoming);
      return [=, this](const KernelContext& context, cudaStream_t stream) {
        std::byte* block = context.Locate(own.address);
        const auto gather = [&](int /*index*/) {
          return Nccl().ncclAllGather(block, block - rank * own.bytes, own.bytes, ncclUint8,
                                      comms_[local], stream);
        };
        return comms_.GroupOn(local, 1, gather, [&] { return context.stopped(); });
      };
    }
    return [this, local, messages = std::move(messages)](const KernelContext& context,
                                                         cudaStream_t stream) {
      const auto post = [&](int index) {
        const auto& [incoming, peer, address, bytes] = messages[index];
        std::byte* data = context.Locate(address);
        return incoming ? Nccl().ncclRecv(data, bytes, ncclUint8, peer, comms_[local], stream)
                        : Nccl().ncclSend(data, bytes, ncclUint8, peer, comms_[local], stream);
      };
      return comms_.GroupOn(local, Count(messages), post, [&] { return context.stopped(); });
    };
  }

  bool connected() const override { return comms_.open(); }

  absl::Status Connect() override {
    ncclUniqueId id;
    if (id_) {
      id = *id_;
      id_.reset();
    } else if (ranks_ > Count(comms_.gpus())) {
      return absl::UnavailableError(
          "a failed run has closed NCCL between the processes; compile the graph again");
    } else {
      ABSL_RETURN_IF_ERROR(CheckNccl(Nccl().ncclGetUniqueId(&id)));
    }
    absl::Status status = comms_.Open(id, first_, ranks_);
    if (status.ok()) status = WarmUp();
    if (!status.ok()) Abort();
    return status;
  }

  void MarkBroken() override { broken_ = true; }

  absl::Status Health() override {
    return broken_ ? absl::UnavailableError("only some GPUs began an exchange") : comms_.Health();
  }

  void Abort() override {
    comms_.Abort();
    broken_ = false;
  }

 private:
  // NCCL connects two ranks at their first message, which is too slow for a run with a deadline.
  absl::Status WarmUp() {
    std::vector<Memory> rows;
    std::vector<cuda::Owned<cudaStream_t>> streams;
    for (const Device& gpu : comms_.gpus()) {
      ABSL_ASSIGN_OR_RETURN(rows.emplace_back(), cuda::AllocateOnGpu(gpu.gpu, ranks_));
      ABSL_ASSIGN_OR_RETURN(streams.emplace_back(), cuda::NewStream(gpu.gpu, /*urgent=*/true));
    }
    absl::Status status = ExchangeBytes(rows, streams);
    for (const cuda::Owned<cudaStream_t>& stream : streams) {
      const auto ended = [&] {
        status.Update(Health());
        return !status.ok() || cuda::Query(stream) != cudaErrorNotReady;
      };
      if (!cuda::Poll(ended, Communicators::kPatience)) {
        status = absl::DeadlineExceededError("NCCL's first messages did not arrive in time");
      }
    }
    if (status.ok()) return status;
    Abort();
    for (const cuda::Owned<cudaStream_t>& stream : streams) cuda::Abandon(stream);
    return status;
  }

  // Sends a byte between every two ranks, and then gathers one from each.
  absl::Status ExchangeBytes(std::span<const Memory> rows,
                             std::span<const cuda::Owned<cudaStream_t>> streams) {
    const int locals = Count(rows);
    std::shared_lock no_freeing(cuda::FreeingLock(), std::defer_lock);
    if (!cuda::Poll([&] { return no_freeing.try_lock(); }, Communicators::kPatience)) {
      return absl::DeadlineExceededError("NCCL cannot start while freeing memory waits for a GPU");
    }
    ABSL_RETURN_IF_ERROR(comms_.GroupOnAll(2 * locals * (ranks_ - 1), [&](int index) {
      const int local = index / 2 % locals;
      const int rank = first_ + local;
      const int peer = (rank + 1 + index / 2 / locals) % ranks_;
      std::byte* row = rows[local].get();
      cudaStream_t stream = streams[local].get();
      return index % 2 == 0
                 ? Nccl().ncclSend(row + rank, 1, ncclUint8, peer, comms_[local], stream)
                 : Nccl().ncclRecv(row + peer, 1, ncclUint8, peer, comms_[local], stream);
    }));
    return comms_.GroupOnAll(locals, [&](int local) {
      return Nccl().ncclAllGather(rows[local].get() + first_ + local, rows[local].get(), 1,
                                  ncclUint8, comms_[local], streams[local].get());
    });
  }

  Communicators comms_;
  const int first_;
  const int ranks_;
  std::optional<ncclUniqueId> id_;
  std::atomic<bool> broken_ = false;
};

std::shared_ptr<GpuTransport> SharedTransport(std::span<const Device> gpus) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::vector<Device>, std::weak_ptr<GpuTransport>>;
  const std::scoped_lock lock(mutex);
  std::weak_ptr<GpuTransport>& entry = known[{gpus.begin(), gpus.end()}];
  std::shared_ptr<GpuTransport> transport = entry.lock();
  if (transport == nullptr) {
    entry = transport = std::make_shared<NcclTransport>(gpus, 0, Count(gpus), std::nullopt);
  }
  return transport;
}

absl::StatusOr<std::shared_ptr<GpuTransport>> Connected(std::shared_ptr<GpuTransport> transport,
                                                        std::span<const Device> gpus) {
  for (const Device& gpu : gpus) {
    ABSL_RETURN_IF_ERROR(Annotate(gpu.name(), cuda::DeviceGuard(gpu.gpu).status()));
  }
  const cuda::TransportLock lock(gpus);
  if (!transport->connected()) ABSL_RETURN_IF_ERROR(transport->Connect());
  return transport;
}

}  // namespace

absl::StatusOr<std::shared_ptr<GpuTransport>> OpenNccl(std::span<const Device> gpus) {
  ABSL_RETURN_IF_ERROR(Nccl().library.status());
  return Connected(SharedTransport(gpus), gpus);
}

absl::StatusOr<std::string> NcclUniqueId(int rank) {
  ABSL_RETURN_IF_ERROR(Nccl().library.status());
  if (rank != 0) return "";
  ncclUniqueId id;
  ABSL_RETURN_IF_ERROR(CheckNccl(Nccl().ncclGetUniqueId(&id)));
  return std::string(id.internal, sizeof(id.internal));
}

absl::StatusOr<std::shared_ptr<GpuTransport>> JoinNccl(const Topology& topology,
                                                       const std::string& unique_id) {
  const std::vector<Device> gpus = topology.Gpus();
  if (gpus.empty()) return nullptr;
  ncclUniqueId id;
  unique_id.copy(id.internal, sizeof(id.internal));
  const std::vector<int> ranks = topology.GpuRanks();
  return Connected(std::make_shared<NcclTransport>(gpus, ranks[topology.FirstOf(topology.rank)],
                                                   std::ranges::max(ranks) + 1, id),
                   gpus);
}

}  // namespace plait::internal
