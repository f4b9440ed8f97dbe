#include "plait/graph/params/digests.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status ParamDigests::Add(const Tensor& whole, DType dtype, const Distribution& sharding,
                               const Mesh& mesh, const Topology& topology) {
  constexpr size_t kPrime = 0x100000001B3;
  std::map<Box, size_t> of_pieces;
  const auto append = [&](int rank, std::string& digests) -> absl::Status {
    size_t digest = 0;
    for (int position = topology.FirstOf(rank); position < topology.FirstOf(rank + 1); ++position) {
      if (!sharding.Includes(position)) continue;
      const auto [piece, is_new] = of_pieces.try_emplace(sharding.BoxAt(mesh, position));
      if (is_new) {
        ABSL_ASSIGN_OR_RETURN(const Tensor dense,
                              whole.View(whole.layout().Slice(piece->first)).To(dtype));
        piece->second = std::hash<std::string_view>()(
            {dense.data<char>(), static_cast<size_t>(dense.layout().bytes())});
      }
      digest = digest * kPrime + piece->second;
    }
    digests.append(reinterpret_cast<const char*>(&digest), sizeof(digest));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(append(topology.rank, own_));
  return append((topology.rank + 1) % topology.processes, next_);
}

absl::Status ParamDigests::Compare(Coordinator& coordinator,
                                   const std::vector<Declaration>& params) const {
  ABSL_ASSIGN_OR_RETURN(const auto texts, coordinator.Gather("comparing params", own_ + next_));
  for (int rank = 0; rank < coordinator.size(); ++rank) {
    const int next = (rank + 1) % coordinator.size();
    const std::string_view expected = std::string_view(texts[rank]).substr(own_.size());
    const auto differs = std::ranges::mismatch(expected, texts[next]).in1;
    if (differs == expected.end()) continue;
    return BadInput("the processes differ in their weights or checkpoints: ranks ",
                    std::min(rank, next), " and ", std::max(rank, next), " have other values for ",
                    params[(differs - expected.begin()) / sizeof(size_t)].name, " (param)");
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
