// Checks a finished plan.
#include <algorithm>
#include <map>
#include <utility>

#include <absl/container/inlined_vector.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

// Returns the index of the element at `position` in a dense tensor whose first axis is unbounded.
Shape IndexAt(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (int axis = Count(shape) - 1; axis >= 0; position /= shape[axis--]) {
    index[axis] = axis == 0 ? position : position % shape[axis];
  }
  return index;
}

// Returns a box of a dense buffer of `shape` that holds every element of the view.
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
      // The view wraps round, so it may be anywhere on this axis.
      last[axis - 1] += last[axis] / shape[axis];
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

bool Repeats(const Layout& view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] == 0) return true;
  }
  return false;
}

template <class... Parts>
absl::Status Unsound(const Parts&... parts) {
  return absl::InternalError(absl::StrCat("unsound plan: ", parts...));
}

// Walks the instructions in order. It counts only direct waits, never those through a third queue,
// which is conservative and keeps it linear in the size of the mesh.
class Verifier {
 public:
  explicit Verifier(const Plan& plan)
      : plan_(plan),
        finished_(plan.topology.queues(), std::vector<int>(plan.topology.queues(), kNone)),
        records_(plan.topology.queues()),
        histories_(plan.buffers.size()),
        arenas_(plan.topology.size()) {
    for (int id = 0; id < Count(plan.buffers); ++id) {
      if (plan.buffers[id].state) histories_[id].written = ElementCount(plan.buffers[id].shape);
    }
  }

  absl::Status Run() {
    for (const std::span all = plan_.instructions; now_ < Count(all);) {
      batch_ = now_;
      for (const int end = now_ + BatchSize(all.subspan(now_)); now_ < end; ++now_) {
        ABSL_RETURN_IF_ERROR(all[now_].does_work() ? CheckWork(all[now_]) : CheckEvent(all[now_]));
      }
    }
    return CheckSlots();
  }

 private:
  // A part of a buffer is the index of a box in `parts_`, or this.
  static constexpr int kAll = -1;

  struct Access {
    int instruction;
    int part;
    int earlier;  // It is the previous access in the same chain.
  };

  // Links the reads of a buffer by one queue, or that queue's writes.
  struct Chain {
    std::pair<bool, int> key;  // It holds whether they are reads, and the queue.
    int newest;
  };

  struct History {
    absl::InlinedVector<Chain, 3> chains;  // They are sorted by key.
    absl::InlinedVector<int, 2> evicted;   // This buffer reused the bytes of these buffers.
    // These parts are disjoint, with `written` elements in all.
    absl::InlinedVector<int, 2> first_writes;
    int64_t written = 0;
    Shape reach;  // Along each axis, no first write goes past this index.
    int evicted_by = kNone;
  };

  // Names the last buffer that held a range of an arena.
  struct ArenaRange {
    int64_t begin;
    int buffer;
  };

  absl::Status CheckEvent(const Instruction& event) {
    if (event.kind == Instruction::Kind::kRecord) {
      records_[event.queue].push_back(now_);
      const bool rises = event.count == Count(records_[event.queue]);
      return rises ? absl::OkStatus() : Fault("does not raise its event by one");
    }
    if (event.count < 1 || event.count > Count(records_[event.peer])) {
      return Fault("waits for an event that no earlier instruction records");
    }
    int& finished = finished_[event.queue][event.peer];
    finished = std::max(finished, records_[event.peer][event.count - 1]);
    return absl::OkStatus();
  }

  absl::Status CheckWork(const Instruction& work) {
    const bool copies = work.kind != Instruction::Kind::kLaunch;
    if (work.queue % plan_.topology.size() != work.comp_node) {
      return Fault("is on another comp node's queue");
    }
    if (copies) ABSL_RETURN_IF_ERROR(CheckEnds(work));
    // A kernel may update an operand. A copy overlaps neither itself nor the rest of its batch.
    finished_[work.queue][work.queue] = copies ? batch_ - 1 : now_;
    for (const Operand& input : work.inputs) ABSL_RETURN_IF_ERROR(Touch(input, /*writes=*/false));
    for (const Operand& output : work.outputs) ABSL_RETURN_IF_ERROR(Touch(output, /*writes=*/true));
    // This comes last, since an instruction's outputs must not reuse its own inputs' bytes either.
    for (const auto* operands : {&work.inputs, &work.outputs}) {
      for (const Operand& operand : *operands) {
        const int evicted_by = histories_[operand.buffer].evicted_by;
        if (evicted_by != kNone) {
          return Fault("uses bytes that were given to another buffer at", evicted_by);
        }
      }
    }
    return absl::OkStatus();
  }

