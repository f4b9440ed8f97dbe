#include "plait/ops/onnx/import.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include <absl/strings/match.h>

#include "plait/graph/ir/program.h"
#include "plait/ops/onnx/initializers.h"
#include "plait/ops/onnx/param_roles.h"
#include "plait/ops/onnx/subgraphs.h"
#include "plait/ops/onnx/support.h"
#include "plait/ops/onnx/tensors.h"
#include "plait/ops/onnx/translate.h"
#include "plait/runtime/base/library.h"
#include "plait/runtime/io/file.h"
#include "plait/runtime/io/wrong_file_type.h"

namespace plait::internal::onnx {
namespace {

constexpr int64_t kFirstOpset = 11;
constexpr int64_t kLastOpset = 25;

class Importer {
 public:
  Importer(const Model& model, const std::string& path)
      : model_(model), scope_{model.opset, path} {}

  Graph Import() && {
    Obstacles& obstacles = scope_.obstacles;
    CheckOpset();
    const Initializers initializers(model_);
    for (const StoredValue& stored : model_.initializers) {
      if (!obstacles.Attempt(stored.name, "initializer", [&] { Store(stored, initializers); })) {
        scope_.missing[stored.name] = false;
      }
    }
    for (const ModelInput& input : model_.inputs) {
      if (scope_.values.contains(input.name) || scope_.missing.contains(input.name)) {
        graph_.program().optional_inputs.push_back(input.name);
      } else if (!obstacles.Attempt(input.name, "input", [&] { Declare(input); })) {
        scope_.missing[input.name] = true;
      }
    }
    CountReaders();
    obstacles.Attempt("", "", [&] {
      for (const ModelNode& node : model_.nodes) Translate(scope_, node);
      for (const std::string& name : model_.outputs) {
        obstacles.Attempt(name, "output", [&] { graph_.Output(name, scope_.Find(name).var()); });
      }
    });
    Must(obstacles.status());
    Program& program = graph_.program();
    Must(program.status);
    for (Node& node : program.nodes) node.where = {};
    DropUnused(program);
    ListPacked();
    AssignRoles(model_, program);
    return std::move(graph_);
  }

 private:
  // The attributes of another opset mean other things, so only its operators are judged.
  void CheckOpset() {
    if (model_.opset >= kFirstOpset && model_.opset <= kLastOpset) return;
    ForEachNode(model_, [&](const ModelNode& node) {
      if (RuleFor(node.op) == nullptr) scope_.obstacles.AddOperator(node.op);
    });
    scope_.obstacles.Add("", "",
                         BadInput("it has opset ", model_.opset, ", and Plait reads ", kFirstOpset,
                                  " to ", kLastOpset));
    Must(scope_.obstacles.status());
  }

  void CountReaders() {
    ForEachNode(model_, [&](const ModelNode& node) {
      for (const std::string& input : node.inputs) {
        scope_.readers[input] += node.op == "Shape" ? 0 : 1;
      }
      for (const ModelGraph& subgraph : node.subgraphs) {
        for (const std::string& output : subgraph.outputs) ++scope_.readers[output];
      }
    });
    for (const std::string& output : model_.outputs) ++scope_.readers[output];
  }

  void Store(const StoredValue& stored, const Initializers& initializers) {
    const std::optional<DType> widening = WideningOfCode(stored.type);
    const Tensor tensor =
        widening ? WidenedTensorOf(stored, *widening, scope_.path) : TensorOf(stored, scope_.path);
    const bool is_weight = initializers.IsWeight(stored.name, tensor);
    const Value value = Value::Stored(graph_, stored.name, tensor, is_weight);
    scope_.Define(stored.name, widening ? value.InFourBits() : value);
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
    const DType dtype = DTypeOfCode(input.type);
    if (!IsGraphType(dtype)) Refuse("its type (", dtype, ") is not supported");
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
    scope_.Define(input.name, Value::Input(graph_, input.name, dtype, shape));
  }

  const Model& model_;
  Scope scope_;
  Graph& graph_ = scope_.graph;
};

absl::StatusOr<Graph> Import(const ByteSource& source, const std::string& path) {
  Library parser("libplait-onnx.so", "PlaitParseOnnx3");
  const auto parse = parser.Find<decltype(PlaitParseOnnx3)>("PlaitParseOnnx3");
  ABSL_RETURN_IF_ERROR(Annotate("ONNX models need Plait's optional ONNX part", parser.status()));
  Model model;
  if (!parse(source, model)) return BadInput("this is not an ONNX model, or it is cut short");
  HoistConstants(model);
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
  ABSL_ASSIGN_OR_RETURN(Graph graph, Import(BytesFrom(file), path));
  graph.program().models[""] = std::filesystem::absolute(path);
  return graph;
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
