// A run in micro-batches is a series of stages. An odd stage is made of loops, and an even one
// works on the whole batch. Loops pass values to later stages only through whole vars.
#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/passes/cuts.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

// These operators are added to a partitioned program, so their vars already have their types.
class Placed : public Operator {
 public:
  absl::StatusOr<Types> Infer(const ShapeContext& /*in*/) const override {
    return absl::InternalError("the operator has no shape rule");
  }
};

// Views a whole var as one micro-batch of it, or a finished total as a whole var.
class View final : public Cloneable<View, Placed> {
 public:
  explicit View(std::string_view name) : name_(name) {}
  OperatorInfo info() const override { return {name_, "x"}; }
  void Lower(Lowering& node) const override { Reshard().Lower(node); }

 private:
  std::string_view name_;
};

class Zeros final : public Cloneable<Zeros, Placed> {
 public:
  OperatorInfo info() const override { return {"zeros", ""}; }
  void LowerPiece(Piece& piece) const override { piece.plan().Sum({}, piece.NewOutput()); }
};

// Adds a micro-batch's term to the total, or puts its rows there. It works in place, so each turn
// of a loop goes on from the last.
class Collect final : public Cloneable<Collect, Placed> {
 public:
  explicit Collect(bool adds) : adds_(adds) {}
  OperatorInfo info() const override { return {adds_ ? "accumulate" : "collect", "total, part"}; }

  void Lower(Lowering& node) const override {
    std::vector<PlanBuilder::Transfer> rows;
    for (Piece& piece : node.pieces()) {
      const Operand total = piece.input(0);
      piece.SetOutput(total);
      if (adds_) {
        node.plan.Sum({total, piece.input(1)}, total);
      } else {
        AddRows(node, piece, rows);
      }
    }
    node.plan.Exchange(rows);
  }

 private:
  static void AddRows(const Lowering& node, const Piece& piece,
                      std::vector<PlanBuilder::Transfer>& rows) {
    const Distribution& part = node.inputs[1]->distribution;
    const MicroBatch turn = part.micro_batch.value_or(MicroBatch());
    const MeshAxes sharers = turn.in_order ? part.splits[turn.axis.value_or(0)].over : 0;
    const Box own = piece.input_box(0);
    for (int rank = 0; rank < node.mesh.SizeOf(sharers); ++rank) {
      const int holder = node.mesh.Peer(sharers, piece.position(), rank);
      const Box held = part.BoxAt(node.mesh, holder);
      const Box box = held.Intersect(own);
      if (ElementCount(box.shape) == 0) continue;
      rows.push_back({node.inputs[1]->at[holder].Slice(box.Within(held)),
                      piece.input(0).Slice(box.Within(own))});
    }
  }

  bool adds_;
};

// Decides in which stage each node first runs, which values are kept whole, and what each loop
// computes.
class Staging {
 public:
  Staging(const Program& program, const Batch& batch)
      : program_(program),
        rows_(batch.rows),
        reads_(CountReadsWithLosses(program)),
        cuts_(FindCuts(program, batch, reads_)),
        vars_(program.vars.size()),
        stages_(program.nodes.size()) {
    Describe();
    // A first loop may count the labels or the unmasked tokens. If the model waits for it, the
    // gradient of their mean needs no second forward pass.
    AssignStages(/*model_from=*/0);
    int model_from = 0;
    for (const int index : computed_) {
      if (!vars_[ResultOf(index)].in_model) continue;
      ForEachRead(index, [&](VarId var, bool direct) {
        if (!vars_[var].in_model) model_from = std::max(model_from, ReadyAt(var, direct));
      });
    }
    AssignStages(model_from);
    ChooseWholeVars();
    for (int stage = Count(members_) - 1; stage > 0; --stage) {
      if (stage % 2 == 1) loops_[stage] = FindLoops(stage);
    }
  }

