#include <filesystem>
#include <unordered_set>

#include <absl/strings/str_join.h>

#include "plait/graph/file/graph_file.h"
#include "plait/graph/ir/core_operators.h"
#include "plait/graph/passes/passes.h"
#include "plait/runtime/io/json.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {
namespace {

using Lines = std::vector<std::string>;

class Writer {
 public:
  Writer(const Program& program, const Registry& registry)
      : program_(program), registry_(registry), names_(program.vars.size()) {
    // Inputs and params keep their names, then other vars theirs where they are free.
    for (const Program::Sources* sources : {&program.inputs, &program.params}) {
      for (const VarId var : sources->vars) Claim(var, program.vars[var].name);
    }
    for (VarId var = 0; var < Count(program.vars); ++var) {
      if (names_[var].empty()) Claim(var, program.vars[var].name);
    }
  }

  absl::StatusOr<std::string> Write(const std::string& path) && {
    Lines mesh;
    for (const auto& [name, size] : program_.mesh) {
      mesh.push_back(absl::StrCat(R"({"name": )", JsonString(name), R"(, "size": )", size, "}"));
    }
    Lines dims;
    for (const auto& [name, max] : program_.max_sizes) {
      dims.push_back(absl::StrCat(JsonString(name), R"(: {"max": )", max, "}"));
    }
    Lines nodes;
    for (const Node& node : program_.nodes) {
      ABSL_ASSIGN_OR_RETURN(nodes.emplace_back(), WriteNode(node));
    }
    Lines outputs;
    for (const auto& [name, var] : program_.outputs) {
      outputs.push_back(name == names_[var]
                            ? JsonString(name)
                            : absl::StrCat(R"({"name": )", JsonString(name), R"(, "var": )",
                                           JsonString(names_[var]), "}"));
    }

    Lines file = {absl::StrCat(R"("plait": )", kFormatVersion)};
    if (!mesh.empty()) file.push_back(absl::StrCat(R"("mesh": [)", absl::StrJoin(mesh, ", "), "]"));
    if (!dims.empty()) file.push_back(absl::StrCat(R"("dims": {)", absl::StrJoin(dims, ", "), "}"));
    if (!program_.weights.empty()) file.push_back(R"("weights": )" + JsonString(WeightsFrom(path)));
    file.push_back(Block("inputs", WriteSources(program_.inputs.declared)));
    if (!program_.params.vars.empty()) {
      file.push_back(Block("params", WriteSources(Params())));
    }
    Lines optional;
    for (const std::string& name : program_.optional_inputs) optional.push_back(JsonString(name));
    if (!optional.empty()) file.push_back(Block("optional_inputs", optional));
    file.push_back(Block("nodes", nodes));
    file.push_back(absl::StrCat(R"("outputs": [)", absl::StrJoin(outputs, ", "), "]"));
    WriteTraining(file);
    return absl::StrCat("{\n  ", absl::StrJoin(file, ",\n  "), "\n}\n");
  }

 private:
  static std::string Block(std::string_view key, const Lines& lines) {
    if (lines.empty()) return absl::StrCat("\"", key, "\": []");
    return absl::StrCat("\"", key, "\": [\n    ", absl::StrJoin(lines, ",\n    "), "\n  ]");
  }

  void WriteTraining(Lines& file) const {
    Lines updates;
    for (const auto& [param, var] : program_.updates) {
      updates.push_back(absl::StrCat(JsonString(program_.params.declared[param].name), ": ",
                                     JsonString(names_[var])));
    }
    if (!updates.empty()) {
      file.push_back(
          absl::StrCat("\"updates\": {\n    ", absl::StrJoin(updates, ",\n    "), "\n  }"));
    }
    Lines spans;
    for (const auto& [from, to] : program_.recomputed) {
      spans.push_back(absl::StrCat("{", List("from", from).substr(2), List("to", to), "}"));
    }
    if (!spans.empty()) file.push_back(Block("recompute", spans));
  }

