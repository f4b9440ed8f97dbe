// The plan: everything one run does, as plain data.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plait/runtime/base/layout.h"
#include "plait/runtime/kernel/kernel.h"
#include "plait/runtime/plan/topology.h"
#include "plait/runtime/tensor/tensor.h"

namespace plait::internal {

// A block of memory on one comp node. Slot N is the arena of comp node N, which buffers share
// at their offsets. Every later slot is one buffer, whose memory the caller of a run supplies.
struct Buffer {
  int comp_node;
  Shape shape;
  int64_t bytes;
  int slot;
  int64_t offset = 0;
  bool given = false;     // It holds an input, a param or a constant, and is only read.
  bool has_gaps = false;  // It spans a view of the caller's, and the rest must be left alone.

  // For a param that no run changes: a number that its equal pieces share, in all plans.
  int weight = kNone;

  bool in_arena() const { return slot == comp_node; }
};

// A view of a buffer.
struct Operand {
  int buffer = kNone;
  Layout layout;

  const Shape& shape() const { return layout.shape; }
  DType dtype() const { return layout.dtype; }

  Operand With(Layout view) const { return {buffer, std::move(view)}; }
  Operand Slice(const Box& box) const { return With(layout.Slice(box)); }
  Operand Slice(int axis, int64_t begin, int64_t length) const {
    return With(layout.Slice(axis, begin, length));
  }
  Operand Broadcast(const Shape& shape) const { return With(layout.Broadcast(shape)); }

  auto operator<=>(const Operand&) const = default;
};

struct Instruction {
  enum class Kind : uint8_t {
    kLaunch,  // Runs `kernel`. One that updates an operand lists it as an input and an output.
    kCopy,    // Moves the bytes of an input, from any comp node, to an output of the same type.
    kRecord,  // Raises this queue's event to `count`.
    kWait,    // Holds this queue until the event of queue `peer` reaches `count`.
    // The halves of a copy between processes, or of one that a transport carries. `peer` is the
    // comp node that has the other half.
    kSend,
    kReceive,
  };

  Kind kind;
  int comp_node;
  int queue = kNone;
  int label = kNone;  // Indexes Plan::labels.
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;

  Kernel kernel;
  int64_t scratch_bytes = 0;  // For each lane. If there are any, the last output holds them.

  Route route = Route::kLocal;
  int exchange = kNone;  // Copies with one number are neighbours, and independent of each other.

  int peer = kNone;
  int count = 0;
  // Whether the exchange is an all-gather in place: every rank sends its own block of a row to all
  // the others, and receives the rest of that row, whose blocks are in the order of the ranks.
  bool gathers = false;

  bool does_work() const { return kind != Kind::kRecord && kind != Kind::kWait; }
  bool is_message() const { return kind == Kind::kSend || kind == Kind::kReceive; }
  std::string_view name() const;
};

// How many instructions at the front are under way together: the part of an exchange that a
// transport or messages carry, or else just the first.
int BatchSize(std::span<const Instruction> instructions);

struct Plan {
  struct Constant {
    int comp_node;
    int slot;
    Tensor value;
  };

  // What a kernel makes of a weight, once for all runs. The caller of a run binds it to the slot.
  struct PrepackedWeight {
    Kernel kernel;
    Operand source;
    Layout layout;
    int slot;
  };

  Topology topology;
  int team = 1;  // The most threads that work on one CPU kernel.
  int slots = 1;
  std::vector<Buffer> buffers;
  std::vector<Constant> constants;
  std::vector<PrepackedWeight> prepacked;
  std::vector<int64_t> arena_bytes;
  // In an order that is right for one thread too: every wait follows its record.
  std::vector<Instruction> instructions;
  std::vector<std::string> labels;
  // Of the ends and sizes of the copies between all processes, in order. Where it is the same on
  // each, every send meets its receive.
  uint64_t traffic_digest = 0;

  // Gives a launch so many bytes for each lane, as its last output.
  void AddScratch(Instruction& launch, int64_t bytes);

  Address AddressOf(const Operand& operand) const;
  Signature SignatureOf(const Instruction& instruction) const;

  // What the instruction brings to its comp node from another.
  int64_t MovedBytes(const Instruction& instruction) const;
};

// One line for each instruction.
std::string Listing(const Plan& plan);

}  // namespace plait::internal
