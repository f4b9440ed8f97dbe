#include "plait/graph/batch/stages.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/core_operators.h"

namespace plait::internal {
namespace {

using Role = StageValue::Role;

// Returns the shape with so many rows, all on its last axis but one.
Shape ShapeWithRows(Shape shape, int64_t rows) {
  std::fill(shape.begin(), shape.end() - 1, 1);
  shape.end()[-2] = rows;
  return shape;
}

MeshAxes AxesOfRows(const Distribution& distribution) {
  return distribution.sharded() & ~distribution.splits.back().over;
}

bool HaveSameRows(const Shape& a, const Shape& b) {
  return a.size() == b.size() && a.size() > 1 && ElementCount(a) > 0 &&
         std::equal(a.begin(), a.end() - 1, b.begin());
}

// Returns whether the node's rule lets it take each row by itself. `has_rows` says which of its
// inputs, and then of its outputs, have the rows. This forgets how the vars are placed.
bool SeparatesRows(Program& program, const Node& node, const std::vector<bool>& has_rows) {
  for (VarNode& var : program.vars) var.distribution = Distribution::Replicated(var.shape);
  std::vector<VarId> vars = node.inputs;
  vars.insert(vars.end(), node.outputs.begin(), node.outputs.end());
  const Shape& shape = program.vars[node.outputs[0]].shape;
  for (int i = 0; i < Count(vars); ++i) {
    if (has_rows[i] && !HaveSameRows(program.vars[vars[i]].shape, shape)) return false;
  }
  const AxisRule rule = RuleOf(program, node);
  const int inputs = Count(node.inputs);
  if (rule.assumed && std::count(has_rows.begin(), has_rows.begin() + inputs, false) > 0) {
    return false;
  }
  for (int axis = 0; axis < Count(shape) - 1; ++axis) {
    if (shape[axis] == 1) continue;
    const int label = rule.outputs[0][axis];
    if (label == kWhole || std::ranges::count(rule.coupled, label) > 0) return false;
    for (int i = 0; i < Count(vars); ++i) {
      if (i >= inputs && !has_rows[i]) continue;
      const Labels& labels = i < inputs ? rule.inputs[i] : rule.outputs[i - inputs];
      if (has_rows[i] ? labels[axis] != label : std::ranges::count(labels, label) > 0) return false;
    }
  }
  return true;
}

// Stages are numbered in the order in which they run, so the odd ones are shared.
class Cutter {
 public:
  explicit Cutter(const Program& program)
      : program_(program),
        common_(program.vars.size()),
        read_(program.vars.size()),
        makers_(program.vars.size()),
        homes_(program.vars.size()),
        values_(program.vars.size(), kNone) {
    for (const VarId param : program.params.vars) common_[param] = true;
    for (const Program::Output& output : program.outputs) read_[output.var] = true;
    for (const Node& node : program.nodes) {
      for (const VarId input : node.inputs) read_[input] = true;
      for (const VarId output : node.outputs) makers_[output] = &node;
    }
  }

  std::optional<Stages> Cut() && {
    PlaceSharedNodes();
    if (last_ == 0) return std::nullopt;
    PlaceOwnNodes();
    nodes_.resize(last_ + 1);
    for (const Node& node : program_.nodes) {
      if (!common_[node.outputs[0]]) nodes_[homes_[node.outputs[0]]].push_back(&node);
    }
    if (!FindValues()) return std::nullopt;
    for (int stage = 0; stage <= last_; ++stage) {
      (IsShared(stage) ? stages_.shared : stages_.own).push_back(Extract(stage));
    }
    Sign();
    return std::move(stages_);
  }

 private:
  static bool IsShared(int stage) { return stage % 2 == 1; }

  // The rule must hold for the node's own shapes, and for the rows of many requests. An axis of one
  // element hides what is done along it, and an attribute may name the number of rows.
  bool IsRowWise(const Node& node) const {
    constexpr int64_t kManyRows = (1 << 24) + 1;
    std::vector<bool> has_rows;
    has_rows.reserve(node.inputs.size() + node.outputs.size());
    for (const VarId input : node.inputs) has_rows.push_back(!common_[input]);
    for (const VarId var : node.outputs) has_rows.push_back(read_[var] || var == node.outputs[0]);

    Program alone{.specialised = true};
    Node twin{.op = node.op};
    const auto copy = [&](VarId var) {
      alone.vars.push_back(program_.vars[var]);
      return Count(alone.vars) - 1;
    };
    for (const VarId input : node.inputs) twin.inputs.push_back(copy(input));
    for (const VarId output : node.outputs) twin.outputs.push_back(copy(output));
    if (!SeparatesRows(alone, twin, has_rows) || !KeepsRowsInPlace(node)) return false;
    for (const VarId input : twin.inputs) {
      Shape& shape = alone.vars[input].shape;
      if (has_rows[input]) shape = ShapeWithRows(shape, kManyRows);
    }
    return InferTypes(alone, twin).ok() && SeparatesRows(alone, twin, has_rows);
  }