  // Checks the ends of a copy, a send or a receive. Sends and receives are emitted in pairs, and
  // between processes the plan's traffic digest checks that they match.
  absl::Status CheckEnds(const Instruction& copy) {
    const bool sends = copy.kind != Instruction::Kind::kReceive;
    const bool receives = copy.kind != Instruction::Kind::kSend;
    if (copy.inputs.size() != (sends ? 1 : 0) || copy.outputs.size() != (receives ? 1 : 0)) {
      return Fault("lacks one of its ends");
    }
    const Layout& from = (sends ? copy.inputs : copy.outputs)[0].layout;
    const Layout& to = (receives ? copy.outputs : copy.inputs)[0].layout;
    if (from.dtype != to.dtype || from.shape != to.shape) {
      return Fault("receives another type or shape than is sent");
    }
    const int other =
        copy.is_message() ? copy.peer : plan_.buffers[copy.inputs[0].buffer].comp_node;
    if (copy.route != plan_.topology.RouteOf(other, copy.comp_node) ||
        copy.is_message() != (copy.route >= Route::kTransport)) {
      return Fault("takes a route that does not join its ends");
    }
    const bool carried = copy.route == Route::kLocal || (from.IsDense() && to.IsDense()) ||
                         (copy.route == Route::kPeer && PitchedRows::Of(from, to));
    if (!carried) return Fault("has strides that its route cannot carry");
    if (copy.route < Route::kTransport) return absl::OkStatus();
    const int batch = batches_.try_emplace(copy.exchange, batch_).first->second;
    return batch == batch_ ? absl::OkStatus() : Fault("is cut off from the batch of", batch);
  }

