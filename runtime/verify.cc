#include "plait/runtime/verify.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

// The index of the element at `position` in a dense tensor. Its first axis has no end.
Shape IndexAt(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (int axis = Count(shape) - 1; axis >= 0; position /= shape[axis--]) {
    index[axis] = axis == 0 ? position : position % shape[axis];
  }
  return index;
}

// A box of a dense buffer of `shape` that holds every element of the view.
Box BoundingBox(const Layout& view, const Shape& shape) {
  const Shape first = IndexAt(view.offset, shape);
  Shape last = first;
  for (int i = 0; i < view.rank(); ++i) {
    const Shape step = IndexAt(view.strides[i], shape);
    for (int axis = 0; axis < Count(shape); ++axis) last[axis] += (view.shape[i] - 1) * step[axis];
  }
  Box box = Box::Whole(shape);
  for (int axis = Count(shape) - 1; axis >= 0; --axis) {
    if (axis > 0 && last[axis] >= shape[axis]) {
      last[axis - 1] +=
          last[axis] / shape[axis];  // The view wraps round, so it may be anywhere on this axis.
    } else {
      box.begin[axis] = first[axis];
      box.shape[axis] = last[axis] - first[axis] + 1;
    }
  }
  return box;
}

int64_t SharedElements(const Box& a, const Box& b) {
  int64_t count = 1;
  for (int axis = 0; axis < Count(a.shape) && count > 0; ++axis) {
    const int64_t end = std::min(a.begin[axis] + a.shape[axis], b.begin[axis] + b.shape[axis]);
    count *= std::max<int64_t>(end - std::max(a.begin[axis], b.begin[axis]), 0);
  }
  return count;
}

// Walks the instructions in order. It credits only a direct wait, never one by way of a third comp
// node, which errs on the safe side and keeps it linear in the size of the mesh.
class Verifier {
 public:
  explicit Verifier(const Plan& plan)
      : plan_(plan),
        finished_(plan.comp_nodes, std::vector<int>(plan.comp_nodes, kNone)),
        records_(plan.comp_nodes),
        histories_(plan.buffers.size()),
        tenants_(plan.comp_nodes) {}

