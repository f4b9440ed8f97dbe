// The order in which an epoch visits the rows of the data: the meaning of --shuffle.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace plait::cli {

// A permutation that is computed for each place, and so takes no memory. It depends only on the
// arguments, so every process and every resumed run has the same one.
class RowOrder {
 public:
  // Without a seed, the rows keep their order.
  RowOrder(int64_t rows, std::optional<uint64_t> seed, int64_t epoch);

  // Returns the rows at the places from `begin` up to `end`.
  std::vector<int64_t> Between(int64_t begin, int64_t end) const;

 private:
  uint64_t Permute(uint64_t place) const;

  uint64_t rows_;
  bool shuffled_;
  int half_bits_;
  std::array<uint64_t, 12> keys_{};
};

}  // namespace plait::cli
