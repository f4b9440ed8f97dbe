// The plan: everything one run does, as plain data.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plait/runtime/kernel.h"
#include "plait/runtime/layout.h"
#include "plait/runtime/tensor.h"

namespace plait::internal {

inline constexpr int kNone = -1;

// A block of memory on one comp node. Slot N is the arena of comp node N, which buffers share
// at their offsets. Every later slot is one buffer, whose memory the caller of a run supplies.
struct Buffer {
  int comp_node;
  Shape shape;
  int64_t bytes;
  int slot;
  int64_t offset = 0;
  bool given = false;  // It holds an input, a param or a constant, and is only read.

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
};

struct Instruction {
  enum class Kind : uint8_t {
    kLaunch,  // Runs `kernel`. One that updates an operand lists it as an input and an output.
    kCopy,    // Moves the bytes of an input, from any comp node, to an output of the same type.
    kRecord,  // Raises this comp node's event to `count`.
    kWait,    // Holds this comp node until the event of `peer` reaches `count`.
  };

  Kind kind;
  int comp_node;
  int label = kNone;  // Indexes Plan::labels.
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;

  Kernel kernel;
  int64_t scratch_bytes = 0;  // For each lane. If there are any, the last output holds them.

  int exchange = kNone;  // Copies with one number are independent, so a transport may batch them.

  int peer = kNone;
  int count = 0;

  bool does_work() const { return kind == Kind::kLaunch || kind == Kind::kCopy; }
  std::string_view name() const;
};

struct Plan {
  struct Constant {
    int slot;
    Tensor value;
  };

  int comp_nodes = 1;
  int team = 1;  // The most threads that work on one kernel.
  int slots = 1;
  std::vector<Buffer> buffers;
  std::vector<Constant> constants;
  std::vector<int64_t> arena_bytes;
  // In an order that is right for one thread too: every wait follows its record.
  std::vector<Instruction> instructions;
  std::vector<std::string> labels;

  Signature SignatureOf(const Instruction& instruction) const;

  // What the instruction copies from one comp node to another.
  int64_t MovedBytes(const Instruction& instruction) const;
};

// One line for each instruction.
std::string Listing(const Plan& plan);

}  // namespace plait::internal