  int count() const { return Count(members_); }
  // These nodes first run in the stage.
  const std::vector<int>& MembersOf(int stage) const { return members_[stage]; }
  const std::vector<std::vector<int>>& LoopsOf(int stage) const { return loops_[stage]; }
  int StageOf(int index) const { return stages_[index]; }
  const std::optional<NodeCuts>& CutsOf(int index) const { return cuts_[index]; }
  // This is how the var's own node cuts it.
  const Cut& CutOf(VarId var) const { return vars_[var].cut; }
  bool IsCollected(VarId var) const { return vars_[var].cut && vars_[var].whole; }
  int ReadsOf(VarId var) const { return reads_[var]; }

 private:
  struct Facts {
    int producer = kNone;
    Cut cut;
    bool trained = false;   // A gradient flows to it, or to something that it depends on.
    bool in_model = false;  // It depends on a param or on something trained.
    bool gradient = false;  // It is a gradient or depends on one. Not all backward vars do.
    bool whole = false;     // Some stage needs all of it.
  };

  VarId ResultOf(int index) const { return program_.nodes[index].outputs[0]; }

  // Calls `visit` with each var that a node reads, and whether it reads that as it is cut.
  void ForEachRead(int index, absl::FunctionRef<void(VarId, bool)> visit) const {
    const Node& node = program_.nodes[index];
    const std::optional<NodeCuts>& cuts = cuts_[index];
    for (int i = 0; i < Count(node.inputs); ++i) {
      if (!node.op->info().Reads(i)) continue;
      const Cut& cut = vars_[node.inputs[i]].cut;
      visit(node.inputs[i], cut && cuts && cuts->inputs[i] == cut);
    }
  }

  void Describe() {
    for (const VarId param : program_.params.vars) vars_[param].in_model = true;
    for (const Node& node : program_.nodes) {
      if (AsGradientSum(node) == nullptr) continue;
      vars_[node.inputs[0]].trained = vars_[node.inputs[0]].in_model = true;
    }
    for (int index = 0; index < Count(program_.nodes); ++index) {
      const Node& node = program_.nodes[index];
      if (!node.IsComputed(reads_)) continue;
      computed_.push_back(index);
      bool trained = node.backward;
      bool in_model = false;
      bool gradient = AsGradientSum(node) != nullptr;
      ForEachRead(index, [&](VarId var, bool /*direct*/) {
        trained |= vars_[var].trained && !node.op->info().stops_gradient;
        in_model |= vars_[var].in_model;
        gradient |= vars_[var].gradient;
      });
      const std::optional<NodeCuts>& cuts = cuts_[index];
      for (int i = 0; const VarId output : node.outputs) {
        Facts& facts = vars_[output];
        facts = {index, cuts ? cuts->outputs[i++] : Cut(), facts.trained || trained,
                 facts.in_model || in_model, gradient};
      }
    }
  }

  int ReadyAt(VarId var, bool direct) const {
    const Facts& facts = vars_[var];
    return facts.producer == kNone ? 0 : stages_[facts.producer] + (facts.cut && !direct ? 1 : 0);
  }

  // Each node runs as early as it can.
  void AssignStages(int model_from) {
    members_.clear();
    for (const int index : computed_) {
      const int parity = cuts_[index] ? 1 : 0;
      int stage = cuts_[index] && vars_[ResultOf(index)].in_model ? model_from : 0;
      ForEachRead(index,
                  [&](VarId var, bool direct) { stage = std::max(stage, ReadyAt(var, direct)); });
      stages_[index] = stage += stage % 2 == parity ? 0 : 1;
      members_.resize(std::max(Count(members_), stage + 1));
      members_[stage].push_back(index);
    }
    loops_.resize(members_.size());
  }

