#include "plait/ops/onnx/import.h"

#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/program.h"
#include "plait/ops/onnx/initializers.h"
#include "plait/ops/onnx/rules.h"
#include "plait/runtime/base/library.h"
#include "plait/runtime/io/file.h"
#include "plait/runtime/io/wrong_file_type.h"

namespace plait::internal::onnx {
namespace {

constexpr int64_t kFirstOpset = 11;
constexpr int64_t kLastOpset = 25;

const Rules& AllRules() {
  static const Rules kAll = [] {
    Rules all;
    for (const auto some : {MathRules, ShapeRules, IndexRules, LayerRules, ConvRules,
                            AttentionRules, QuantizeRules}) {
      all.merge(some());
    }
    return all;
  }();
  return kAll;
}

// Runs `body`, and adds the place to any refusal.
template <class Body>
void At(const std::string& name, std::string_view kind, const Body& body) {
  const auto where = [&] { return absl::StrCat(name, " (", kind, ")"); };
  try {
    body();
  } catch (const Refusal& refusal) {
    throw Refusal(Annotate(where(), refusal.status));
  } catch (const std::logic_error&) {
    Refuse(where(), ": its inputs and attributes do not fit together");
  }
}

class Importer {
 public:
  Importer(const Model& model, const std::string& path)
      : model_(model), scope_{model.opset, path} {}

  Graph Import() && {
    CheckSupport();
    const Initializers initializers(model_);
    for (const StoredValue& stored : model_.initializers) {
      At(stored.name, "initializer", [&] { Store(stored, initializers); });
    }
    for (const ModelInput& input : model_.inputs) {
      if (scope_.values.contains(input.name)) {
        graph_.program().optional_inputs.push_back(input.name);
      } else {
        At(input.name, "input", [&] { Declare(input); });
      }
    }
    for (const ModelNode& node : model_.nodes) {
      for (const std::string& input : node.inputs) {
        scope_.readers[input] += node.op == "Shape" ? 0 : 1;
      }
    }
    for (const std::string& output : model_.outputs) ++scope_.readers[output];
    for (const ModelNode& node : model_.nodes) {
      At(node.outputs.empty() ? "a node" : node.outputs[0], node.op, [&] { Translate(node); });
    }
    for (const std::string& name : model_.outputs) {
      At(name, "output", [&] { graph_.Output(name, scope_.Find(name).var()); });
    }
    Program& program = graph_.program();
    Must(program.status);
    for (Node& node : program.nodes) node.where = {};
    DropUnused(program);
    ListPacked();
    return std::move(graph_);
  }

 private:
  void CheckSupport() const {
    std::set<std::string_view> missing;
    for (const ModelNode& node : model_.nodes) {
      if (!AllRules().contains(node.op)) missing.insert(node.op);
    }
    if (!missing.empty()) {
      Refuse("these operators are not supported: ", absl::StrJoin(missing, ", "));
    }
    if (model_.opset < kFirstOpset || model_.opset > kLastOpset) {
      Refuse("it has opset ", model_.opset, ", and Plait reads ", kFirstOpset, " to ", kLastOpset);
    }
  }

  void Store(const StoredValue& stored, const Initializers& initializers) {
    const std::optional<DType> widening = WideningOfCode(stored.type);
    const Tensor tensor =
        widening ? WidenedTensorOf(stored, *widening, scope_.path) : TensorOf(stored, scope_.path);
    const bool is_weight = initializers.IsWeight(stored.name, tensor);
    const Value value = Value::Stored(graph_, stored.name, tensor, is_weight);
    Define(stored.name, widening ? value.InFourBits() : value);
    if (!is_weight && tensor.size() <= kLongestConstant) {
      graph_.program().folded[stored.name] = tensor;
    }
  }

  // A weights file cannot replace an initializer that was packed. It is listed as a constant that
  // has no elements, so that a file which tries is refused.
  void ListPacked() {
    for (const Declaration& param : graph_.params()) scope_.packings.erase(param.name);
    for (const auto& [name, count] : scope_.packings) graph_.program().folded.try_emplace(name);
  }

  void Declare(const ModelInput& input) {
    const DType dtype = Must(ParseDType(Name(DTypeOfCode(input.type))));
    if (!input.shape) Refuse("its rank is not given");
    DimExprs shape;
    for (const ModelInput::Axis& axis : *input.shape) {
      const auto* number = std::get_if<int64_t>(&axis);
      const auto* name = std::get_if<std::string>(&axis);
      shape.push_back(number != nullptr
                          ? *number
                          : DimExpr::Named(name != nullptr
                                               ? *name
                                               : absl::StrCat(input.name, "_", shape.size())));
    }
    Define(input.name, Value::Input(graph_, input.name, dtype, shape));
  }

  void Translate(const ModelNode& node) {
    if (node.outputs.empty()) Refuse("it has no output");
    NodeContext step(scope_, node);
    Program& program = graph_.program();
    const int first_node = Count(program.nodes);
    const int first_var = Count(program.vars);
    Values results = AllRules().at(node.op)(step);
    if (node.op == "Split") SeparateProjections(node, results);
    for (const auto& [name, value] : node.attributes) {
      if (!step.asked.contains(name)) {
        Refuse("attribute ", name, " is not supported in opset ", model_.opset);
      }
    }

    for (const Node& added : std::span(program.nodes).subspan(first_node)) {
      program.vars[added.outputs[0]].name =
          absl::StrCat(node.outputs[0], "/", added.op->info().name);
    }
    for (int i = 0; i < Count(node.outputs); ++i) {
      if (!step.wants(i)) continue;
      if (i >= Count(results)) Refuse("output ", i, " is not supported");
      const Value result = results[i].Rounded();
      if (!result.elements() && !result.tensor() && result.has_graph_type() &&
          result.var().id() >= first_var) {
        result.var().Named(node.outputs[i]);
      }
      Define(node.outputs[i], result);
      scope_.makers[node.outputs[i]] = &node;
    }
  }

