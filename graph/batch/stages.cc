#include "plait/graph/batch/stages.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/operator.h"

namespace plait::internal {
namespace {

using Role = StageValue::Role;

// Gives a var so many rows, all on its last axis but one.
void SetRows(VarNode& var, int64_t rows) {
  std::fill(var.shape.begin(), var.shape.end() - 1, 1);
  var.shape.end()[-2] = rows;
  var.distribution = Distribution::Replicated(var.shape);
}

absl::Status InferAgain(Program& program, const Node& node) {
  ABSL_RETURN_IF_ERROR(InferTypes(program, node));
  for (const VarId output : node.outputs) {
    program.vars[output].distribution = Distribution::Replicated(program.vars[output].shape);
  }
  return absl::OkStatus();
}

bool HaveSameRows(const Shape& a, const Shape& b) {
  return a.size() == b.size() && a.size() > 1 && ElementCount(a) > 0 &&
         std::equal(a.begin(), a.end() - 1, b.begin());
}

// Returns whether the node's rule lets it take each row by itself. `has_rows` says which of its
// inputs, and then of its outputs, have the rows.
bool SeparatesRows(const Program& program, const Node& node, const std::vector<bool>& has_rows) {
  std::vector<VarId> vars = node.inputs;
  vars.insert(vars.end(), node.outputs.begin(), node.outputs.end());
  const Shape& shape = program.vars[node.outputs[0]].shape;
  for (int i = 0; i < Count(vars); ++i) {
    if (has_rows[i] && !HaveSameRows(program.vars[vars[i]].shape, shape)) return false;
  }
  const AxisRule rule = RuleOf(program, node);
  const int inputs = Count(node.inputs);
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
    if (!SeparatesRows(program_, node, has_rows)) return false;

    Program joined{.specialised = true};
    Node twin{.op = node.op};
    for (const VarId input : node.inputs) {
      VarNode& var = joined.vars[twin.inputs.emplace_back(joined.NewVar())] = program_.vars[input];
      if (!common_[input]) SetRows(var, kManyRows);
    }
    while (twin.outputs.size() < node.outputs.size()) twin.outputs.push_back(joined.NewVar());
    return InferAgain(joined, twin).ok() && SeparatesRows(joined, twin, has_rows);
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
    stages_.values.push_back({{program_.vars[var]}, role, index, homes_[var], homes_[var]});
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
      stage.program.params.vars.push_back(copy);
      stage.params.push_back(program_.ParamOf(var));
    } else if (program_.states.Has(var)) {
      stage.program.states.vars.push_back(copy);
      stage.states.push_back(AddValue(var, Role::kState, index_in(program_.states)));
    } else {
      const bool fed = program_.inputs.Has(var) && !IsShared(number);
      stage.program.inputs.vars.push_back(copy);
      stage.inputs.push_back(fed ? AddValue(var, Role::kInput, index_in(program_.inputs))
                                 : values_[var]);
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
    Stage stage{{.specialised = true}};
    copies_.clear();
    for (const Node* node : nodes_[number]) Copy(*node, number, stage);
    const auto add_output = [&](VarId var, int value) {
      const VarId copy = Import(var, number, stage);
      stage.program.outputs.push_back({program_.NameOf(var), copy});
      stage.outputs.push_back(value);
    };
    for (auto [at, end] = handed_.equal_range(number); at != end; ++at) {
      add_output(at->second, values_[at->second]);
    }
    for (int i = 0; number == last_ && i < Count(program_.outputs); ++i) {
      add_output(program_.outputs[i].var, AddValue(program_.outputs[i].var, Role::kOutput, i));
    }
    return stage;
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
  std::map<VarId, VarId> copies_;                // These are in the stage that is being made.
  Stages stages_;
};

}  // namespace

std::optional<Stages> CutIntoStages(const Program& program) {
  const auto replicated = [](const VarNode& var) { return var.distribution.replicated(); };
  if (!std::ranges::all_of(program.vars, replicated)) return std::nullopt;
  return Cutter(program).Cut();
}

absl::StatusOr<Program> WithRows(const Stage& stage, std::span<const int64_t> rows) {
  Program program = stage.program;
  for (int i = 0; const VarId input : program.inputs.vars) {
    SetRows(program.vars[input], rows[stage.inputs[i++]]);
  }
  for (const Node& node : program.nodes) ABSL_RETURN_IF_ERROR(InferAgain(program, node));
  return program;
}

}  // namespace plait::internal
