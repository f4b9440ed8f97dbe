#include <filesystem>
#include <unordered_set>
#include <utility>

#include <nlohmann/json.hpp>

#include "plait/graph/file/graph_file.h"
#include "plait/graph/ir/attribute_json.h"
#include "plait/graph/ir/core_operators.h"
#include "plait/graph/passes/passes.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {
namespace {

using JsonList = OrderedJson::array_t;
// Where there may be many members, `emplace_back` avoids a search for each key.
using JsonObject = OrderedJson::object_t;

class Writer {
 public:
  Writer(const Program& program, const Registry& registry)
      : program_(program), registry_(registry), names_(program.vars.size()) {
    // Declared vars keep their names. Other vars keep theirs unless they are taken.
    for (const Program::Sources* sources : program.AllSources()) {
      for (const VarId var : sources->vars) Claim(var, program.vars[var].name);
    }
    for (VarId var = 0; var < Count(program.vars); ++var) {
      if (names_[var].empty()) Claim(var, program.vars[var].name);
    }
  }

  absl::StatusOr<std::string> Write(const std::string& path) && {
    JsonList mesh;
    for (const auto& [name, size] : program_.mesh) mesh.push_back({{"name", name}, {"size", size}});
    JsonObject dims;
    for (const auto& [name, max] : program_.max_sizes) {
      dims.emplace_back(name, OrderedJson{{"max", max}});
    }
    JsonObject folded;
    for (const auto& [name, value] : program_.folded) folded.emplace_back(name, ToJson(value));
    JsonList models;
    for (const auto& [name, origin] : program_.models) {
      OrderedJson& model = models.emplace_back(OrderedJson::object());
      if (!name.empty()) model["name"] = name;
      if (!origin.empty()) model["file"] = RelativeTo(path, origin);
    }
    JsonList nodes;
    for (const Node& node : program_.nodes) {
      ABSL_ASSIGN_OR_RETURN(nodes.emplace_back(), WriteNode(node));
    }
    JsonList outputs;
    for (const auto& [name, var] : program_.outputs) {
      outputs.push_back(name == names_[var] ? OrderedJson(name)
                                            : OrderedJson{{"name", name}, {"var", names_[var]}});
    }
    JsonObject updates;
    for (const auto& [param, var] : program_.updates) {
      updates.emplace_back(program_.params.declared[param].name, names_[var]);
    }
    JsonList spans;
    for (const auto& [from, to] : program_.recomputed) {
      spans.push_back({{"from", Names(from)}, {"to", Names(to)}});
    }

    JsonObject file;
    file.reserve(14);  // Growing would copy every member.
    file["plait"] = kFormatVersion;
    if (!mesh.empty()) file["mesh"] = std::move(mesh);
    if (!dims.empty()) file["dims"] = std::move(dims);
    if (!program_.weights.empty()) file["weights"] = RelativeTo(path, program_.weights);
    if (!models.empty()) file["models"] = std::move(models);
    file["inputs"] = WriteSources(program_.inputs.declared);
    if (!program_.params.vars.empty()) file["params"] = WriteSources(Params());
    if (!program_.states.vars.empty()) file["states"] = WriteSources(program_.states.declared);
    if (!program_.optional_inputs.empty()) file["optional_inputs"] = program_.optional_inputs;
    if (!folded.empty()) file["folded"] = std::move(folded);
    file["nodes"] = std::move(nodes);
    file["outputs"] = std::move(outputs);
    if (!updates.empty()) file["updates"] = std::move(updates);
    if (!spans.empty()) file["recompute"] = std::move(spans);
    return FormatJsonDocument(std::move(file));
  }

 private:
  static std::string RelativeTo(const std::string& path, const std::string& file) {
    const auto whole = [](const std::string& p) {
      return std::filesystem::absolute(p).lexically_normal();
    };
    return whole(file).lexically_proximate(whole(Beside(path, ".")));
  }

  void Claim(VarId var, const std::string& name) {
    if (!name.empty() && taken_.insert(name).second) names_[var] = name;
  }

  // In a file, a value wins over the weights that the file names. So this leaves out the values
  // that the weights have overridden.
  std::vector<Declaration> Params() const {
    std::vector<Declaration> params = program_.params.declared;
    if (program_.weights.empty() || program_.overridden_params == 0) return params;
    const absl::StatusOr<TensorFile> weights = TensorFile::Open(program_.weights);
    for (Declaration& param : std::span(params).first(program_.overridden_params)) {
      if (weights.ok() && weights->Has(param.key)) param.value.reset();
    }
    return params;
  }

  static JsonList WriteSources(const std::vector<Declaration>& sources) {
    JsonList list;
    for (const Declaration& source : sources) {
      OrderedJson json = {
          {"name", source.name}, {"dtype", Name(source.dtype)}, {"shape", ToJson(source.shape)}};
      if (source.placement != Placement()) {
        json[source.placement.device ? "device" : "placement"] = ToJson(source.placement);
      }
      if (!source.key.empty() && source.key != source.name) json["key"] = source.key;
      if (!source.alias.empty()) json["alias"] = source.alias;
      if (source.buffer) json["buffer"] = true;
      if (source.value) json["value"] = ToJson(*source.value);
      list.push_back(std::move(json));
    }
    return list;
  }

  JsonList Names(std::span<const VarId> vars) const {
    JsonList names;
    for (const VarId var : vars) names.emplace_back(names_[var]);
    return names;
  }

  absl::StatusOr<OrderedJson> WriteNode(const Node& node) {
    const OperatorInfo info = node.op->info();
    const auto out = std::span(node.outputs).first(node.outputs.size() - info.saved_outputs);
    for (const VarId var : out) {
      const std::string& given = program_.vars[var].name;
      while (names_[var].empty()) {
        Claim(var, absl::StrCat(given.empty() ? info.name : given, "_", ++serial_));
      }
    }
    OrderedJson json = {{"op", info.name}};
    const auto list = [&](const char* key, std::span<const VarId> vars) {
      if (!vars.empty()) json[key] = Names(vars);
    };
    if (const Grad* grad = AsGrad(node)) {
      list("of", grad->of(node));
      list("wrt", grad->wrt(node));
      list("seed", grad->seeds(node));
    } else {
      list("in", node.inputs);
    }
    list("out", out);

    ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Operator> plain, registry_.Make(info.name));
    const Attributes defaults = plain->attributes();
    const Attributes attributes = AttributesOf(*node.op);
    for (size_t i = 0; i < attributes.size(); ++i) {
      // Comparing the text tells -0.0 from 0.0.
      const bool optional = attributes[i].presence == Attribute::kOptional;
      if (optional && Format(attributes[i]) == Format(defaults[i])) continue;
      json[attributes[i].name] = ToJson(attributes[i]);
    }
    return json;
  }

  const Program& program_;
  const Registry& registry_;
  std::vector<std::string> names_;  // Each var has a name of its own.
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
