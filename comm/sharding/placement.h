// Defines placements, with which a user says how a var is placed on the mesh.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace plait {

// Splits a var along a tensor axis, either as evenly as whole blocks of `unit` allow, larger pieces
// first, or into exactly `sizes`.
struct Shard {
  int64_t axis = 0;
  int64_t unit = 1;
  std::vector<int64_t> sizes;

  bool operator==(const Shard&) const = default;
};

// The pieces add up to the value.
struct Partial {
  bool operator==(const Partial&) const = default;
};

// Says either how a var is placed along each mesh axis, as in `{{"dp", Shard{0}}}`, or the one
// position that it is pinned to. The var is replicated along any axis that is left out.
struct Placement {
  using Axes = std::map<std::string, std::variant<Shard, Partial>>;

  Placement() = default;
  Placement(std::initializer_list<Axes::value_type> along) : axes(along) {}

  static Placement Pinned(int64_t device) {
    Placement pinned;
    pinned.device = device;
    return pinned;
  }

  bool operator==(const Placement&) const = default;

  Axes axes;
  std::optional<int64_t> device;
};

// Formats a placement as "dp: shard 0, tp: partial", "replicated" or "device 2".
std::string ToString(const Placement& placement);

}  // namespace plait
