#include "plait/runtime/plan/plan_builder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {

PlanBuilder::PlanBuilder(Topology topology, int team, bool reproducible)
    : plan_{.topology = std::move(topology),
            .team = team,
            .reproducible = reproducible,
            .labels = {""}} {
  plan_.slots = plan_.topology.size();
}

PlanBuilder PlanBuilder::Counting(Topology topology) {
  PlanBuilder builder(std::move(topology), /*team=*/1);
  builder.counting_ = true;
  return builder;
}

int PlanBuilder::Label(std::string label) {
  plan_.labels.push_back(std::move(label));
  return label_ = Count(plan_.labels) - 1;
}

Operand PlanBuilder::New(int comp_node, DType dtype, Shape shape) {
  Operand operand{Count(plan_.buffers), Layout::Dense(dtype, std::move(shape))};
  plan_.buffers.push_back({comp_node, operand.shape(), operand.layout.bytes(), /*slot=*/comp_node});
  return operand;
}

Operand PlanBuilder::Given(int comp_node, DType dtype, Shape shape) {
  Operand operand = Expose(New(comp_node, dtype, std::move(shape)));
  plan_.buffers[operand.buffer].given = true;
  return operand;
}

Operand PlanBuilder::State(int comp_node, DType dtype, Shape shape) {
  Operand operand = Expose(New(comp_node, dtype, std::move(shape)));
  plan_.buffers[operand.buffer].state = true;
  return operand;
}

Operand PlanBuilder::Expose(const Operand& operand) {
  const Buffer& held = plan_.buffers[operand.buffer];
  const bool whole =
      held.in_arena() && operand.layout.IsDense() && operand.layout.bytes() == held.bytes;
  Operand exposed = whole ? operand : Duplicate(operand, held.comp_node, operand.dtype());
  plan_.buffers[exposed.buffer].slot = plan_.slots++;
  return exposed;
}

Operand PlanBuilder::Borrow(int comp_node, const Layout& view, bool given) {
  int64_t span = view.offset + 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    span += (view.shape[axis] - 1) * view.strides[axis];
  }
  const Operand all = Expose(New(comp_node, view.dtype, {view.size() == 0 ? 0 : span}));
  plan_.buffers[all.buffer].given = given;
  plan_.buffers[all.buffer].has_gaps = true;
  return all.With(view);
}

Operand PlanBuilder::Constant(int comp_node, const Tensor& value) {
  Operand operand = Given(comp_node, value.dtype(), value.shape());
  if (IsLocal(comp_node)) plan_.constants.push_back({comp_node, SlotOf(operand), value});
  return operand;
}

Operand PlanBuilder::Filled(int comp_node, DType dtype, const Shape& shape, double value) {
  const absl::StatusOr<Tensor> scalar = Cast(*Tensor::Of<double>({}, {value}), dtype);
  status_.Update(scalar.status());
  return scalar.ok() ? Constant(comp_node, *scalar).Broadcast(shape) : New(comp_node, dtype, shape);
}

void PlanBuilder::Fill(const Operand& operand, double value) {
  if (operand.layout.size() == 0) return;
  Copy(Filled(CompNodeOf(operand), operand.dtype(), operand.shape(), value), operand);
}

Operand PlanBuilder::Nothing(int comp_node, const Shape& shape) {
  const auto [zero, is_new] = nothing_.try_emplace(comp_node);
  if (is_new) zero->second = Filled(comp_node, DType::kF32, {}, -0.0);
  return zero->second.Broadcast(shape);
}

bool PlanBuilder::IsNothing(const Operand& operand) const {
  const auto zero = nothing_.find(CompNodeOf(operand));
  return zero != nothing_.end() && zero->second.buffer == operand.buffer;
}

void PlanBuilder::Launch(Kernel kernel, std::vector<Operand> inputs, std::vector<Operand> outputs) {
  if (std::ranges::all_of(outputs, [](const Operand& out) { return out.layout.size() == 0; })) {
    return;
  }
  Instruction launch{.kind = Instruction::Kind::kLaunch,
                     .comp_node = CompNodeOf(outputs[0]),
                     .inputs = std::move(inputs),
                     .outputs = std::move(outputs),
                     .kernel = std::move(kernel)};
  launch.queue = launch.comp_node;
  Emit(std::move(launch));
}

Operand PlanBuilder::Prepack(Kernel kernel, const Operand& source, DType dtype, Shape shape) {
  const int comp_node = CompNodeOf(source);
  if (!IsWeight(source)) {
    Operand result = New(comp_node, dtype, std::move(shape));
    Launch(std::move(kernel), {source}, {result});
    return result;
  }
  Operand result = Given(comp_node, dtype, std::move(shape));
  plan_.prepacked.push_back({std::move(kernel), source, result.layout, SlotOf(result)});
  return result;
}

