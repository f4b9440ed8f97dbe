// Builds a plan, one instruction after another.
#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Takes instructions as if one thread were to run them all in order. `FinishPlan` then places the
// buffers, derives the events and verifies the result, so no caller synchronises by itself. Work
// whose outputs are all empty is dropped, and so is that of other processes.
class PlanBuilder {
 public:
  static constexpr int kMaxInstructions = 10'000'000;

  struct Transfer {
    Operand from;
    Operand to;
  };

  struct Summation {
    std::vector<Operand> terms;
    Operand total;
  };

  PlanBuilder(Topology topology, int team, bool reproducible = false);
  // Returns a builder that only counts instructions, with a wait for each copy between comp nodes.
  static PlanBuilder Counting(Topology topology);
  int64_t count() const { return count_; }
  // Returns whether any bytes go from one comp node to another.
  bool communicates() const { return exchanges_ > 0; }

  int team() const { return plan_.team; }
  // Returns whether a comp node's kernels must add in the order of sum_order.h. A CPU's always do.
  bool KeepsOrder(int comp_node) const { return plan_.reproducible || !OnGpu(comp_node); }
  bool OnGpu(int comp_node) const { return plan_.topology.OnGpu(comp_node); }
  bool IsLocal(int comp_node) const { return plan_.topology.IsLocal(comp_node); }
  int CompNodeOf(const Operand& operand) const { return plan_.buffers[operand.buffer].comp_node; }

  // Names the instructions that follow, in messages and traces. The result selects that label
  // again.
  int Label(std::string label);
  void Label(int earlier) { label_ = earlier; }

  // Returns a new dense buffer in the comp node's arena.
  Operand New(int comp_node, DType dtype, Shape shape);

  // Returns a dense buffer in a slot of its own, which the caller of a run fills.
  Operand Given(int comp_node, DType dtype, Shape shape);
  // Returns the same, except that kernels may update it, for later runs to read.
  Operand State(int comp_node, DType dtype, Shape shape);
  // Returns the same elements in a slot of their own, for the caller of a run to read. An operand
  // that is a whole buffer just leaves the arena; any other is copied.
  Operand Expose(const Operand& operand);
  // Returns a view of the caller's memory, in a slot of its own. It is read-only if `given` is set.
  Operand Borrow(int comp_node, const Layout& view, bool given);
  int SlotOf(const Operand& operand) const { return plan_.buffers[operand.buffer].slot; }

  // Returns an operand that holds `value`, which must be dense.
  Operand Constant(int comp_node, const Tensor& value);
  // Returns one value broadcast to `shape`, which takes no workspace.
  Operand Filled(int comp_node, DType dtype, const Shape& shape, double value);
  void Fill(const Operand& operand, double value);
  // Returns an f32 term that changes no sum, since it is -0. Sums neither move it nor add it.
  Operand Nothing(int comp_node, const Shape& shape);
  bool IsNothing(const Operand& operand) const;

  // All operands must be on one comp node.
  void Launch(Kernel kernel, std::vector<Operand> inputs, std::vector<Operand> outputs);

  // Another comp node, which lags behind, is about to fetch the operand. Its memory is not reused
  // at once, so that its own comp node need not wait. Returns the operand.
  Operand Linger(const Operand& operand) {
    plan_.buffers[operand.buffer].lingers = true;
    return operand;
  }

  // A weight is a piece, on the CPU, of a param that no run changes.
  void MarkWeight(const Operand& piece, int id) { plan_.buffers[piece.buffer].weight = id; }
  bool IsWeight(const Operand& operand) const {
    return plan_.buffers[operand.buffer].weight != kNone;
  }

  // Returns the output of a kernel that needs no scratch. If `source` is a weight, the output is
  // computed once, outside any run.
  Operand Prepack(Kernel kernel, const Operand& source, DType dtype, Shape shape);

  // Copies between any comp nodes and types, converting as the `cast` operator does.
  void Copy(const Operand& from, const Operand& to);
  // Emits copies that may all be in flight at once. None may read what another writes.
  void Exchange(std::span<const Transfer> transfers);

  // Each of these returns `operand` itself where that will do, and otherwise a copy.
  Operand On(int comp_node, const Operand& operand);
  Operand As(DType dtype, const Operand& operand);
  Operand Dense(const Operand& operand, int first_axis = 0);
  Operand Reshape(const Operand& operand, const Shape& shape);

  // Adds the terms of each sum, from any comp nodes, in order and in f32 or better. No terms give
  // zeros. The sums share their exchanges, so none may read another's total.
  void Sum(std::span<const Summation> sums);
  void Sum(std::vector<Operand> terms, const Operand& total) {
    Sum(std::array{Summation{std::move(terms), total}});
  }

  // Returns whether about `instructions` more, events included, fit. Callers ask where the number
  // grows as the square of the mesh. If not, the plan will fail, and the caller leaves them out.
  bool Admits(int64_t instructions);

  static absl::Status CheckCount(int64_t instructions);
  // Returns an error once the plan has too many instructions; further ones are dropped.
  absl::Status status() const;

  absl::StatusOr<Plan> Build() &&;

 private:
  Operand Duplicate(const Operand& operand, int comp_node, DType dtype);
  void CopyWithin(const Operand& from, const Operand& to);
  Route RouteOf(const Transfer& transfer) const;
  bool ArrangeAllGather(std::span<Transfer> transfers, std::vector<Transfer>& landings);
  void EmitHop(const Transfer& hop, bool gathers);
  void Emit(Instruction instruction);

  Plan plan_;
  std::map<int, Operand> nothing_;  // Each comp node has at most one such constant.
  bool counting_ = false;
  int64_t count_ = 0;
  int exchanges_ = 0;
  int label_ = 0;
  absl::Status status_;
};

}  // namespace plait::internal