  absl::Status CheckSlots() const {
    std::vector<int> owners(plan_.slots, kNone);
    for (int id = 0; id < Count(plan_.buffers); ++id) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.state && buffer.in_arena()) return Unsound("state b", id, " is in an arena");
      if (buffer.in_arena() || !plan_.topology.IsLocal(buffer.comp_node)) continue;
      if (buffer.slot < plan_.topology.size() || std::exchange(owners[buffer.slot], id) != kNone) {
        return Unsound("buffer b", id, " does not have slot ", buffer.slot, " to itself");
      }
      if (!buffer.given && !buffer.has_gaps &&
          histories_[id].written < ElementCount(buffer.shape)) {
        return Unsound("output buffer b", id, " is not all written");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Touch(const Operand& operand, bool writes) {
    const Layout& view = operand.layout;
    const int64_t size = view.size();
    if (size == 0) return absl::OkStatus();
    const Buffer& buffer = plan_.buffers[operand.buffer];
    const Instruction& instruction = plan_.instructions[now_];
    const int64_t elements = ElementCount(buffer.shape);
    if (elements == 0 || buffer.bytes != elements * SizeOf(view.dtype)) {
      return Fault("mistakes a buffer's type");
    }
    const bool remote = buffer.comp_node != instruction.comp_node;
    if (remote && (writes || instruction.kind != Instruction::Kind::kCopy)) {
      return Fault("uses another comp node's memory other than as a copy's source");
    }
    if (writes && buffer.given) return Fault("writes an input");
    if (writes && buffer.state && std::ranges::count(instruction.inputs, operand) == 0) {
      return Fault("overwrites state, which may only be updated");
    }
    if (writes && Repeats(view)) return Fault("writes an element twice");

    int part = kAll;
    int64_t extent = elements;
    if (size != elements || view.offset != 0 || !view.IsDense()) {
      part = Count(parts_);
      const Box& box = parts_.emplace_back(BoundingBox(view, buffer.shape));
      extent = ElementCount(box.shape);
      if (view.offset < 0 || SharedElements(box, Box::Whole(buffer.shape)) != extent) {
        return Fault("leaves its buffer");
      }
    }
    if (buffer.given) return absl::OkStatus();

    History& history = histories_[operand.buffer];
    if (writes) {
      ABSL_RETURN_IF_ERROR(Evict(operand.buffer));
      const bool first = history.written < elements && WrittenIn(history, part) == 0;
      if (first && extent == size) NoteFirstWrite(history, part, size);
    } else if (history.written < elements && WrittenIn(history, part) < extent) {
      return Fault("reads bytes that nothing has written");
    }
    ABSL_RETURN_IF_ERROR(CheckAfter(history, part, writes));
    Remember(history, part, writes);
    return absl::OkStatus();
  }

  // Returns how many elements of `part` are written, in a buffer that is not yet fully written.
  int64_t WrittenIn(const History& history, int part) const {
    if (part == kAll) return history.written;
    // A buffer is often filled from front to back, in very many parts.
    for (int axis = 0; axis < Count(history.reach); ++axis) {
      if (parts_[part].begin[axis] >= history.reach[axis]) return 0;
    }
    int64_t count = 0;
    for (const int other : history.first_writes) {
      count += SharedElements(parts_[other], parts_[part]);
    }
    return count;
  }

  void NoteFirstWrite(History& history, int part, int64_t size) const {
    history.written += size;
    if (part == kAll) return;
    history.first_writes.push_back(part);
    const Box& box = parts_[part];
    history.reach.resize(box.shape.size());
    for (int axis = 0; axis < Count(box.shape); ++axis) {
      history.reach[axis] = std::max(history.reach[axis], box.begin[axis] + box.shape[axis]);
    }
  }

  void Remember(History& history, int part, bool writes) {
    const std::pair key(!writes, queue());
    auto* chain = std::ranges::lower_bound(history.chains, key, {}, &Chain::key);
    if (chain == history.chains.end() || chain->key != key) {
      chain = history.chains.insert(chain, {key, kNone});
    }
    accesses_.push_back({now_, part, std::exchange(chain->newest, Count(accesses_))});
  }

  // A write must follow every use of the buffers whose bytes its own buffer takes.
  absl::Status Evict(int id) {
    if (histories_[id].chains.empty()) ABSL_RETURN_IF_ERROR(PlaceInArena(id));
    for (const int former : histories_[id].evicted) {
      ABSL_RETURN_IF_ERROR(CheckAfter(histories_[former], kAll, /*writes=*/true));
    }
    return absl::OkStatus();
  }

  absl::Status PlaceInArena(int id) {
    const Buffer& buffer = plan_.buffers[id];
    if (!buffer.in_arena()) return absl::OkStatus();
    const int64_t end = buffer.offset + buffer.bytes;
    if (buffer.offset < 0 || end > plan_.arena_bytes[buffer.comp_node]) {
      return Fault("leaves its arena");
    }
    if (buffer.offset % plan_.topology.devices[buffer.comp_node].alignment() != 0) {
      return Fault("writes a misaligned buffer");
    }
    std::map<int64_t, ArenaRange>& ranges = arenas_[buffer.comp_node];
    auto range = ranges.upper_bound(buffer.offset);
    while (range != ranges.end() && range->second.begin < end) {
      const ArenaRange old = range->second;
      histories_[old.buffer].evicted_by = now_;
      histories_[id].evicted.push_back(old.buffer);
      if (old.begin < buffer.offset) ranges[buffer.offset] = old;
      range->second.begin = end;
      if (range->first <= end) range = ranges.erase(range);
    }
    ranges[end] = {buffer.offset, id};
    return absl::OkStatus();
  }

  int queue() const { return plan_.instructions[now_].queue; }

  absl::Status CheckAfter(const History& history, int part, bool writes) const {
    for (const Chain& chain : history.chains) {
      const auto [only_reads, other] = chain.key;
      if (only_reads && !writes) break;
      const int finished = finished_[queue()][other];
      for (int at = chain.newest; at != kNone && accesses_[at].instruction > finished;
           at = accesses_[at].earlier) {
        const int theirs = accesses_[at].part;
        if (part == kAll || theirs == kAll || SharedElements(parts_[part], parts_[theirs]) > 0) {
          return Fault("races with", accesses_[at].instruction);
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status Fault(std::string_view what, int other = kNone) const {
    const auto describe = [&](int index) {
      const Instruction& instruction = plan_.instructions[index];
      return absl::StrCat(
          "instruction ", index, " (", instruction.name(), " on comp node ", instruction.comp_node,
          instruction.does_work() ? " for " + plan_.labels[instruction.label] : "", ")");
    };
    return Unsound(describe(now_), " ", what, other == kNone ? "" : " " + describe(other));
  }

  const Plan& plan_;
  int now_ = 0;
  int batch_ = 0;  // It is the first instruction of the current batch.
  // It has the first instruction of each exchange of sends and receives.
  std::map<int, int> batches_;
  // [a][b] is the last instruction of queue b that a's waits so far show to have finished.
  std::vector<std::vector<int>> finished_;
  std::vector<std::vector<int>> records_;  // It lists the record instructions of each queue.
  std::vector<History> histories_;
  std::vector<Access> accesses_;
  std::vector<Box> parts_;
  // Each arena's ranges are keyed by their ends.
  std::vector<std::map<int64_t, ArenaRange>> arenas_;
};

}  // namespace

absl::Status Verify(const Plan& plan) { return Verifier(plan).Run(); }

}  // namespace plait::internal
