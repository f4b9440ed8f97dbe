// Cuts a program into the stages that requests can share and those that each runs by itself.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plait/graph/ir/program.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal {

// A port of a stage. Its rows are all its axes but the last.
struct StageValue : TensorType {
  enum class Role : uint8_t {
    kJoined,  // A shared stage reads or writes it, with all requests' pieces end to end.
    kOwn,     // It passes between a request's own stages.
    kInput,   // These three are the whole program's, and `index` says which.
    kState,
    kOutput,
  };

  // Returns this joined value with so many rows at each position, all on its last axis but one.
  StageValue WithRows(const Mesh& mesh, std::span<const int64_t> rows) const;

  Distribution distribution;
  Role role;
  int index = kNone;
  int first = 0;  // This stage writes it, and none after `last` reads it.
  int last = 0;
};

struct Stage {
  Program program;
  std::vector<int> params;  // These are the indices of its params in the whole program.
  // These index the values, for each input, state and output of its program.
  std::vector<int> inputs;
  std::vector<int> states;
  std::vector<int> outputs;
};

// A request runs own[0], shared[0], own[1] and so on, and ends with an own stage. A shared stage
// has the products with weights, and the nodes after them that treat each row by itself.
struct Stages {
  std::vector<Stage> own;
  std::vector<Stage> shared;
  std::vector<StageValue> values;
  int joined = 0;  // The joined values come first, and there are this many.
  // Two programs with the same signature have the same shared stages, but for their numbers of
  // rows.
  std::string signature;
};

// Takes a prepared program that applies no updates. Its nodes are kept as they are placed, so the
// stages compute the same bits. Returns nothing if there is nothing to share.
std::optional<Stages> CutIntoStages(Program program);

// Returns a shared stage's program for the numbers of rows that these joined values have.
absl::StatusOr<Program> WithRows(const Stage& stage, std::span<const StageValue> joined);

}  // namespace plait::internal
