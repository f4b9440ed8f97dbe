#pragma once

#include <cstdint>

namespace plait {

// How an all-gather brings N pieces to N places. Each schedule moves the same bytes.
enum class GatherSchedule : uint8_t {
  kAuto,
  kDoubling,  // ceil(log2 N) rounds, in each of which a place doubles what it has.
  kRing,      // N - 1 rounds, in each of which a place takes one piece from its neighbour.
  kDirect,    // One round, in which every place takes every piece from its source.
};

}  // namespace plait
