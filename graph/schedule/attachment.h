// Inputs and outputs that a plan reads and writes in the caller's own memory.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "plait/comm/collectives/redistribute.h"

namespace plait::internal {

struct Attachment {
  enum class Kind : uint8_t {
    kDetached,  // Plait has the memory.
    kOnHost,    // The session copies between the pieces and a whole tensor, and does no sums.
    kOnGpu,     // It is whole, at `position`.
    kPieces,
  };

  bool in_plan() const { return kind >= Kind::kOnGpu; }
  bool operator==(const Attachment&) const = default;

  Kind kind = Kind::kDetached;
  std::optional<Shape> whole;  // An output that is given as this process's pieces has none.
  std::vector<Layout> views;   // By mesh position, from the start of the slot.
  int position = kNone;        // Of the first tensor.
  std::optional<Distribution> sharding;  // Of an input whose pieces decide that.
};

struct Attachments {
  using ByName = std::map<std::string, Attachment, std::less<>>;

  bool operator==(const Attachments&) const = default;

  ByName inputs;
  std::optional<ByName> outputs;  // If it is set, only these are computed.
};

// Each returns the pieces that have the caller's memory as their slots. `value` gives the input's
// type and distribution, and gets its pieces if it is `needed`.
absl::StatusOr<Pieces> AttachInput(PlanBuilder& plan, const Mesh& mesh,
                                   const Attachment& attachment, Pieces& value, bool needed);
absl::StatusOr<Pieces> AttachOutput(PlanBuilder& plan, const Mesh& mesh,
                                    const Attachment& attachment, Pieces value);

}  // namespace plait::internal