  // An embedding is cheaper to keep than to compute again. A sequence of them is not kept, since
  // memory would then grow with the batch much as it does without micro-batches.
  bool IsWorthKeeping(VarId var) const {
    constexpr int64_t kMostPerRow = 4096;
    const Facts& facts = vars_[var];
    return facts.in_model && AxisOfRows(facts.cut) &&
           ElementCount(program_.vars[var].shape) / rows_ <= kMostPerRow;
  }

  void ChooseWholeVars() {
    std::vector<int> direct_reads(vars_.size());
    for (const int index : computed_) {
      ForEachRead(index, [&](VarId var, bool direct) {
        if (!direct) return;
        // A pass may be interrupted by a node that mixes rows. It then goes on from where it was.
        const int producer = vars_[var].producer;
        const bool forward = !program_.nodes[producer].backward && !program_.nodes[index].backward;
        const bool resumes = stages_[producer] < stages_[index] && (forward || vars_[var].gradient);
        if (!resumes || !IsWorthKeeping(var)) ++direct_reads[var];
      });
    }
    for (VarId var = 0; var < Count(vars_); ++var) {
      vars_[var].whole = reads_[var] > direct_reads[var];
    }
  }

  // Returns the nodes that lead to the stage's whole vars. Those that share no rows, such as two
  // towers, are in different loops, so that only one holds its values at a time.
  std::vector<std::vector<int>> FindLoops(int stage) {
    std::map<int, int> leaders;  // This is a union-find forest, whose roots are the first nodes.
    const auto first_of = [&](int index) {
      while (leaders[index] != index) index = leaders[index] = leaders[leaders[index]];
      return index;
    };
    std::vector<int> pending;
    const auto include = [&](int index) {
      if (leaders.try_emplace(index, index).second) pending.push_back(index);
    };
    const auto is_whole = [&](VarId var) { return vars_[var].whole; };
    for (const int index : members_[stage]) {
      if (std::ranges::any_of(program_.nodes[index].outputs, is_whole)) include(index);
    }
    while (!pending.empty()) {
      const int index = pending.back();
      pending.pop_back();
      ForEachRead(index, [&](VarId var, bool direct) {
        if (!direct) return;
        Facts& facts = vars_[var];
        if (stages_[facts.producer] < stage) {
          facts.whole |= !facts.trained && IsWorthKeeping(var);
          if (facts.whole) return;
        }
        include(facts.producer);
        const int a = first_of(index);
        const int b = first_of(facts.producer);
        leaders[std::max(a, b)] = std::min(a, b);
      });
    }
    std::vector<std::vector<int>> loops;
    std::map<int, int> numbers;
    for (const auto& [index, leader] : leaders) {
      const auto [number, is_new] = numbers.try_emplace(first_of(index), Count(loops));
      (is_new ? loops.emplace_back() : loops[number->second]).push_back(index);
    }
    return loops;
  }

  const Program& program_;
  const int64_t rows_;
  const std::vector<int> reads_;
  const std::vector<std::optional<NodeCuts>> cuts_;  // This and `stages_` are indexed by node.
  std::vector<Facts> vars_;
  std::vector<int> stages_;
  std::vector<int> computed_;
  std::vector<std::vector<int>> members_;  // These two are indexed by stage.
  std::vector<std::vector<std::vector<int>>> loops_;
};

// Writes out the stages' nodes.
class LoopWriter {
 public:
  LoopWriter(Program& program, const Staging& stages)
      : program_(program), stages_(stages), nodes_(std::exchange(program.nodes, {})) {}

  void Run() {
    if (!program_.reproducible) ShareTotals();
    for (int stage = 0; stage < stages_.count(); ++stage) {
      for (const std::vector<int>& loop : stages_.LoopsOf(stage)) WriteLoop(loop, stage);
      if (stage % 2 == 1) continue;
      for (const int index : stages_.MembersOf(stage)) program_.nodes.push_back(nodes_[index]);
    }
  }

 private:
  struct Total {
    VarId so_far = kNone;
    int terms_left = 1;
  };

