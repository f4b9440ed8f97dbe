#include "plait/tools/cli/row_order.h"

#include <algorithm>
#include <bit>

namespace plait::cli {
namespace {

// This is one step of SplitMix64.
uint64_t Mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// A narrower network would favour some orders of a few rows.
constexpr int kFewestHalfBits = 3;

}  // namespace

RowOrder::RowOrder(int64_t rows, std::optional<uint64_t> seed, int64_t epoch)
    : rows_(rows),
      shuffled_(seed.has_value()),
      half_bits_(std::max((std::bit_width(rows_ - 1) + 1) / 2, kFewestHalfBits)) {
  uint64_t state = Mix(seed.value_or(0)) + epoch;
  for (uint64_t& key : keys_) key = state = Mix(state);
}

// A Feistel network permutes the numbers of twice `half_bits_` bits. Repeating it until the result
// is a row gives a permutation of the rows (Black and Rogaway, 2002).
uint64_t RowOrder::Permute(uint64_t place) const {
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  while (true) {
    for (const uint64_t key : keys_) {
      const uint64_t low = place & mask;
      place = low << half_bits_ | ((place >> half_bits_ ^ Mix(key ^ low)) & mask);
    }
    if (place < rows_) return place;
  }
}

std::vector<int64_t> RowOrder::Between(int64_t begin, int64_t end) const {
  std::vector<int64_t> rows;
  rows.reserve(end - begin);
  for (int64_t place = begin; place < end; ++place) {
    rows.push_back(shuffled_ ? static_cast<int64_t>(Permute(place)) : place);
  }
  return rows;
}

}  // namespace plait::cli
