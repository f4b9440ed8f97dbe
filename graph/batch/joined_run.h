// Runs the stages of several requests together.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "plait/graph/batch/stages.h"
#include "plait/graph/session/engine.h"

namespace plait::internal {

// Holds the plans of some stages, bound to the session's params and packed weights.
struct StagePlans {
  struct Step {
    std::unique_ptr<const Executable> executable;
    std::vector<Memory> prepacked;
    std::vector<std::byte*> slots;            // Only the arena and the values are not bound.
    std::vector<std::pair<int, int>> values;  // Each is a slot, and the index of its value.
  };

  absl::Status Add(Engine& engine, const Stage& stage, const Program& program, bool spend_memory);

  std::vector<Step> steps;
  int64_t arena_bytes = 0;  // This is the most that any step needs.
  int64_t plan_bytes = 0;
};

// Holds what the requests of one shape run by themselves.
struct OwnPlans : StagePlans {
  std::vector<StageValue> values;
};

// Holds what a run shares, for one number of rows in each joined value.
struct SharedPlans : StagePlans {
  // Gives each of the joined values its place. Those that are not alive together may share one.
  void Place(std::span<const StageValue> values, std::span<const int64_t> rows);

  std::vector<int64_t> offsets;
  int64_t value_bytes = 0;
};

class JoinedRun {
 public:
  struct Member {
    const OwnPlans* plans;
    // These are indexed as in the whole program, and are all dense.
    std::vector<std::byte*> inputs;
    std::vector<std::byte*> states;
    std::vector<std::byte*> outputs;
    RunOptions options;
    absl::Status status;
  };

  JoinedRun(Engine& engine, const SharedPlans& shared, std::span<Member> members);

  int64_t workspace_bytes() const { return bytes_; }

  // A member whose own stage fails gets that status, and the others go on. The result is an error
  // only if the shared work has failed, for which any of them may be to blame.
  absl::Status Run();

 private:
  using Addresses = std::vector<std::byte*>;  // Indexed by value.

  struct Lane {
    absl::Status Run(const StagePlans::Step& step, const Addresses& values,
                     const RunOptions& options, RunStatus::Clock::time_point start);

    std::unique_ptr<RunContext> context;
    std::byte* arena;
    Frame frame;
  };

  std::vector<Addresses> Locate(Addresses joined, std::byte* own) const;
  absl::Status RunStages(std::byte* workspace);

  Engine& engine_;
  const SharedPlans& shared_;
  const std::span<Member> members_;
  const int lanes_;
  // The workspace has the joined values, the arenas, and the members' own values, in that order.
  int64_t lane_bytes_ = 0;
  int64_t own_at_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace plait::internal