  // The terms of one gradient share a total, as when two towers have the same weights.
  void ShareTotals() {
    for (int index = 0; index < Count(nodes_); ++index) {
      if (AsGradientSum(nodes_[index]) == nullptr || stages_.CutsOf(index)) continue;
      std::vector<VarId>& inputs = nodes_[index].inputs;
      const auto may_share = [&](VarId var) {
        return stages_.IsCollected(var) && !stages_.CutOf(var)->axis && stages_.ReadsOf(var) == 1;
      };
      for (int i = Count(inputs) - 1; i > 1; --i) {
        const auto first = std::find_if(inputs.begin() + 1, inputs.begin() + i, [&](VarId var) {
          return may_share(var) &&
                 program_.vars[var].distribution == program_.vars[inputs[i]].distribution;
        });
        if (first == inputs.begin() + i || !may_share(inputs[i])) continue;
        owners_[inputs[i]] = *first;
        ++totals_[*first].terms_left;
        inputs.erase(inputs.begin() + i);
      }
    }
  }

  VarId NewVar(VarId like, Cut cut, const char* suffix = "[i]") {
    VarNode var = program_.vars[like];
    var.name = program_.NameOf(like) + suffix;
    if (cut) {
      cut->count = program_.micro_batches;
      cut->in_order = program_.reproducible;
    }
    var.distribution.micro_batch = cut;
    program_.vars.push_back(std::move(var));
    return Count(program_.vars) - 1;
  }

  static Node NewNode(const Operator& op, std::vector<VarId> inputs, VarId output,
                      std::string purpose) {
    return {.op = op.Clone(),
            .inputs = std::move(inputs),
            .outputs = {output},
            .purpose = std::make_shared<const std::string>(std::move(purpose))};
  }

  void WriteLoop(std::span<const int> indices, int stage) {
    parts_.clear();
    for (const int index : indices) {
      Node node = nodes_[index];
      const NodeCuts cuts = stages_.CutsOf(index).value_or(NodeCuts());
      const bool again = stages_.StageOf(index) < stage;
      node.purpose =
          std::make_shared<const std::string>((again ? "recomputing " : "") + program_.Label(node));
      for (int i = 0; i < Count(node.inputs); ++i) {
        const Cut& cut = cuts.inputs[i];
        if (!cut) continue;
        VarId& input = node.inputs[i];
        input = node.op->info().Reads(i) ? PartOf(input, *cut) : NewVar(input, cut);
      }
      for (int i = 0; VarId& output : node.outputs) {
        const Cut& cut = cuts.outputs[i++];
        output = parts_[{output, AxisOfRows(cut)}] = NewVar(output, cut);
      }
      body_.push_back(std::move(node));
      for (const VarId output : nodes_[index].outputs) {
        if (!again && stages_.IsCollected(output)) CollectInto(output);
      }
    }
    ++loops_;
    for (Node& node : body_) node.loop = loops_;
    for (std::vector<Node>* nodes : {&body_, &after_}) {
      std::ranges::move(std::exchange(*nodes, {}), std::back_inserter(program_.nodes));
    }
  }

  // Returns the current micro-batch of a var, which the loop either computes or takes from the
  // whole.
  VarId PartOf(VarId var, const MicroBatch& cut) {
    const auto [part, is_new] = parts_.try_emplace({var, cut.axis});
    if (is_new) {
      part->second = NewVar(var, cut);
      body_.push_back(NewNode(View("micro_batch"), {var}, part->second,
                              "a micro-batch of " + program_.NameOf(var)));
    }
    return part->second;
  }

