// Lowers operators in which every piece of one tensor must meet every piece of another.
#pragma once

#include <vector>

#include <absl/functional/function_ref.h>

#include "plait/graph/ir/lowering.h"

namespace plait::internal {

// This holds one operand for each position of a ring.
using PerRank = std::vector<Operand>;

// A ring lists, in order, the positions among which an axis is split.
class Ring {
 public:
  // Describes one position's work on the chunk of `owner`.
  struct Visit {
    int rank;
    int owner;
    std::vector<Operand> chunk;
    std::vector<Operand> results;
  };

  using Starter = absl::FunctionRef<std::vector<Operand>(Piece&, int owner)>;

  static Visit VisitOf(int rank, int owner, const std::vector<PerRank>& chunks,
                       const std::vector<PerRank>& results);

  // Returns the groups of the node's positions that differ only along the mesh axes `over`.
  static std::vector<Ring> Along(Lowering& node, MeshAxes over);

  int size() const { return Count(pieces_); }
  Piece& operator[](int rank) { return pieces_[rank]; }
  PlanBuilder& plan() const { return pieces_[0].plan(); }

  PerRank Each(absl::FunctionRef<Operand(Piece&)> make);

  // Has each position make the results for the owner that is `distance` ahead of it.
  std::vector<PerRank> Start(Starter start, int distance);

  // Passes every chunk to every position. `chunks` lists the read-only parts of each chunk. They
  // are sent on before a position uses them, so the copy overlaps the kernel.
  //
  // `start` makes the results that travel with the chunk of an owner, at the first position that
  // it visits. If there are any, each chunk reaches its owner last, and they are returned there.
  // Otherwise each position starts with its own chunk.
  std::vector<PerRank> Circulate(const std::vector<PerRank>& chunks, Starter start,
                                 absl::FunctionRef<void(const Visit&)> visit);

 private:
  std::vector<Piece> pieces_;
};

}  // namespace plait::internal
