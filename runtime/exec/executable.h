// Defines an executable: a plan with its kernels resolved.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plait/runtime/exec/comp_nodes.h"
#include "plait/runtime/kernel/observer.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Tells an observer where the operands of the current step are.
struct LiveStep {
  const Plan& plan;
  const Instruction& instruction;
  std::span<std::byte* const> slots;
  Gpus* gpus;
};

// An executable is immutable, so any number of runs may share it.
class Executable {
 public:
  // An action is an instruction, or one GPU's part of a batch, with nothing left to look up.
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
    KernelFn fn;
    Step step;
    const Instruction* instruction;  // It is the first, if the action stands for several.
    // This action waits until the first `messages` of comp node `messages_of` have completed.
    int messages;
    int messages_of;
    int segment = kNone;  // This segment starts at this action.
  };

  // A segment is consecutive actions of a GPU's list that need nothing from the host, and so can be
  // replayed as one CUDA graph.
  struct Segment {
    int length;
    std::vector<int> queues;  // The segment puts work on these queues.
  };

  // Describes a send or a receive of a CPU comp node. It starts at its place in the list, and
  // overlaps the kernels until one of them needs it or the comp node's next exchange begins.
  struct Message {
    bool incoming;
    int process;
    int channel;  // It distinguishes the pairs of comp nodes of two processes.
    Address address;
    int64_t bytes;
    std::string_view label;
  };

  static absl::StatusOr<std::unique_ptr<const Executable>> Create(Plan given,
                                                                  const CompNodes& comp_nodes);

  const Plan& plan() const { return plan_; }
  // Returns a number that no other executable of this process has, even after this one is gone.
  uint64_t id() const { return id_; }

  bool uses_streams() const { return uses_streams_; }
  // Returns whether any comp node reads the memory of another.
  bool exchanges() const { return exchanges_; }

  // See Topology::ListOf. Since a list is in the plan's order, a stream never waits for a record
  // that has not been queued.
  const std::vector<std::vector<Action>>& lists() const { return lists_; }
  const std::vector<Segment>& segments() const { return segments_; }
  // Returns the slots whose addresses a segment's CUDA graph may hold.
  const std::vector<int>& captured_slots() const { return captured_slots_; }

  // Indexed by comp node.
  const std::vector<std::vector<Message>>& messages() const { return messages_; }
  int records(int queue) const { return records_[queue]; }

  // Returns the slots, with only the constants bound.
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
  bool exchanges_ = false;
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