  // Returns whether each position has the same rows of all the node's vars, and would have the same
  // common ones whichever rows those were. A position's rows of several requests can then be
  // joined.
  bool KeepsRowsInPlace(const Node& node) const {
    const Distribution& first = program_.vars[node.outputs[0]].distribution;
    const auto rows = std::span(first.splits).first(first.splits.size() - 1);
    const MeshAxes over = AxesOfRows(first);
    const auto agrees = [&](VarId var) {
      const Distribution& placed = program_.vars[var].distribution;
      if (common_[var]) return ((placed.sharded() | placed.partial) & over) == 0;
      if (!read_[var] && over == 0) return true;
      return std::ranges::equal(rows, placed.splits | std::views::take(rows.size()));
    };
    return std::ranges::all_of(node.inputs, agrees) && std::ranges::all_of(node.outputs, agrees);
  }

  // Puts each node in the first stage that it can be in.
  void PlaceSharedNodes() {
    constexpr int kDeepestCommon = 64;  // `Import` follows common nodes by recursion.
    std::vector<int> depths(program_.vars.size());
    for (const Node& node : program_.nodes) {
      const Kind kind = node.op->info().kind;
      const auto is_common = [&](VarId var) { return common_[var]; };
      int depth = 0;
      for (const VarId input : node.inputs) depth = std::max(depth, depths[input] + 1);
      const bool common = kind != Kind::kIota && kind != Kind::kSize && depth <= kDeepestCommon &&
                          std::ranges::all_of(node.inputs, is_common);
      const bool worth_sharing =
          kind == Kind::kMatMul || kind == Kind::kQuantizedMatMul ||
          std::ranges::any_of(node.inputs, [&](VarId var) { return IsShared(homes_[var]); });
      // A view with a shape of its own would be row-wise for single tokens only.
      const bool shared = !common && worth_sharing && kind != Kind::kReshape &&
                          kind != Kind::kBroadcast && kind != Kind::kAppend && IsRowWise(node);
      int stage = 0;
      for (const VarId input : node.inputs) stage = std::max(stage, homes_[input]);
      if (IsShared(stage) != shared) ++stage;
      if (shared) last_ = std::max(last_, stage + 1);
      for (const VarId output : node.outputs) {
        common_[output] = common;
        depths[output] = depth;
        homes_[output] = stage;
      }
    }
  }

  // Moves each own node and input to the last stage that it can be in. Views and updated states
  // then stay with their readers, and need no copy.
  void PlaceOwnNodes() {
    std::vector<int> wanted(program_.vars.size(), last_);
    for (const Node& node : std::views::reverse(program_.nodes)) {
      int stage = homes_[node.outputs[0]];
      if (!IsShared(stage)) {
        stage = last_;
        for (const VarId output : node.outputs) stage = std::min(stage, wanted[output]);
        for (const VarId output : node.outputs) homes_[output] = stage;
      }
      for (const VarId input : node.inputs) {
        wanted[input] = std::min(wanted[input], stage - stage % 2);
      }
    }
    for (const VarId input : program_.inputs.vars) homes_[input] = wanted[input];
  }

  int AddValue(VarId var, Role role, int index = kNone) {
    stages_.values.push_back({{program_.vars[var]},
                              program_.vars[var].distribution,
                              role,
                              index,
                              homes_[var],
                              homes_[var]});
    return Count(stages_.values) - 1;
  }