  std::string WeightsFrom(const std::string& path) const {
    const auto whole = [](const std::string& p) {
      return std::filesystem::absolute(p).lexically_normal();
    };
    return whole(program_.weights).lexically_proximate(whole(Beside(path, ".")));
  }

  bool Claim(VarId var, const std::string& name) {
    if (name.empty() || !taken_.insert(name).second) return false;
    names_[var] = name;
    return true;
  }

  // In a file, a value comes before the weights that the file names. So those that the weights
  // have overridden are left out.
  std::vector<Declaration> Params() const {
    std::vector<Declaration> params = program_.params.declared;
    if (program_.weights.empty() || program_.overridden_params == 0) return params;
    const absl::StatusOr<TensorFile> weights = TensorFile::Open(program_.weights);
    for (Declaration& param : std::span(params).first(program_.overridden_params)) {
      if (weights.ok() && weights->Has(param.key)) param.value.reset();
    }
    return params;
  }

  static Lines WriteSources(const std::vector<Declaration>& sources) {
    Lines lines;
    for (const Declaration& source : sources) {
      std::string line = absl::StrCat(R"({"name": )", JsonString(source.name), R"(, "dtype": ")",
                                      source.dtype, R"(", "shape": )", Format(source.shape));
      if (source.placement != Placement()) {
        absl::StrAppend(&line, source.placement.device ? R"(, "device": )" : R"(, "placement": )",
                        Format(source.placement));
      }
      if (!source.key.empty() && source.key != source.name) {
        line += R"(, "key": )" + JsonString(source.key);
      }
      if (source.value) line += R"(, "value": )" + Format(*source.value);
      lines.push_back(line + "}");
    }
    return lines;
  }

  std::string List(std::string_view key, std::span<const VarId> vars) const {
    if (vars.empty()) return "";
    const auto append = [&](std::string* out, VarId var) { *out += JsonString(names_[var]); };
    return absl::StrCat(", \"", key, "\": [", absl::StrJoin(vars, ", ", append), "]");
  }

  absl::StatusOr<std::string> WriteNode(const Node& node) {
    const OperatorInfo info = node.op->info();
    const auto out = std::span(node.outputs).first(node.outputs.size() - info.saved_outputs);
    for (const VarId var : out) {
      const std::string& given = program_.vars[var].name;
      while (names_[var].empty()) {
        Claim(var, absl::StrCat(given.empty() ? info.name : given, "_", ++serial_));
      }
    }
    std::string line = absl::StrCat(R"({"op": ")", info.name, "\"");
    if (const auto* grad = dynamic_cast<const Grad*>(node.op.get())) {
      line += List("of", grad->of(node)) + List("wrt", grad->wrt(node)) +
              List("seed", grad->seeds(node));
    } else {
      line += List("in", node.inputs);
    }
    line += List("out", out);

    ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Operator> plain, registry_.Make(info.name));
    const Attributes defaults = plain->attributes();
    const Attributes attributes = AttributesOf(*node.op);
    for (size_t i = 0; i < attributes.size(); ++i) {
      const std::string value = Format(attributes[i]);
      if (attributes[i].presence == Attribute::kOptional && value == Format(defaults[i])) continue;
      absl::StrAppend(&line, ", \"", attributes[i].name, "\": ", value);
    }
    return line + "}";
  }

  const Program& program_;
  const Registry& registry_;
  std::vector<std::string> names_;  // By var, and all different.
  std::unordered_set<std::string> taken_;
  int serial_ = 0;
};

}  // namespace

absl::StatusOr<std::string> FormatGraphFile(const Graph& graph, const std::string& path,
                                            const Registry& registry) {
  ABSL_RETURN_IF_ERROR(CheckDeclarations(graph.program()));
  return Writer(graph.program(), registry).Write(path);
}

}  // namespace plait::internal
