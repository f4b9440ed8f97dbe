#pragma once

#include <cstdint>

namespace plait {

// Selects how an all-gather brings N pieces to N participants. Each schedule moves the same bytes.
enum class GatherSchedule : uint8_t {
  kAuto,
  kDoubling,  // In each of ceil(log2 N) rounds, a participant doubles what it has.
  kRing,      // In each of N - 1 rounds, a participant takes one piece from its neighbour.
  kDirect,    // In one round, every participant takes every piece from its source.
};

}  // namespace plait