  // Makes a value of each var that one stage hands to another. The joined ones are numbered by the
  // shared stages alone. Returns false if that would copy a state.
  bool FindValues() {
    std::vector<int> last_reads(program_.vars.size());
    for (int stage = 0; stage <= last_; ++stage) {
      for (const Node* node : nodes_[stage]) {
        for (const VarId input : node->inputs) last_reads[input] = stage;
      }
    }
    for (const Program::Output& output : program_.outputs) last_reads[output.var] = last_;
    const auto hand_on = [&](VarId var, Role role) {
      if (common_[var] || values_[var] != kNone || last_reads[var] <= homes_[var]) return;
      values_[var] = AddValue(var, role);
      stages_.values.back().last = last_reads[var];
      handed_.emplace(homes_[var], var);
    };
    for (int stage = 1; stage < last_; stage += 2) {
      for (const Node* node : nodes_[stage]) {
        for (const VarId input : node->inputs) hand_on(input, Role::kJoined);
        for (const VarId output : node->outputs) hand_on(output, Role::kJoined);
      }
    }
    stages_.joined = Count(stages_.values);
    for (const Node& node : program_.nodes) {
      for (const VarId output : node.outputs) hand_on(output, Role::kOwn);
      if (program_.WritesState(node) && values_[node.outputs[0]] != kNone) return false;
    }
    return true;
  }

  // Returns the stage's copy of a var that it reads. It computes a common var again for itself.
  VarId Import(VarId var, int number, Stage& stage) {
    if (const auto found = copies_.find(var); found != copies_.end()) return found->second;
    if (common_[var] && makers_[var] != nullptr) {
      Copy(*makers_[var], number, stage);
      return copies_.at(var);
    }
    const auto index_in = [&](const Program::Sources& sources) {
      return static_cast<int>(std::ranges::find(sources.vars, var) - sources.vars.begin());
    };
    const VarId copy = NewCopy(var, stage);
    if (common_[var]) {
      const int param = program_.ParamOf(var);
      // A param that other runs update must not be packed.
      if (std::ranges::count(program_.updates, param, &Program::Update::param) > 0) {
        stage.program.updates.push_back({Count(stage.params), copy});
      }
      stage.program.params.vars.push_back(copy);
      stage.params.push_back(param);
    } else if (program_.states.Has(var)) {
      stage.program.states.vars.push_back(copy);
      stage.states.push_back(AddValue(var, Role::kState, index_in(program_.states)));
    } else {
      const bool fed = program_.inputs.Has(var) && !IsShared(number);
      if (fed && !fed_.contains(var)) {
        fed_[var] = AddValue(var, Role::kInput, index_in(program_.inputs));
      }
      stage.program.inputs.vars.push_back(copy);
      stage.inputs.push_back(fed ? fed_[var] : values_[var]);
      absl::StrAppend(&stage.program.vars[copy].name, "#", copy);  // Ports go by their names.
    }
    return copy;
  }

  VarId NewCopy(VarId var, Stage& stage) {
    stage.program.vars.push_back(program_.vars[var]);
    stage.program.vars.back().name = program_.NameOf(var);
    return copies_[var] = Count(stage.program.vars) - 1;
  }

  void Copy(Node node, int number, Stage& stage) {
    for (VarId& input : node.inputs) input = Import(input, number, stage);
    for (VarId& output : node.outputs) output = NewCopy(output, stage);
    stage.program.nodes.push_back(std::move(node));
  }

  Stage Extract(int number) {
    Stage stage{{.applies_updates = false, .specialised = true}};
    stage.program.reproducible = program_.reproducible;
    copies_.clear();
    for (const Node* node : nodes_[number]) Copy(*node, number, stage);
    const auto add_output = [&](VarId var, int value) {
      const VarId copy = Import(var, number, stage);
      stage.program.outputs.push_back({absl::StrCat(program_.NameOf(var), "#", value), copy});
      stage.outputs.push_back(value);
    };
    for (auto [at, end] = handed_.equal_range(number); at != end; ++at) {
      add_output(at->second, values_[at->second]);
    }
    for (int i = 0; number == last_ && i < Count(program_.outputs); ++i) {
      add_output(program_.outputs[i].var, AddValue(program_.outputs[i].var, Role::kOutput, i));
    }
    if (IsShared(number)) SignPlacements();
    return stage;
  }

  // The bounds of the rows' pieces are left out, since they differ between requests.
  void SignPlacements() {
    std::map<VarId, std::string> texts;
    for (const auto& [var, copy] : copies_) {
      const Distribution& placed = program_.vars[var].distribution;
      if (placed.replicated()) continue;
      std::string& text = texts[copy] =
          absl::StrCat(placed.sharded(), " ", placed.partial, " ", placed.device.value_or(kNone));
      for (int axis = 0; const Split& split : placed.splits) {
        const bool is_last = ++axis == Count(placed.splits);
        if (split.over == 0 || !(common_[var] || (read_[var] && is_last))) continue;
        absl::StrAppend(&text, " ", axis, ":", split.over, ":", absl::StrJoin(split.bounds, ","));
      }
    }
    absl::StrAppend(&stages_.signature, absl::StrJoin(texts, ";", absl::PairFormatter("@")), "|");
  }

