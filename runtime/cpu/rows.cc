#include "plait/runtime/cpu/rows.h"

#include <algorithm>

namespace plait::internal::cpu {
namespace {

std::vector<Layout> RowStarts(std::span<const Layout> inputs) {
  std::vector<Layout> starts;
  for (const Layout& input : inputs) starts.push_back(input.Leading(input.rank() - 1));
  return starts;
}

int64_t BlockOf(int64_t length) {
  constexpr int64_t kBlockElements = 1024;
  return std::clamp<int64_t>(kBlockElements / std::max<int64_t>(length, 1), 1, Rows::kLargestBlock);
}

}  // namespace

Rows::Rows(std::span<const Layout> inputs, int64_t work)
    : walk_(RowStarts(inputs)),
      length_(inputs[0].shape.back()),
      grain_(GrainFor(length_ * work)),
      block_(BlockOf(length_)),
      stream_(inputs[0].bytes() >= kStreamingBytes) {
  for (size_t k = 0; k < inputs.size(); ++k) look_ahead_[k] = block_ * walk_.step()[k];
}

}  // namespace plait::internal::cpu