  absl::Status Run() {
    for (now_ = 0; now_ < Count(plan_.instructions); ++now_) {
      ABSL_RETURN_IF_ERROR(Check(plan_.instructions[now_]));
    }
    for (int id = 0; id < Count(plan_.buffers); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.in_arena() || buffer.given ||
          histories_[id].written == ElementCount(buffer.shape)) {
        continue;
      }
      return absl::InternalError(
          absl::StrCat("unsound plan: output buffer b", id, " is not all written"));
    }
    return absl::OkStatus();
  }

 private:
  struct Access {
    int instruction;
    Box box;
  };

  struct History {
    std::vector<Access> writes;
    std::vector<Access> remote_reads;
    std::vector<Box> first_writes;  // Disjoint, with `written` elements in all.
    int64_t written = 0;
    Shape reach;  // Along each axis, where the last of them ends.
    int evicted_by = kNone;
  };

  absl::Status Check(const Instruction& instruction) {
    if (instruction.kind == Instruction::Kind::kRecord) {
      records_[instruction.comp_node].push_back(now_);
      if (instruction.count != Count(records_[instruction.comp_node])) {
        return Fault("does not raise its event by one");
      }
    } else if (instruction.kind == Instruction::Kind::kWait) {
      if (instruction.count < 1 || instruction.count > Count(records_[instruction.peer])) {
        return Fault("waits for an event that no earlier instruction records");
      }
      int& finished = finished_[instruction.comp_node][instruction.peer];
      finished = std::max(finished, records_[instruction.peer][instruction.count - 1]);
    }
    finished_[instruction.comp_node][instruction.comp_node] = now_;
    for (const Operand& input : instruction.inputs) {
      ABSL_RETURN_IF_ERROR(Touch(input, /*writes=*/false));
    }
    for (const Operand& output : instruction.outputs) {
      ABSL_RETURN_IF_ERROR(Touch(output, /*writes=*/true));
    }
    // Only now, for an instruction's outputs must not take the bytes of its own inputs either.
    for (const auto* operands : {&instruction.inputs, &instruction.outputs}) {
      for (const Operand& operand : *operands) {
        const int evicted_by = histories_[operand.buffer].evicted_by;
        if (evicted_by != kNone) {
          return Fault("uses bytes that were given to another buffer at", evicted_by);
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status Touch(const Operand& operand, bool writes) {
    if (operand.layout.size() == 0) return absl::OkStatus();
    const Buffer& buffer = plan_.buffers[operand.buffer];
    const Instruction& instruction = plan_.instructions[now_];
    const int64_t elements = ElementCount(buffer.shape);
    if (elements == 0 || buffer.bytes != elements * SizeOf(operand.dtype())) {
      return Fault("mistakes a buffer's type");
    }
    Box box = BoundingBox(operand.layout, buffer.shape);
    if (SharedElements(box, Box::Whole(buffer.shape)) != ElementCount(box.shape)) {
      return Fault("leaves its buffer");
    }
    const bool remote = buffer.comp_node != instruction.comp_node;
    if (remote && (writes || instruction.kind != Instruction::Kind::kCopy)) {
      return Fault("uses another comp node's memory other than as a copy's source");
    }
    if (buffer.given) return writes ? Fault("writes an input") : absl::OkStatus();
    return writes ? Write(operand, std::move(box))
                  : Read(histories_[operand.buffer], elements, std::move(box), remote);
  }

  absl::Status Read(History& history, int64_t elements, Box box, bool remote) {
    if (history.written < elements && WrittenIn(history, box) < ElementCount(box.shape)) {
      return Fault("reads bytes that nothing has written");
    }
    if (!remote) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(CheckAfter(history.writes, box));
    history.remote_reads.push_back({now_, std::move(box)});
    return absl::OkStatus();
  }

  absl::Status Write(const Operand& operand, Box box) {
    History& history = histories_[operand.buffer];
    if (history.writes.empty()) ABSL_RETURN_IF_ERROR(MoveIn(operand.buffer));
    ABSL_RETURN_IF_ERROR(CheckAfter(history.remote_reads, box));
    if (ElementCount(box.shape) == operand.layout.size() && WrittenIn(history, box) == 0) {
      history.written += operand.layout.size();
      history.first_writes.push_back(box);
      history.reach.resize(box.shape.size());
      for (int axis = 0; axis < Count(box.shape); ++axis) {
        history.reach[axis] = std::max(history.reach[axis], box.begin[axis] + box.shape[axis]);
      }
    }
    history.writes.push_back({now_, std::move(box)});
    return absl::OkStatus();
  }

  static int64_t WrittenIn(const History& history, const Box& box) {
    // A buffer is often filled from front to back, in very many parts.
    for (int axis = 0; axis < Count(history.reach); ++axis) {
      if (box.begin[axis] >= history.reach[axis]) return 0;
    }
    int64_t count = 0;
    for (const Box& written : history.first_writes) count += SharedElements(written, box);
    return count;
  }

  // Ends the life of the buffers whose bytes this one takes.
  absl::Status MoveIn(int id) {
    const Buffer& buffer = plan_.buffers[id];
    if (!buffer.in_arena()) return absl::OkStatus();
    if (buffer.offset + buffer.bytes > plan_.arena_bytes[buffer.comp_node]) {
      return Fault("leaves its arena");
    }
    std::map<int64_t, int>& tenants = tenants_[buffer.comp_node];
    auto tenant = tenants.upper_bound(buffer.offset);
    while (tenant != tenants.end() &&
           plan_.buffers[tenant->second].offset < buffer.offset + buffer.bytes) {
      History& old = histories_[tenant->second];
      ABSL_RETURN_IF_ERROR(
          CheckAfter(old.remote_reads, Box::Whole(plan_.buffers[tenant->second].shape)));
      old = {.evicted_by = now_};
      tenant = tenants.erase(tenant);
    }
    tenants[buffer.offset + buffer.bytes] = id;
    return absl::OkStatus();
  }

  absl::Status CheckAfter(const std::vector<Access>& earlier, const Box& box) const {
    const std::vector<int>& finished = finished_[plan_.instructions[now_].comp_node];
    for (const Access& access : earlier) {
      if (SharedElements(access.box, box) == 0) continue;
      if (finished[plan_.instructions[access.instruction].comp_node] < access.instruction) {
        return Fault("races with", access.instruction);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Fault(std::string_view what, int other = kNone) const {
    const auto describe = [&](int index) {
      const Instruction& instruction = plan_.instructions[index];
      return absl::StrCat(
          " instruction ", index, " (", instruction.name(), " on comp node ", instruction.comp_node,
          instruction.does_work() ? " for " + plan_.labels[instruction.label] : "", ")");
    };
    return absl::InternalError(absl::StrCat("unsound plan:", describe(now_), " ", what,
                                            other == kNone ? "" : describe(other)));
  }

  const Plan& plan_;
  int now_ = 0;
  // [a][b] is the last instruction of comp node b that a's waits so far show to have finished.
  std::vector<std::vector<int>> finished_;
  std::vector<std::vector<int>> records_;  // For each comp node, the instructions that record.
  std::vector<History> histories_;
  std::vector<std::map<int64_t, int>> tenants_;  // For each arena, its buffers by their ends.
};

}  // namespace

absl::Status Verify(const Plan& plan) { return Verifier(plan).Run(); }

}  // namespace plait::internal
