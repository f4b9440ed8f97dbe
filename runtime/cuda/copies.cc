#include "plait/runtime/cuda/copies.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/runtime/cuda/queues.h"

namespace plait::internal::cuda {

Routine PeerCopy(int from_gpu, int to_gpu, const PitchedRows& rows) {
  return [=](const Stream& stream) {
    cudaStream_t handle = stream.Next();
    if (handle == nullptr) return;
    auto* from = const_cast<std::byte*>(stream.input(0));
    std::byte* to = stream.output(0);
    const cudaMemcpy3DPeerParms pitched{
        .srcPtr = make_cudaPitchedPtr(from, rows.from_pitch, rows.bytes, rows.count),
        .srcDevice = from_gpu,
        .dstPtr = make_cudaPitchedPtr(to, rows.to_pitch, rows.bytes, rows.count),
        .dstDevice = to_gpu,
        .extent = make_cudaExtent(rows.bytes, rows.count, 1)};
    stream.Report(rows.count == 1
                      ? cudaMemcpyPeerAsync(to, to_gpu, from, from_gpu, rows.bytes, handle)
                      : cudaMemcpy3DPeerAsync(&pitched, handle),
                  "copy between GPUs");
  };
}

internal::Routine HostCopy(Staging& staging, cudaMemcpyKind direction, int64_t bytes) {
  return [&staging, direction, bytes](const Call& call) {
    // A GPU's queue has only been told to wait for what the copy must follow.
    if (direction == cudaMemcpyHostToDevice) call.streams->Drain(call.queue, call.label);
    if (call.stopped()) return;
    const absl::Status status = staging.Copy(direction, call.input(0), call.output(0), bytes);
    if (!status.ok()) call.Fail(status);
  };
}

// The plan has each whole copy on its receiver's queue. The transport works on one stream of each
// GPU, the copy queue of its first comp node, so fences hand the copy over to both ends and take it
// back.
internal::Routine CarriedCopies(GpuTransport& transport, const Plan& plan,
                                std::span<const Instruction> copies) {
  const Topology& topology = plan.topology;
  const std::vector<int> ranks = topology.GpuRanks();
  const auto rank_queue = [&](int comp_node) {
    return topology.CopyQueueOf(
        static_cast<int>(std::ranges::find(ranks, ranks[comp_node]) - ranks.begin()));
  };
  std::vector<int> rank_queues;  // Of this process's GPUs.
  for (int comp_node = 0; comp_node < topology.size(); ++comp_node) {
    if (topology.OnGpu(comp_node) && topology.IsLocal(comp_node) &&
        rank_queue(comp_node) == topology.CopyQueueOf(comp_node)) {
      rank_queues.push_back(rank_queue(comp_node));
    }
  }

  std::vector<GpuTransport::Message> messages;
  using Fences = std::map<int, std::vector<int>>;  // For a queue, those that are to follow it.
  Fences before;
  Fences after;
  const auto add = [](std::vector<int>& followers, int queue) {
    if (std::ranges::count(followers, queue) == 0) followers.push_back(queue);
  };
  for (const Instruction& copy : copies) {
    // Half of a copy has one operand, and the transport ignores the other address.
    const Operand& from = (copy.inputs.empty() ? copy.outputs : copy.inputs)[0];
    const Operand& to = (copy.outputs.empty() ? copy.inputs : copy.outputs)[0];
    const int sender = copy.inputs.empty() ? copy.peer : plan.buffers[from.buffer].comp_node;
    const int receiver = copy.outputs.empty() ? copy.peer : copy.comp_node;
    messages.push_back({ranks[sender], ranks[receiver], plan.AddressOf(from), plan.AddressOf(to),
                        from.layout.bytes()});
    for (const int end : {sender, receiver}) {
      if (topology.IsLocal(end)) add(before[copy.queue], rank_queue(end));
    }
    add(after[rank_queue(copy.comp_node)], copy.queue);
  }

  return [=, carry = transport.Prepare(std::move(messages))](const Call& call) {
    Queues& queues = Queues::Of(call);
    std::ranges::transform(rank_queues, queues.rank_streams().begin(),
                           [&](int queue) { return queues.Next(queue); });
    for (const auto& [first, then] : before) queues.Order(first, then);
    if (call.stopped()) return;
    if (const absl::Status status = carry(call, queues.rank_streams()); !status.ok()) {
      if (!call.stopped()) call.Fail(status);
      return;
    }
    for (const auto& [first, then] : after) queues.Order(first, then);
  };
}

}  // namespace plait::internal::cuda
