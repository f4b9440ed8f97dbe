// Defines the plan: everything that one run does, as plain data.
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

// A buffer is a block of memory on one comp node. Slot N is the arena of comp node N, which buffers
// share at their offsets. Every later slot is one buffer, which the caller of a run supplies.
struct Buffer {
  int comp_node;
  Shape shape;
  int64_t bytes;
  int slot;
  int64_t offset = 0;
  bool given = false;     // It holds an input, a param or a constant, and is only read.
  bool has_gaps = false;  // It spans a caller's view, whose gaps must not be written.
  bool state = false;     // It holds values from earlier runs, which kernels may update in place.
  bool lingers = false;   // `PlanBuilder::Linger` describes this.

  // This identifies a piece of a param that no run changes. Equal pieces share it, in all plans.
  int weight = kNone;

  bool in_arena() const { return slot == comp_node; }
};

// An operand is a view of a buffer.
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
    kLaunch,  // Runs `kernel`. An operand that it updates is both an input and an output.
    kCopy,    // Moves the bytes of an input, from any comp node, to an output of the same type.
    kRecord,  // Raises this queue's event to `count`.
    kWait,    // Holds this queue until the event of queue `peer` reaches `count`.
    // These are the halves of a copy between processes, or of one that a transport carries. `peer`
    // is the comp node that has the other half.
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
  // Each lane gets this many. If it is not 0, the last output holds them.
  int64_t scratch_bytes = 0;

  Route route = Route::kLocal;
  // The copies of one exchange are consecutive, and independent of each other.
  int exchange = kNone;

  int peer = kNone;
  int count = 0;
  // This is set if the exchange is an in-place all-gather: every rank sends its own block of a row
  // to all the others, and receives the rest of that row, whose blocks are in rank order.
  bool gathers = false;

  bool does_work() const { return kind != Kind::kRecord && kind != Kind::kWait; }
  bool is_message() const { return kind == Kind::kSend || kind == Kind::kReceive; }
  std::string_view name() const;
};

// Returns the size of the first batch of `instructions`, whose members are in flight together. A
// batch is the part of an exchange that a transport or messages carry, or else one instruction.
int BatchSize(std::span<const Instruction> instructions);

struct Plan {
  struct Constant {
    int comp_node;
    int slot;
    Tensor value;
  };

  // Describes a value that a kernel computes from a weight, once for all runs. The caller of a run
  // binds it to `slot`.
  struct PrepackedWeight {
    Kernel kernel;
    Operand source;
    Layout layout;
    int slot;
  };

  Topology topology;
  int team = 1;               // At most this many threads work on one CPU kernel.
  bool reproducible = false;  // Each kernel gets this in its signature.
  int slots = 1;
  std::vector<Buffer> buffers;
  std::vector<Constant> constants;
  std::vector<PrepackedWeight> prepacked;
  std::vector<int64_t> arena_bytes;
  // One thread could run these in order: every wait follows its record.
  std::vector<Instruction> instructions;
  std::vector<std::string> labels;
  // This is a hash of the ends and sizes of the copies between all processes, in order. If it is
  // the same in every process, then every send matches its receive.
  uint64_t traffic_digest = 0;

  // Gives a launch `bytes` of scratch memory for each lane, as its last output.
  void AddScratch(Instruction& launch, int64_t bytes);

  Address AddressOf(const Operand& operand) const;
  Signature SignatureOf(const Instruction& instruction) const;

  // Returns how many bytes the instruction brings to its comp node from another.
  int64_t MovedBytes(const Instruction& instruction) const;
};

// Returns the plan as text, with one line for each instruction.
std::string Listing(const Plan& plan);

}  // namespace plait::internal