  // Returns the node that makes a value, if it is of this kind and the value has one reader.
  const ModelNode* SoleUseOf(const std::string& name, std::string_view op) {
    const auto maker = scope_.makers.find(name);
    return maker != scope_.makers.end() && maker->second->op == op && scope_.readers[name] == 1
               ? maker->second
               : nullptr;
  }

  // GPT-2 makes its queries, keys and values with one matrix, and splits the product. No shard of
  // that matrix has whole heads of all three, so it becomes [inputs, 3, outputs].
  void SeparateProjections(const ModelNode& split, Values& parts) {
    const ModelNode* reshape = SoleUseOf(split.inputs[0], "Reshape");
    const ModelNode* gemm = reshape == nullptr ? nullptr : SoleUseOf(reshape->inputs[0], "Gemm");
    if (gemm == nullptr || gemm->inputs.size() != 3) return;
    NodeContext step(scope_, *gemm);
    const auto is_own_weight = [&](const std::string& name, int rank) {
      // An optional input is fed in the shape that the model declares.
      return std::ranges::count(graph_.optional_inputs(), name) == 0 && scope_.readers[name] == 1 &&
             !scope_.makers.contains(name) && !name.empty() && scope_.Find(name).is_weight() &&
             scope_.Find(name).rank() == rank;
    };
    if (!is_own_weight(gemm->inputs[1], 2) || !is_own_weight(gemm->inputs[2], 1) ||
        step.Flag("transA") || step.Flag("transB") || step.Float("alpha", 1) != 1 ||
        step.Float("beta", 1) != 1) {
      return;
    }
    const Value& weights = scope_.Find(gemm->inputs[1]);
    const Value& biases = scope_.Find(gemm->inputs[2]);
    const int64_t count = Count(parts);
    const int64_t depth = weights.size(0).dim().size;
    const int64_t width = weights.size(1).dim().size / count;
    const auto is_share = [&](const Value& part) { return part.size(-1) == width; };
    if (count < 2 || !std::ranges::all_of(parts, is_share) || biases.size(0) != count * width ||
        weights.size(1) != count * width ||
        scope_.Find(split.inputs[0]).size(-1) != count * width) {
      return;
    }
    const Value matrices = weights.Redeclared({depth, count, width});
    const Value rows = biases.Redeclared({count, width});
    for (int64_t i = 0; i < count; ++i) {
      const Value matrix = Reshaped(Sliced(matrices, 1, i, i + 1), {depth, width});
      parts[i] =
          Reshaped(Multiplied(scope_.Find(gemm->inputs[0]), matrix) + Sliced(rows, 0, i, i + 1),
                   parts[i].shape());
    }
  }

  void Define(const std::string& name, const Value& value) {
    if (!scope_.values.emplace(name, value).second) Refuse("\"", name, "\" is defined twice");
  }

  const Model& model_;
  Scope scope_;
  Graph& graph_ = scope_.graph;
};

absl::StatusOr<Graph> Import(const ByteSource& source, const std::string& path) {
  Library parser("libplait-onnx.so", "PlaitParseOnnx1");
  const auto parse = parser.Find<decltype(PlaitParseOnnx1)>("PlaitParseOnnx1");
  ABSL_RETURN_IF_ERROR(Annotate("ONNX models need Plait's optional ONNX part", parser.status()));
  Model model;
  if (!parse(source, model)) return BadInput("this is not an ONNX model, or it is cut short");
  try {
    return Importer(model, path).Import();
  } catch (const Refusal& refusal) {
    return refusal.status;
  }
}

}  // namespace

bool IsModelFile(const std::string& path) {
  if (absl::EndsWithIgnoreCase(path, ".onnx")) return true;
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) return false;
  const absl::StatusOr<std::shared_ptr<const InputFile>> file = InputFile::Open(path);
  return file.ok() && IsModel((*file)->ReadText(0, 1).value_or(""));
}

absl::StatusOr<Graph> ReadModel(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file, InputFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const std::string start,
                        file->ReadText(0, std::min(file->size(), kTellingBytes)));
  ABSL_RETURN_IF_ERROR(DiagnoseWrongFileType(start));
  int64_t at = 0;
  const auto read = [&](void* buffer, int most) {
    const int64_t bytes = std::min<int64_t>(most, file->size() - at);
    return file->Read(std::exchange(at, at + bytes), bytes, buffer).ok() ? static_cast<int>(bytes)
                                                                         : -1;
  };
  return Import(read, path);
}

absl::StatusOr<Graph> ParseModel(std::string_view bytes) {
  const auto read = [&](void* buffer, int most) {
    const size_t count = bytes.copy(static_cast<char*>(buffer), most);
    bytes.remove_prefix(count);
    return static_cast<int>(count);
  };
  return Import(read, "");
}

}  // namespace plait::internal::onnx