void PlanBuilder::Copy(const Operand& from, const Operand& to) {
  Exchange(std::array{Transfer{from, to}});
}

void PlanBuilder::CopyWithin(const Operand& from, const Operand& to) {
  if (from.dtype() != to.dtype()) return Launch(ConvertKernel{}, {from}, {to});
  Emit({.kind = Instruction::Kind::kCopy,
        .comp_node = CompNodeOf(to),
        .queue = CompNodeOf(to),
        .inputs = {from},
        .outputs = {to}});
}

Route PlanBuilder::RouteOf(const Transfer& transfer) const {
  return plan_.topology.RouteOf(CompNodeOf(transfer.from), CompNodeOf(transfer.to));
}

// A view that its route cannot carry is packed before it is sent, and unpacked when it arrives.
void PlanBuilder::Exchange(std::span<const Transfer> transfers) {
  std::vector<Transfer> wanted(transfers.begin(), transfers.end());
  std::erase_if(wanted, [](const Transfer& transfer) { return transfer.to.layout.size() == 0; });
  std::vector<Transfer> landings;
  const bool gathers = plan_.topology.has_transport && ArrangeAllGather(wanted, landings);

  std::vector<Transfer> hops;
  std::map<Operand, Operand> packed;
  for (const auto& [from, to] : wanted) {
    if (CompNodeOf(from) != CompNodeOf(to)) {
      hops.push_back({from, to});
      continue;
    }
    CopyWithin(from, to);
    // Sending from this copy saves packing, and makes an all-gather an in-place one.
    if (plan_.topology.has_transport && from.dtype() == to.dtype() && to.layout.IsDense()) {
      packed.emplace(from, to);
    }
  }

  for (Transfer& hop : hops) {
    auto& [from, to] = hop;
    const Route route = RouteOf(hop);
    const bool in_place = route == Route::kLocal ||
                          (route == Route::kPeer && PitchedRows::Of(from.layout, to.layout));
    if (!in_place) {
      if (!packed.contains(from)) packed.emplace(from, Dense(from));
      from = packed.at(from);
    }
    if (from.dtype() != to.dtype() || !(in_place || to.layout.IsDense())) {
      landings.push_back({New(CompNodeOf(to), from.dtype(), to.shape()), to});
      to = landings.back().from;
    }
  }

  // Each comp node starts with its next neighbour, or all would contend for the first one's links.
  std::ranges::stable_sort(hops, {}, [&, size = plan_.topology.size()](const Transfer& hop) {
    return std::pair(RouteOf(hop), (CompNodeOf(hop.from) - CompNodeOf(hop.to) + size) % size);
  });
  for (const Transfer& hop : hops) EmitHop(hop, gathers);
  exchanges_ += hops.empty() ? 0 : 1;
  for (const auto& [from, to] : landings) CopyWithin(from, to);
}

void PlanBuilder::EmitHop(const Transfer& hop, bool gathers) {
  const Topology& topology = plan_.topology;
  const int sender = CompNodeOf(hop.from);
  const int receiver = CompNodeOf(hop.to);
  const Route route = RouteOf(hop);
  if (route < Route::kTransport) {
    return Emit({.kind = Instruction::Kind::kCopy,
                 .comp_node = receiver,
                 .queue = topology.CopyQueueOf(receiver),
                 .inputs = {hop.from},
                 .outputs = {hop.to},
                 .route = route,
                 .exchange = exchanges_});
  }
  if (topology.ProcessOf(sender) != topology.ProcessOf(receiver)) {
    constexpr uint64_t kPrime = 0x100000001B3;
    for (const int64_t fact :
         {int64_t{sender}, int64_t{receiver}, hop.from.layout.bytes(), int64_t{gathers}}) {
      plan_.traffic_digest = (plan_.traffic_digest + fact + 1) * kPrime;
    }
  }
  const auto emit_half = [&](bool sends) {
    const int comp_node = sends ? sender : receiver;
    Instruction half{.kind = sends ? Instruction::Kind::kSend : Instruction::Kind::kReceive,
                     .comp_node = comp_node,
                     .queue = topology.MessageQueueOf(comp_node),
                     .route = route,
                     .exchange = exchanges_,
                     .peer = sends ? receiver : sender,
                     .gathers = gathers};
    (sends ? half.inputs : half.outputs).push_back(sends ? hop.from : hop.to);
    Emit(std::move(half));
  };
  emit_half(/*sends=*/IsLocal(sender));
  if (IsLocal(sender) && IsLocal(receiver)) emit_half(/*sends=*/false);
}

Operand PlanBuilder::Duplicate(const Operand& operand, int comp_node, DType dtype) {
  Operand copy = New(comp_node, dtype, operand.shape());
  Copy(operand, copy);
  return copy;
}

