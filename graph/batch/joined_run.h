// Runs the stages of several requests together.
#pragma once

#include <span>
#include <vector>

#include "plait/graph/batch/stage_plans.h"
#include "plait/graph/session/state_memory.h"

namespace plait::internal {

class JoinedRun {
 public:
  struct Member {
    const StagePlans* plans;
    // These two are indexed as in the whole program, and are all dense and on the host.
    std::vector<std::byte*> inputs;
    std::vector<std::byte*> outputs;
    const StateMemory* states = nullptr;
    RunOptions options;  // They stop its own stages on CPUs. GPUs do not stop for one member.
    absl::Status status;
  };

  JoinedRun(Engine& engine, const SharedPlans& shared, std::span<Member> members);

  MemoryUsage workspace() const;

  // A member whose own stage fails gets that status, and the others go on. The result is an error
  // only if the shared work has failed, for which any of them may be to blame. `options` limit the
  // whole run on GPUs.
  absl::Status Run(const RunOptions& options);

 private:
  using Place = ValuePiece::Place;
  using Addresses = std::vector<std::byte*>;  // Indexed as the pieces.

  // A piece that is fed or fetched lies at `offset` in its part of the workspace.
  struct Copy {
    const ValuePiece* piece;
    std::byte* in_whole;
    int64_t offset;
  };

  // A position's block has the joined values, the lanes' arenas, and then these parts in order.
  struct Workspace {
    struct Part {
      int64_t bytes = 0;
      int64_t taken = 0;
      std::vector<Copy> copies;
    };

    Part& operator[](Place place) {
      return place == Place::kOwn ? own : place == Place::kFed ? fed : fetched;
    }
    std::byte* StartOf(Place place) const;
    int64_t bytes() const { return parts_at + own.bytes + fed.bytes + fetched.bytes; }

    Device device;
    int64_t lane_bytes = 0;
    int64_t parts_at = 0;
    Part own, fed, fetched;
    Memory memory;
  };

  Addresses Locate(const Member& member, Addresses& next_rows);
  void Bind(Frame& frame, const StagePlans::Step& step, const Addresses& pieces, int lane) const;
  absl::Status Transfer(Place place, std::byte* mirror);
  absl::Status RunOnCpus();
  absl::Status RunOnGpus(RunContext& context, const RunOptions& options);

  Engine& engine_;
  const SharedPlans& shared_;
  const std::span<Member> members_;
  const ParamStore::Snapshot snapshot_;
  const bool on_gpus_;
  const int lanes_;                    // So many members run their own stages at once.
  std::vector<Workspace> workspaces_;  // Indexed by position.
  int64_t mirror_bytes_ = 0;           // The host packs a GPU's feeds or fetches into so many.
  Addresses joined_;
  std::vector<Addresses> addresses_;  // Indexed by member.
};

}  // namespace plait::internal
