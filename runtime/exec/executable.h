// A plan with its kernels resolved.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plait/runtime/exec/comp_nodes.h"
#include "plait/runtime/kernel/observer.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Where the operands of a step are, while it is observed.
struct LiveStep {
  const Plan& plan;
  const Instruction& instruction;
  std::span<std::byte* const> slots;
  Gpus* gpus;
};

// Immutable, so any number of runs may share it.
class Executable {
 public:
  // An instruction, or one GPU's part of a batch, with nothing left to look up.
  struct Action {
    Instruction::Kind kind;
    int queue;
    int peer;
    int count;
    bool on_gpu;
    bool peer_on_gpu;
    const Address* inputs;
    const Address* outputs;
    const Address* scratch;
    int64_t scratch_bytes;
    KernelFn routine;
    Step step;
    const Instruction* instruction;  // The first, if it stands for several.
    // This action waits until the first `messages` of comp node `messages_of` have completed.
    int messages;
    int messages_of;
    int segment = kNone;  // The one that starts here.
  };

  // Neighbours in a GPU's list that ask nothing of the host, and so can be replayed as one graph.
  struct Segment {
    int length;
    std::vector<int> queues;  // That it puts work on.
  };

  // A send or a receive of a CPU comp node. It is started in its place in the list, and goes on
  // beside the kernels until one needs it or the comp node's next exchange begins.
  struct Message {
    bool incoming;
    int process;
    int channel;  // Tells apart the pairs of comp nodes of two processes.
    Address address;
    int64_t bytes;
    std::string_view label;
  };

  static absl::StatusOr<std::unique_ptr<const Executable>> Create(Plan given,
                                                                  const CompNodes& comp_nodes);

  const Plan& plan() const { return plan_; }
  // No other executable of this process has it, even after this one is gone.
  uint64_t id() const { return id_; }

  bool uses_streams() const { return uses_streams_; }

  // See Topology::ListOf. Fed in the plan's order, a stream never waits for a record yet to come.
  const std::vector<std::vector<Action>>& lists() const { return lists_; }
  const std::vector<Segment>& segments() const { return segments_; }
  // The slots whose addresses a graph of a segment may hold.
  const std::vector<int>& captured_slots() const { return captured_slots_; }

  const std::vector<std::vector<Message>>& messages() const { return messages_; }  // By comp node.
  int records(int queue) const { return records_[queue]; }

  // The slots, with only the constants bound.
  const std::vector<std::byte*>& slots() const { return slots_; }
  const std::vector<DataCheck>& checks() const { return checks_; }

 private:
  absl::Status BindConstants(const CompNodes& comp_nodes);
  absl::Status Append(const Instruction& first, std::span<const Instruction> batch,
                      const CompNodes& comp_nodes);
  absl::StatusOr<KernelFn> Prepare(const Instruction& first, std::span<const Instruction> batch,
                                   const CompNodes& comp_nodes);
  void ListMessages();
  void FindSegments();
  void AddSegment(std::span<Action> actions);
  const Address* Locate(const std::vector<Operand>& operands);

  Plan plan_;
  uint64_t id_;
  bool uses_streams_;
  std::vector<Address> addresses_;
  std::vector<std::vector<Action>> lists_;
  int steps_ = 0;
  std::vector<Segment> segments_;
  std::vector<int> captured_slots_;
  std::vector<std::vector<Message>> messages_;
  std::vector<int> records_;
  std::vector<std::byte*> slots_;
  std::vector<Memory> gpu_constants_;
  std::vector<DataCheck> checks_;
};

}  // namespace plait::internal