Operand PlanBuilder::On(int comp_node, const Operand& operand) {
  if (CompNodeOf(operand) == comp_node) return operand;
  return Duplicate(operand, comp_node, operand.dtype());
}

Operand PlanBuilder::As(DType dtype, const Operand& operand) {
  return operand.dtype() == dtype ? operand : Duplicate(operand, CompNodeOf(operand), dtype);
}

Operand PlanBuilder::Dense(const Operand& operand, int first_axis) {
  if (operand.layout.IsDense(first_axis)) return operand;
  // Elements that are only broadcast along the earlier axes are copied once.
  const Operand distinct = operand.With(operand.layout.WithoutRepeats(first_axis));
  return Duplicate(distinct, CompNodeOf(operand), operand.dtype()).Broadcast(operand.shape());
}

Operand PlanBuilder::Reshape(const Operand& operand, const Shape& shape) {
  if (std::optional<Layout> view = operand.layout.Reshape(shape)) return operand.With(*view);
  return Dense(operand).With(Layout::Dense(operand.dtype(), shape));
}

void PlanBuilder::Sum(std::span<const Summation> sums) {
  struct Tally {
    Summation sum;
    Operand running;  // It is the sum of the terms so far.
  };
  std::vector<Transfer> transfers;
  std::vector<Tally> tallies;
  for (auto [terms, total] : sums) {
    if (total.layout.size() == 0) continue;
    std::erase_if(terms, [&](const Operand& term) { return IsNothing(term); });
    if (terms.empty()) {
      Fill(total, -0.0);  // Adding +0 would lose the sign of a zero.
    } else if (terms.size() == 1) {
      transfers.push_back({terms[0], total});
    } else {
      tallies.push_back({{std::move(terms), total}, {}});
    }
  }

  // This many keep all the links of a machine busy. Each term that arrives needs memory.
  constexpr int kTermsAtOnce = 8;
  for (int first = 0; !transfers.empty() || !tallies.empty(); first += kTermsAtOnce) {
    const auto end_of = [&](const Tally& tally) {
      return std::min(first + kTermsAtOnce, Count(tally.sum.terms));
    };
    for (Tally& tally : tallies) {
      const int comp_node = CompNodeOf(tally.sum.total);
      for (int i = first; i < end_of(tally); ++i) {
        Operand& term = tally.sum.terms[i];
        if (CompNodeOf(term) == comp_node) continue;
        transfers.push_back({term, New(comp_node, term.dtype(), term.shape())});
        term = transfers.back().to;
      }
    }
    Exchange(std::exchange(transfers, {}));
    for (Tally& tally : tallies) {
      const auto& [terms, total] = tally.sum;
      const int each = OnGpu(CompNodeOf(total)) ? kTermsAtOnce : 1;
      for (int i = std::max(first, 1); i < end_of(tally); i += each) {
        const int end = std::min(i + each, end_of(tally));
        std::vector<Operand> inputs = {i == 1 ? terms[0] : tally.running};
        inputs.insert(inputs.end(), terms.begin() + i, terms.begin() + end);
        // Nothing is added in place, so that an addition can be joined with its neighbours.
        const DType wide = IsHalf(total.dtype()) ? DType::kF32 : total.dtype();
        tally.running = end == Count(terms) ? total : New(CompNodeOf(total), wide, total.shape());
        Launch(AddKernel{}, std::move(inputs), {tally.running});
      }
    }
    std::erase_if(tallies, [&](const Tally& t) { return end_of(t) == Count(t.sum.terms); });
  }
}

void PlanBuilder::Emit(Instruction instruction) {
  count_ += counting_ && instruction.exchange != kNone ? 2 : 1;
  if (counting_ || count_ > kMaxInstructions || !IsLocal(instruction.comp_node)) return;
  instruction.label = label_;
  plan_.instructions.push_back(std::move(instruction));
}

bool PlanBuilder::Admits(int64_t instructions) {
  constexpr int kMostToCount = 4096;  // Larger amounts are estimated, not counted one by one.
  if (counting_ ? instructions <= kMostToCount : count_ + instructions <= kMaxInstructions) {
    return true;
  }
  count_ += instructions;
  return false;
}

absl::Status PlanBuilder::CheckCount(int64_t instructions) {
  if (instructions <= kMaxInstructions) return absl::OkStatus();
  return PastLimit("the plan is past the limit of ", kMaxInstructions,
                   " instructions; use a smaller mesh or graph");
}

absl::Status PlanBuilder::status() const { return status_.ok() ? CheckCount(count_) : status_; }

absl::StatusOr<Plan> PlanBuilder::Build() && {
  ABSL_RETURN_IF_ERROR(status());
  return std::move(plan_);
}

}  // namespace plait::internal
