// Describes the caller's memory to a plan, and emits the plan's reads and writes of that memory.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "plait/comm/collectives/redistribute.h"
#include "plait/graph/io/tensor_ref.h"

namespace plait::internal {

// Describes the layout of one input or output. By default it is whole and dense, on the host.
struct IoLayout {
  enum class Kind : uint8_t { kWholeOnHost, kWholeOnGpu, kPieces };

  static absl::StatusOr<IoLayout> Of(const TensorRef& ref, const Topology& topology, bool written);

  // The graph's own plan borrows memory on its devices. Host tensors have `HostCopies` instead.
  bool on_host() const { return kind == Kind::kWholeOnHost; }
  // Returns the address for a position's slot, from which its view's offset leads to `ref`'s data.
  std::byte* SlotAddress(const TensorRef& ref, int position) const;

  bool operator==(const IoLayout&) const = default;

  Kind kind = Kind::kWholeOnHost;
  Shape host_strides;          // It is empty if the tensor is dense.
  std::optional<Shape> whole;  // An output that is given as this process's pieces has none.
  std::vector<Layout> views;   // Indexed by mesh position.
  int first = kNone;           // This position has the first of the caller's tensors.
  std::optional<Distribution> sharding;  // It is set for an input whose pieces decide it.
};

struct IoLayouts {
  using ByName = std::map<std::string, IoLayout, std::less<>>;

  bool operator==(const IoLayouts&) const = default;

  ByName inputs;                  // Inputs with the default layout are left out.
  std::optional<ByName> outputs;  // If this is set, only these outputs are computed.
};

// Both return the pieces whose slots a run must bind, and emit any copies between those and
// `value`. An input's `value` comes with its type and distribution, and gets its pieces if it is
// `needed`.
absl::StatusOr<Pieces> EmitInput(PlanBuilder& plan, const Mesh& mesh, const IoLayout& layout,
                                 Pieces& value, bool needed);
absl::StatusOr<Pieces> EmitOutput(PlanBuilder& plan, const Mesh& mesh, const IoLayout& layout,
                                  Pieces value);

}  // namespace plait::internal
