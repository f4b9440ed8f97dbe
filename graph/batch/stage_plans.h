// Plans stages, and says where the pieces of their values lie.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plait/graph/batch/stages.h"
#include "plait/graph/session/engine.h"

namespace plait::internal {

// Describes the piece of a value that one position holds.
struct ValuePiece {
  enum class Place : uint8_t {
    // These four are parts of a run's workspace.
    kJoined,
    kOwn,
    kFed,      // It is copied from an input before the run.
    kFetched,  // It is copied to an output after the run.
    kInInput,  // These three are used where the request has them.
    kInOutput,
    kInState,
  };

  Place place = Place::kOwn;
  int index = kNone;  // This is the value's own.
  Layout layout;
  Layout in_whole;    // It is set for an input or an output, as a view of the dense whole.
  int64_t rows = 0;   // It is set for a joined value.
  int64_t bytes = 0;  // It takes this many in the workspace.
};

// Holds the plans of some stages, bound to the session's params and packed weights. These are
// either what the requests of one shape run by themselves, or what a run of some size shares.
struct StagePlans {
  struct Step {
    struct Port {
      int slot;
      int index;  // This is a param's, or a value's.
      int position;
    };

    std::unique_ptr<const Executable> executable;
    std::vector<Memory> prepacked;
    std::vector<std::byte*> slots;  // Only the arenas and the ports below are not bound.
    std::vector<Port> values;
    std::vector<Port> updated_params;
  };

  StagePlans() = default;
  StagePlans(const Target& target, std::span<const StageValue> values);

  absl::Status Add(Engine& engine, const Stage& stage, const Program& program, bool spend_memory);

  std::vector<ValuePiece> pieces;  // Each value has one for each position in turn.
  std::vector<Step> steps;
  std::vector<int64_t> arena_bytes;  // This is the most that any step needs at each position.
  int64_t plan_bytes = 0;
};

struct SharedPlans : StagePlans {
  // Gives each joined piece its offset. Those that are not alive together may share one.
  SharedPlans(const Target& target, std::span<const StageValue> joined);

  std::vector<int64_t> offsets;      // Indexed as `pieces`.
  std::vector<int64_t> value_bytes;  // Indexed by position.
};

}  // namespace plait::internal
