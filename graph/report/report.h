// What a run would do, worked out without devices or weights.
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
    std::vector<Shape> pieces;  // By mesh position; none if it is pinned.
  };

  // A redistribution that Plait inserted, or else the copies that an operator makes by itself.
  struct Move {
    std::string node;  // That needs it: "y (matmul)".
    int64_t bytes;
    // Of a redistribution only.
    std::string var;
    Placement from;
    Placement to;
  };

  // What a mesh position holds, as if it had its device to itself.
  struct Position {
    std::string device;
    int64_t workspace_bytes = 0;
    int64_t param_bytes = 0;  // With the constants, and room for the updates.
    int64_t input_bytes = 0;
    int64_t output_bytes = 0;

    bool operator==(const Position&) const = default;
  };

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  // Copied between comp nodes. Feeds and fetches do not count.
  int64_t moved_bytes = 0;
  // The sum of the arenas, which hold no inputs, params or outputs.
  int64_t workspace_bytes = 0;
  // Everything that a run holds.
  int64_t memory_bytes = 0;
  // The same by device, as the memory limit counts it.
  std::map<std::string, int64_t> device_bytes;
  std::vector<Position> positions;
  // In the order of the plan. Their bytes add up to `moved_bytes`.
  std::vector<Move> moves;
  int64_t kernels = 0;
  int64_t copies = 0;
  int64_t waits = 0;
  // The mesh axes, larger than 1, along which every var is replicated.
  std::vector<std::string> idle_axes;

  // For people, and only if asked for: the nodes after the passes, and the instructions.
  std::string nodes;
  std::string instructions;

  // As `plait plan --json` prints it.
  std::string ToJson() const;
};

enum class Listings : uint8_t { kNone, kNodes, kAll };

// `options.dims` must size every named dim.
absl::StatusOr<PlanReport> Explain(const Graph& graph, const SessionOptions& options = {},
                                   Listings listings = Listings::kNone);

// Draws the plan as SVG: a lane for each comp node, with its kernels, copies and waits. Of a large
// plan it shows the start.
absl::Status SavePlanPicture(const Graph& graph, const SessionOptions& options,
                             const std::string& path);

namespace internal {
struct Target;
absl::StatusOr<PlanReport> Report(const Program& graph, const Target& target, const DimSizes& sizes,
                                  Listings listings);
}  // namespace internal

}  // namespace plait
