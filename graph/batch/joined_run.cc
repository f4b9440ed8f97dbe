#include "plait/graph/batch/joined_run.h"

#include <algorithm>
#include <numeric>

#include <absl/cleanup/cleanup.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status StagePlans::Add(Engine& engine, const Stage& stage, const Program& program,
                             bool spend_memory) {
  const Target& target = engine.target();
  Optimisations optimisations = target.optimisations;
  optimisations.spend_memory = spend_memory;
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled, Schedule(program, target.mesh, target.topology,
                                                      target.threads, {}, optimisations));
  // On one position a weight's number is its param's, and the whole program's numbers are those by
  // which all plans share the packed copies.
  for (Buffer& buffer : scheduled.plan.buffers) {
    if (buffer.weight != kNone) buffer.weight = stage.params[buffer.weight];
  }
  const ParamStore::Snapshot snapshot(engine.params());
  ParamStore::Params params;
  for (const int param : stage.params) params.push_back(snapshot.params()[param]);
  ABSL_RETURN_IF_ERROR(engine.prepacked().Supply(scheduled, params, engine.threads()));

  arena_bytes = std::max(arena_bytes, RoundUp(scheduled.plan.arena_bytes[0], kAlignment));
  plan_bytes += BytesOf(scheduled.plan);
  const Ports& ports = scheduled.ports;
  Step step{.prepacked = ports.prepacked};
  ABSL_ASSIGN_OR_RETURN(step.executable,
                        Executable::Create(std::move(scheduled.plan), engine.comp_nodes()));
  step.slots = step.executable->slots();
  for (int i = 0; const Port& port : ports.params) step.slots[port.slots[0]] = params[i++][0].get();
  for (int i = 0; const Plan::PrepackedWeight& weight : step.executable->plan().prepacked) {
    step.slots[weight.slot] = ports.prepacked[i++].get();
  }
  const auto list = [&](const std::vector<Port>& group, const std::vector<int>& values) {
    for (int i = 0; i < Count(group); ++i) step.values.emplace_back(group[i].slots[0], values[i]);
  };
  list(ports.inputs, stage.inputs);
  list(ports.states, stage.states);
  list(ports.outputs, stage.outputs);
  steps.push_back(std::move(step));
  return absl::OkStatus();
}

void SharedPlans::Place(std::span<const StageValue> values, std::span<const int64_t> rows) {
  struct Block {
    int64_t offset;
    int64_t bytes;
    int last;
  };
  std::vector<int> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return values[i].first; });
  std::vector<Block> blocks;
  offsets.resize(rows.size());
  for (const int i : order) {
    const StageValue& value = values[i];
    const int64_t bytes = RoundUp(value.bytes() / value.rows() * rows[i], kAlignment);
    auto block = std::ranges::find_if(
        blocks, [&](const Block& one) { return one.bytes == bytes && one.last < value.first; });
    if (block == blocks.end()) {
      block = blocks.insert(block, {std::exchange(value_bytes, value_bytes + bytes), bytes});
    }
    block->last = value.last;
    offsets[i] = block->offset;
  }
}

JoinedRun::JoinedRun(Engine& engine, const SharedPlans& shared, std::span<Member> members)
    : engine_(engine),
      shared_(shared),
      members_(members),
      lanes_(std::min(engine.target().threads, Count(members))) {
  for (const Member& member : members) {
    lane_bytes_ = std::max(lane_bytes_, member.plans->arena_bytes);
    for (const StageValue& value : member.plans->values) {
      if (value.role == StageValue::Role::kOwn) bytes_ += RoundUp(value.bytes(), kAlignment);
    }
  }
  own_at_ = shared.value_bytes + std::max(shared.arena_bytes, lanes_ * lane_bytes_);
  bytes_ += own_at_;
}

absl::Status JoinedRun::Lane::Run(const StagePlans::Step& step, const Addresses& values,
                                  const RunOptions& options, RunStatus::Clock::time_point start) {
  frame.executable = step.executable.get();
  frame.slots = step.slots;
  frame.slots[0] = arena;
  for (const auto& [slot, value] : step.values) frame.slots[slot] = values[value];
  return context->Run(frame, {options, start});
}

std::vector<JoinedRun::Addresses> JoinedRun::Locate(Addresses joined, std::byte* own) const {
  std::vector<Addresses> all;
  for (const Member& member : members_) {
    const auto locate = [&](const StageValue& value, int i) {
      using enum StageValue::Role;
      if (value.role == kJoined) return std::exchange(joined[i], joined[i] + value.bytes());
      if (value.role == kOwn) return std::exchange(own, own + RoundUp(value.bytes(), kAlignment));
      if (value.role == kState) return member.states[value.index];
      return (value.role == kInput ? member.inputs : member.outputs)[value.index];
    };
    Addresses& addresses = all.emplace_back();
    for (const StageValue& value : member.plans->values) {
      addresses.push_back(locate(value, Count(addresses)));
    }
  }
  return all;
}

absl::Status JoinedRun::Run() {
  std::unique_ptr<RunContext> lender = engine_.contexts().Take();
  const absl::Cleanup give_back = [&] { engine_.contexts().Return(std::move(lender)); };
  lender->Recycle();
  ABSL_ASSIGN_OR_RETURN(const Memory workspace, lender->Lend(Device(), bytes_));
  return RunStages(workspace.get());
}

absl::Status JoinedRun::RunStages(std::byte* workspace) {
  const auto start = RunStatus::Clock::now();
  Addresses joined;
  for (const int64_t offset : shared_.offsets) joined.push_back(workspace + offset);
  const std::vector<Addresses> addresses = Locate(joined, workspace + own_at_);
  std::vector<Lane> lanes;
  lanes.reserve(lanes_);
  for (int i = 0; i < lanes_; ++i) {
    lanes.push_back({engine_.contexts().New(), workspace + shared_.value_bytes + i * lane_bytes_});
  }
  RunStatus unstoppable;
  const KernelContext team{.team = lanes_, .pool = &engine_.threads(), .run_status = &unstoppable};
  const auto alive = [](const Member& member) { return member.status.ok(); };
  for (int stage = 0;; ++stage) {
    team.ParallelFor(Count(members_), 1, [&](int64_t i, int64_t /*end*/, int lane) {
      Member& member = members_[i];
      if (!alive(member)) return;
      member.status = CatchExceptions([&] {
        return lanes[lane].Run(member.plans->steps[stage], addresses[i], member.options, start);
      });
    });
    if (stage == Count(shared_.steps) || std::ranges::none_of(members_, alive)) break;
    ABSL_RETURN_IF_ERROR(lanes[0].Run(shared_.steps[stage], joined, {}, start));
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
