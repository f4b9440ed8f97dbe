#include "plait/graph/batch/joined_run.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/copy.h"

namespace plait::internal {

std::byte* JoinedRun::Workspace::StartOf(Place place) const {
  return memory.get() + parts_at + (place > Place::kOwn ? own.bytes : 0) +
         (place > Place::kFed ? fed.bytes : 0);
}

JoinedRun::JoinedRun(Engine& engine, const SharedPlans& shared, std::span<Member> members)
    : engine_(engine),
      shared_(shared),
      members_(members),
      snapshot_(engine.params()),
      on_gpus_(engine.comp_nodes().gpus != nullptr),
      lanes_(on_gpus_ ? 1 : std::min(engine.target().threads, Count(members))),
      workspaces_(engine.mesh().size()) {
  for (int position = 0; position < Count(workspaces_); ++position) {
    Workspace& space = workspaces_[position];
    space.device = engine.target().topology.devices[position];
    for (const Member& member : members) {
      const std::vector<ValuePiece>& pieces = member.plans->pieces;
      space.lane_bytes = std::max(space.lane_bytes, member.plans->arena_bytes[position]);
      for (size_t i = position; i < pieces.size(); i += workspaces_.size()) {
        if (pieces[i].place != Place::kJoined) space[pieces[i].place].bytes += pieces[i].bytes;
      }
    }
    space.parts_at = shared.value_bytes[position] +
                     std::max(shared.arena_bytes[position], lanes_ * space.lane_bytes);
    if (space.device.is_gpu()) {
      mirror_bytes_ = std::max({mirror_bytes_, space.fed.bytes, space.fetched.bytes});
    }
  }
}

MemoryUsage JoinedRun::workspace() const {
  MemoryUsage usage = {{Device(), mirror_bytes_}};
  for (const Workspace& space : workspaces_) usage[space.device] += space.bytes();
  return usage;
}

JoinedRun::Addresses JoinedRun::Locate(const Member& member, Addresses& next_rows) {
  Addresses addresses;
  addresses.reserve(member.plans->pieces.size());
  const auto locate = [&](const ValuePiece& piece, size_t i) {
    using enum Place;
    const size_t position = i % workspaces_.size();
    if (piece.place == kJoined) return std::exchange(next_rows[i], next_rows[i] + piece.bytes);
    if (piece.place == kInState) return member.states->pieces[piece.index][position].get();
    const auto in_whole = [&] {
      const bool is_input = piece.place == kFed || piece.place == kInInput;
      return (is_input ? member.inputs : member.outputs)[piece.index] +
             piece.in_whole.offset * SizeOf(piece.layout.dtype);
    };
    if (piece.place == kInInput || piece.place == kInOutput) return in_whole();
    Workspace::Part& part = workspaces_[position][piece.place];
    if (piece.place != kOwn) part.copies.push_back({&piece, in_whole(), part.taken});
    return workspaces_[position].StartOf(piece.place) +
           std::exchange(part.taken, part.taken + piece.bytes);
  };
  for (const ValuePiece& piece : member.plans->pieces) {
    addresses.push_back(locate(piece, addresses.size()));
  }
  return addresses;
}

void JoinedRun::Bind(Frame& frame, const StagePlans::Step& step, const Addresses& pieces,
                     int lane) const {
  frame.executable = step.executable.get();
  frame.slots = step.slots;
  for (int position = 0; const Workspace& space : workspaces_) {
    frame.slots[position] =
        space.memory.get() + shared_.value_bytes[position] + lane * space.lane_bytes;
    ++position;
  }
  for (const auto& [slot, value, position] : step.values) {
    frame.slots[slot] = pieces[value * workspaces_.size() + position];
  }
  for (const auto& [slot, param, position] : step.updated_params) {
    frame.slots[slot] = snapshot_.params()[param][position].get();
  }
}

// Feeds or fetches the pieces of all the members. Those of a GPU cross in one copy, from or to
// their mirror on the host.
absl::Status JoinedRun::Transfer(Place place, std::byte* mirror) {
  Gpus* const gpus = engine_.comp_nodes().gpus.get();
  const bool feeds = place == Place::kFed;
  for (Workspace& space : workspaces_) {
    const Workspace::Part& part = space[place];
    const bool on_gpu = space.device.is_gpu();
    std::byte* const start = space.StartOf(place);
    if (on_gpu && !feeds) {
      ABSL_RETURN_IF_ERROR(gpus->Download(space.device, start, mirror, part.bytes));
    }
    for (const auto& [piece, in_whole, offset] : part.copies) {
      std::byte* const packed = (on_gpu ? mirror : start) + offset;
      if (feeds) {
        cpu::StridedCopy(piece->in_whole, piece->layout)(in_whole, packed);
      } else {
        cpu::StridedCopy(piece->layout, piece->in_whole)(packed, in_whole);
      }
    }
    if (on_gpu && feeds) {
      ABSL_RETURN_IF_ERROR(gpus->Upload(space.device, mirror, start, part.bytes));
    }
  }
  return absl::OkStatus();
}

absl::Status JoinedRun::Run(const RunOptions& options) {
  std::unique_ptr<RunContext> context = engine_.contexts().Take();
  const absl::Cleanup give_back = [&] {
    for (Workspace& space : workspaces_) space.memory = nullptr;
    engine_.contexts().Return(std::move(context));
  };
  context->Recycle();
  for (Workspace& space : workspaces_) {
    ABSL_ASSIGN_OR_RETURN(space.memory, context->Lend(space.device, space.bytes()));
  }
  for (const int64_t offset : shared_.offsets) {
    joined_.push_back(workspaces_[joined_.size() % workspaces_.size()].memory.get() + offset);
  }
  Addresses next_rows = joined_;
  for (const Member& member : members_) addresses_.push_back(Locate(member, next_rows));
  return on_gpus_ ? RunOnGpus(*context, options) : RunOnCpus();
}

absl::Status JoinedRun::RunOnCpus() {
  const auto start = RunStatus::Clock::now();
  std::vector<Frame> frames(lanes_);
  std::vector<std::unique_ptr<RunContext>> contexts(lanes_);
  for (auto& context : contexts) context = engine_.contexts().New();
  RunStatus unstoppable;
  const KernelContext team{.team = lanes_, .pool = &engine_.threads(), .run_status = &unstoppable};
  const auto alive = [](const Member& member) { return member.status.ok(); };
  ABSL_RETURN_IF_ERROR(Transfer(Place::kFed, nullptr));
  for (int stage = 0;; ++stage) {
    team.ParallelFor(Count(members_), 1, [&](int64_t i, int64_t /*end*/, int lane) {
      Member& member = members_[i];
      if (!alive(member)) return;
      member.status = CatchExceptions([&] {
        Bind(frames[lane], member.plans->steps[stage], addresses_[i], lane);
        return contexts[lane]->Run(frames[lane], {member.options, start});
      });
    });
    if (stage == Count(shared_.steps) || std::ranges::none_of(members_, alive)) break;
    Bind(frames[0], shared_.steps[stage], joined_, 0);
    ABSL_RETURN_IF_ERROR(contexts[0]->Run(frames[0], {{}, start}));
  }
  return Transfer(Place::kFetched, nullptr);
}

absl::Status JoinedRun::RunOnGpus(RunContext& context, const RunOptions& options) {
  absl::Status shared_status;
  std::vector<Frame> frames;
  std::vector<const Executable*> executables;
  std::vector<absl::Status*> owners;
  const auto queue = [&](const StagePlans::Step& step, const Addresses& pieces, absl::Status& of) {
    Bind(frames.emplace_back(), step, pieces, 0);
    executables.push_back(step.executable.get());
    owners.push_back(&of);
  };
  for (int stage = 0; stage <= Count(shared_.steps); ++stage) {
    for (int i = 0; Member& member : members_) {
      queue(member.plans->steps[stage], addresses_[i++], member.status);
    }
    if (stage < Count(shared_.steps)) queue(shared_.steps[stage], joined_, shared_status);
  }
  ABSL_ASSIGN_OR_RETURN(const Memory mirror, context.Lend(Device(), mirror_bytes_));
  ABSL_RETURN_IF_ERROR(context.LoadStreams(executables));
  ABSL_RETURN_IF_ERROR(Transfer(Place::kFed, mirror.get()));
  std::vector<absl::Status> checked(frames.size());
  const absl::Status status = context.RunInOrder(frames, options, checked);
  // What remains of an interrupted run matters only if it writes to states.
  if (context.abandoned() && members_[0].states != nullptr) context.Finish({}).IgnoreError();
  ABSL_RETURN_IF_ERROR(status);
  for (int i = 0; absl::Status* owner : owners) owner->Update(checked[i++]);
  ABSL_RETURN_IF_ERROR(shared_status);
  return Transfer(Place::kFetched, mirror.get());
}

}  // namespace plait::internal