  void Sign() {
    std::string& text = stages_.signature;
    const auto add = [&](const std::vector<int>& numbers) {
      absl::StrAppend(&text, "(", absl::StrJoin(numbers, " "), ")");
    };
    for (const StageValue& value : std::span(stages_.values).first(stages_.joined)) {
      absl::StrAppend(&text, value.dtype, " ", value.shape.back());
      add({value.rank(), value.first, value.last});
    }
    for (const Stage& stage : stages_.shared) {
      const Program& program = stage.program;
      for (const auto* numbers : {&stage.params, &program.params.vars, &stage.inputs,
                                  &program.inputs.vars, &stage.outputs}) {
        add(*numbers);
      }
      add(program.Results());
      for (const Node& node : program.nodes) {
        absl::StrAppend(&text, node.op->info().name, FormatAttributes(*node.op));
        add(node.inputs);
      }
    }
  }

  const Program& program_;
  // These five are indexed by var.
  std::vector<bool> common_;  // Such a var does not depend on the request's data.
  std::vector<bool> read_;
  std::vector<const Node*> makers_;
  std::vector<int> homes_;  // This stage computes the var.
  std::vector<int> values_;

  int last_ = 0;
  std::vector<std::vector<const Node*>> nodes_;  // Indexed by stage.
  std::multimap<int, VarId> handed_;             // These are the vars that each stage hands on.
  std::map<VarId, int> fed_;       // These are the values by which own stages read the inputs.
  std::map<VarId, VarId> copies_;  // These are in the stage that is being made.
  Stages stages_;
};

}  // namespace

StageValue StageValue::WithRows(const Mesh& mesh, std::span<const int64_t> rows) const {
  Split split{AxesOfRows(distribution), {0}};
  for (int rank = 0; rank < mesh.SizeOf(split.over); ++rank) {
    const int position = mesh.Peer(split.over, distribution.device.value_or(0), rank);
    split.bounds.push_back(split.length() + rows[position]);
  }
  StageValue joined = *this;
  joined.shape = ShapeWithRows(shape, split.length());
  std::vector<Split>& splits = joined.distribution.splits;
  std::fill(splits.begin(), splits.end() - 1, Split::Whole(1));
  splits.end()[-2] = std::move(split);
  return joined;
}

std::optional<Stages> CutIntoStages(Program program) {
  // This adds up a partial output in the same order as its fetch would.
  for (Program::Output& output : program.outputs) {
    VarNode whole = program.vars[output.var];
    if (whole.distribution.partial == 0) continue;
    whole.distribution = Distribution::Pinned(whole.shape, 0);
    program.nodes.push_back({std::make_shared<Reshard>(), {output.var}, {Count(program.vars)}});
    output.var = Count(program.vars);
    program.vars.push_back(std::move(whole));
  }
  return Cutter(program).Cut();
}

absl::StatusOr<Program> WithRows(const Stage& stage, std::span<const StageValue> joined) {
  Program program = stage.program;
  std::vector<bool> has_rows(program.vars.size());
  for (int i = 0; const VarId input : program.inputs.vars) {
    const StageValue& value = joined[stage.inputs[i++]];
    program.vars[input].shape = value.shape;
    program.vars[input].distribution = value.distribution;
    has_rows[input] = true;
  }
  for (const Node& node : program.nodes) {
    const auto source = std::ranges::find_if(node.inputs, [&](VarId var) { return has_rows[var]; });
    if (source == node.inputs.end()) continue;
    ABSL_RETURN_IF_ERROR(InferTypes(program, node));
    const std::vector<Split>& rows = program.vars[*source].distribution.splits;
    for (const VarId output : node.outputs) {
      has_rows[output] = true;
      VarNode& var = program.vars[output];
      for (int axis = 0; axis < var.rank(); ++axis) {
        Split& split = var.distribution.splits[axis];
        if (axis < Count(rows) - 1 && var.shape[axis] == rows[axis].length()) split = rows[axis];
        if (var.shape[axis] != split.length()) split = Split::Whole(var.shape[axis]);
      }
    }
  }
  return program;
}

}  // namespace plait::internal
