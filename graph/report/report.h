// Reports what a run would do, without needing devices or weights.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plait/graph/target/options.h"

namespace plait {

struct PlanReport {
  struct Port {
    std::string name;
    DType dtype;
    Shape shape;
    Placement placement;
    std::vector<Shape> pieces;  // Indexed by mesh position. It is empty for a pinned var.
  };

  // Describes a redistribution that Plait inserted, or the copies that an operator itself makes.
  struct Move {
    std::string node;  // This node needs the move, such as "y (matmul)".
    int64_t bytes;
    // These are set only for a redistribution.
    std::string var;
    Placement from;
    Placement to;
  };

  // Describes what a mesh position holds, as if it had its device to itself.
  struct Position {
    std::string device;
    int64_t workspace_bytes = 0;
    int64_t param_bytes = 0;  // It includes the constants, the states and room for the updates.
    int64_t input_bytes = 0;
    int64_t output_bytes = 0;
    int64_t gradient_bytes = 0;  // The params' gradients take this much of the workspace.

    bool operator==(const Position&) const = default;
  };

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  // This many bytes are copied between comp nodes. Feeds and fetches do not count.
  int64_t moved_bytes = 0;
  // This is the sum of the arenas, which hold no inputs, params or outputs.
  int64_t workspace_bytes = 0;
  // This is everything that a run holds.
  int64_t memory_bytes = 0;
  // This is the same total for each device, as the memory limit counts it.
  std::map<std::string, int64_t> device_bytes;
  std::vector<Position> positions;
  // The moves are in the order of the plan. Their bytes add up to `moved_bytes`.
  std::vector<Move> moves;
  int64_t kernels = 0;
  int64_t copies = 0;
  int64_t waits = 0;
  // Every var is replicated along these mesh axes, although they are larger than 1.
  std::vector<std::string> idle_axes;

  // On request, these list the nodes after the passes, and the instructions, for people to read.
  std::string nodes;
  std::string instructions;
  // This comes with the instructions. It is the SVG that `SavePlanPicture` saves.
  std::string picture;

  // Returns the report as `plait plan --json` prints it.
  std::string ToJson() const;
};

enum class Listings : uint8_t { kNone, kNodes, kAll };

// Reports on the graph's plan. `options.dims` must size every named dim.
absl::StatusOr<PlanReport> Explain(const Graph& graph, const SessionOptions& options = {},
                                   Listings listings = Listings::kNone);

// Draws the plan as SVG: a lane for each comp node, with its kernels, copies and waits. It shows
// only the start of a large plan.
absl::Status SavePlanPicture(const Graph& graph, const SessionOptions& options,
                             const std::string& path);

namespace internal {
struct Target;
absl::StatusOr<PlanReport> Report(const Program& graph, const Target& target, const DimSizes& sizes,
                                  Listings listings);
}  // namespace internal

}  // namespace plait
