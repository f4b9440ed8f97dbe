#include "plait/runtime/cpu/rows.h"

#include <algorithm>

namespace plait::internal::cpu {
namespace {

std::vector<Layout> RowStarts(std::span<const Layout> inputs) {
  std::vector<Layout> starts;
  for (const Layout& input : inputs) starts.push_back(input.Leading(input.rank() - 1));
  return starts;
}

}  // namespace

Rows::Rows(std::span<const Layout> inputs)
    : walk_(RowStarts(inputs)),
      length_(inputs[0].shape.back()),
      grain_(GrainFor(length_)),
      stream_(inputs[0].bytes() >= kStreamingBytes) {
  // The next row, or a later one if rows are too short to hide the memory's latency.
  constexpr int64_t kLeastElements = 512;
  const int64_t rows = CeilDiv(kLeastElements, std::max<int64_t>(length_, 1));
  for (size_t k = 0; k < inputs.size(); ++k) look_ahead_[k] = rows * walk_.step()[k];
}

}  // namespace plait::internal::cpu
