#include "plait/runtime/cuda/copies.h"

#include <algorithm>
#include <set>
#include <shared_mutex>
#include <utility>

#include "plait/runtime/cuda/memory.h"
#include "plait/runtime/cuda/streams.h"

namespace plait::internal::cuda {
namespace {

cudaError_t CopyByDevices(int from_gpu, const std::byte* from, int to_gpu, std::byte* to,
                          const PitchedRows& rows, cudaStream_t stream) {
  if (rows.count == 1) return cudaMemcpyPeerAsync(to, to_gpu, from, from_gpu, rows.bytes, stream);
  const cudaMemcpy3DPeerParms pitched{
      .srcPtr = make_cudaPitchedPtr(const_cast<std::byte*>(from), rows.from_pitch, rows.bytes,
                                    rows.count),
      .srcDevice = from_gpu,
      .dstPtr = make_cudaPitchedPtr(to, rows.to_pitch, rows.bytes, rows.count),
      .dstDevice = to_gpu,
      .extent = make_cudaExtent(rows.bytes, rows.count, 1)};
  return cudaMemcpy3DPeerAsync(&pitched, stream);
}

cudaError_t CopyByAddresses(const std::byte* from, std::byte* to, const PitchedRows& rows,
                            cudaStream_t stream) {
  if (rows.count == 1) return cudaMemcpyAsync(to, from, rows.bytes, cudaMemcpyDefault, stream);
  return cudaMemcpy2DAsync(to, rows.to_pitch, from, rows.from_pitch, rows.bytes, rows.count,
                           cudaMemcpyDefault, stream);
}

}  // namespace

// A capture refuses the calls that name the devices. Elsewhere those are more reliable, since they
// also reach a caller's memory pool that the other GPU has not mapped.
internal::KernelFn PeerCopy(int from_gpu, int to_gpu, const PitchedRows& rows) {
  return [=](const KernelContext& context) {
    Queues& queues = CudaStreams::Of(context).queues();
    const DeviceGuard guard(to_gpu);
    cudaStream_t stream = queues.Next(context.queue);
    if (context.stopped()) return;
    const cudaError_t error =
        queues.capturing(context.queue)
            ? CopyByAddresses(context.input(0), context.output(0), rows, stream)
            : CopyByDevices(from_gpu, context.input(0), to_gpu, context.output(0), rows, stream);
    if (error != cudaSuccess) context.Fail(Check(error, "copy between GPUs"));
  };
}

internal::KernelFn HostCopy(Staging& staging, cudaMemcpyKind direction, int64_t bytes) {
  return [&staging, direction, bytes](const KernelContext& context) {
    // The GPU's queue has only enqueued its waits for this copy, so the host must drain it.
    if (direction == cudaMemcpyHostToDevice && context.streams != nullptr) {
      context.streams->Drain(context.queue, context.label);
    }
    if (context.stopped()) return;
    const absl::Status status = staging.Copy(direction, context.input(0), context.output(0), bytes);
    if (!status.ok()) context.Fail(status);
  };
}

internal::KernelFn CarriedCopies(GpuTransport& transport, const Plan& plan,
                                 const Instruction& first, std::span<const Instruction> exchange) {
  const Topology& topology = plan.topology;
  const std::vector<int> ranks = topology.GpuRanks();
  std::vector<GpuTransport::Message> messages;
  std::set<int> own_queues;
  std::set<int> comp_nodes;
  for (const Instruction& half : exchange) {
    comp_nodes.insert(half.comp_node);
    if (ranks[half.comp_node] != ranks[first.comp_node]) continue;
    const bool incoming = half.kind == Instruction::Kind::kReceive;
    const Operand& operand = (incoming ? half.outputs : half.inputs)[0];
    messages.push_back(
        {incoming, ranks[half.peer], plan.AddressOf(operand), operand.layout.bytes()});
    own_queues.insert(half.queue);
  }
  std::vector<int> party(comp_nodes.size());
  std::ranges::transform(comp_nodes, party.begin(), [&](int n) { return topology.ListOf(n); });

  // While one half of a message waits on its GPU, a CUDA call that waits for that GPU could keep
  // the other half from being launched. So the threads queue an exchange together, and do nothing
  // else.
  return [&transport, party, self = topology.ListOf(first.comp_node), stage = 2 * first.exchange,
          own_queues = std::vector(own_queues.begin(), own_queues.end()),
          carry = transport.Prepare(ranks[first.comp_node], std::move(messages), first.gathers)](
             const KernelContext& context) {
    CudaStreams& streams = CudaStreams::Of(context);
    Queues& queues = streams.queues();
    const auto stopped = [&] { return context.stopped(); };
    queues.Join(own_queues, context.queue);
    cudaStream_t stream = queues.Next(context.queue);
    std::shared_lock no_freeing(FreeingLock(), std::defer_lock);
    Poll([&] { return no_freeing.try_lock() || stopped(); });
    if (stopped() || !streams.Meet(self, party, stage + 1, stopped)) return;

    const absl::Status status = carry(context, stream);
    if (!status.ok()) context.Fail(status);
    if (!status.ok() || !streams.Meet(self, party, stage + 2, stopped)) {
      return transport.MarkBroken();
    }
    no_freeing.unlock();
    queues.Fork(context.queue, own_queues);
  };
}

}  // namespace plait::internal::cuda