  void CollectInto(VarId var) {
    const Cut& cut = stages_.CutOf(var);
    const VarId owner = owners_.contains(var) ? owners_[var] : var;
    const VarId part = parts_.at({var, AxisOfRows(cut)});
    const bool adds = !AxisOfRows(cut);
    const std::string purpose = (adds ? "accumulating " : "collecting ") + program_.NameOf(var);
    if (adds && program_.reproducible) {  // The node's running sum ends in the last turn.
      return after_.push_back(NewNode(View("whole"), {part}, var, purpose));
    }
    // A total is cut as its terms are, which keeps it in f32 until it is finished.
    const auto new_total = [&] { return NewVar(owner, adds ? cut : Cut(), " so far"); };
    auto& [so_far, terms_left] = totals_[owner];
    if (so_far == kNone) {
      program_.nodes.push_back(NewNode(Zeros(), {}, so_far = new_total(), purpose));
    }
    const VarId before = std::exchange(so_far, new_total());
    body_.push_back(NewNode(Collect(adds), {before, part}, so_far, purpose));
    if (--terms_left == 0) after_.push_back(NewNode(View("whole"), {so_far}, owner, purpose));
  }

  Program& program_;
  const Staging& stages_;
  std::vector<Node> nodes_;
  std::map<VarId, VarId> owners_;  // These terms are added to the total of another.
  std::map<VarId, Total> totals_;
  int loops_ = 0;
  // These three belong to the loop that is being written.
  std::vector<Node> body_;
  std::vector<Node> after_;
  std::map<std::pair<VarId, std::optional<int>>, VarId> parts_;
};

// It is an error if the run reads the rows, but no node of its forward pass can be cut.
absl::Status CheckSomethingIsCut(const Program& program, const Batch& batch,
                                 const Staging& stages) {
  const Node* first_reader = nullptr;
  for (int stage = 0; stage < stages.count(); ++stage) {
    for (const int index : stages.MembersOf(stage)) {
      const Node& node = program.nodes[index];
      if (node.backward) continue;
      if (stages.CutsOf(index)) return absl::OkStatus();
      if (first_reader == nullptr &&
          std::ranges::find_first_of(node.inputs, batch.inputs) != node.inputs.end()) {
        first_reader = &node;
      }
    }
  }
  if (first_reader == nullptr) return absl::OkStatus();
  return BadInput("no node can run in micro-batches of ", program.micro_batch, ": ",
                  program.Label(*first_reader), " needs all ", batch.rows, " rows of ",
                  program.NameOf(*std::ranges::find_first_of(first_reader->inputs, batch.inputs)),
                  " at once");
}

}  // namespace

absl::StatusOr<Program> CutIntoMicroBatches(Program program, const Mesh& mesh) {
  if (program.micro_batch == 0) return program;
  const Batch batch = BatchOf(program);
  if (batch.inputs.empty()) {
    return BadInput(
        "micro-batches are cut from the first axis of the inputs, but no input has one");
  }
  // More turns than any position has rows would be empty.
  const Split& split = program.vars[batch.inputs[0]].distribution.splits[0];
  int64_t most_rows = 0;
  for (int i = 0; i < split.pieces(); ++i) most_rows = std::max(most_rows, split.SizeOf(i));
  const int64_t turns =
      std::min(CeilDiv(batch.rows, std::min(program.micro_batch, batch.rows + 1)), most_rows);
  if (turns < 2) return program;

  const Staging stages(program, batch);
  ABSL_RETURN_IF_ERROR(CheckSomethingIsCut(program, batch, stages));
  // About half of all nodes are views, which need no instruction.
  double instructions = 0;
  for (int stage = 0; stage < stages.count(); ++stage) {
    for (const std::vector<int>& loop : stages.LoopsOf(stage)) {
      instructions += static_cast<double>(CeilDiv(Count(loop), 2) * turns) * mesh.size();
    }
  }
  if (instructions > PlanBuilder::kMaxInstructions) {
    return PastLimit(turns, " micro-batches would take the plan past the limit of ",
                     PlanBuilder::kMaxInstructions, " instructions; use larger ones");
  }
  if (instructions == 0) return program;
  program.micro_batches = static_cast<int>(turns);
  LoopWriter(program, stages).Run();
  return program;
}

}  // namespace plait::internal
