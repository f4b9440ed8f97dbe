#include <filesystem>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "plait/graph/file/fields.h"
#include "plait/graph/file/graph_file.h"
#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/models.h"
#include "plait/graph/ir/param_patterns.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

constexpr Attribute::Presence kRequired = Attribute::kRequired;
constexpr ListLimit kNodeLimit = {"nodes", Program::kMaxNodes};

class Reader {
 public:
  Reader(Graph& graph, std::string path, const ReadContext& context)
      : path_(std::move(path)), context_(context), graph_(graph) {
    for (VarId id = 0; id < Count(graph.program().vars); ++id) {
      const Var var(&graph.program(), id);
      if (!var.name().empty()) vars_[var.name()] = var;
    }
  }

  // `essentials` says whether the text must have the keys that every whole file has.
  absl::Status Read(const Json& json, Attribute::Presence essentials) && {
    Fields file(json);
    int64_t version = kFormatVersion;
    file.Read({"plait", &version, essentials});
    if (!file.status().ok()) return Annotate("this is not a Plait graph file", file.status());
    if (version != kFormatVersion) {
      return BadInput("it has format version ", version, ", and this Plait reads ", kFormatVersion);
    }
    std::string weights;
    file.Read("weights", weights);
    const std::span<const Json> mesh = file.List("mesh");
    const Json* dims = file.Find("dims");
    const std::span<const Json> inputs = file.List("inputs");
    const std::span<const Json> params = file.List("params");
    const std::span<const Json> states = file.List("states");
    for (std::string& name : file.Names("optional_inputs")) {
      graph_.program().optional_inputs.push_back(std::move(name));
    }
    const Json* folded = file.Find("folded");
    const std::span<const Json> models = file.List("models");
    const std::span<const Json> nodes = file.List("nodes");
    const std::span<const Json> outputs = file.List("outputs", essentials);
    const Json* updates = file.Find("updates");
    const std::span<const Json> spans = file.List("recompute");
    ABSL_RETURN_IF_ERROR(file.Finish());

    if (!weights.empty()) graph_.SetWeights(Beside(path_, weights));
    if (dims != nullptr) ABSL_RETURN_IF_ERROR(Annotate("dims", ReadDims(*dims)));
    if (folded != nullptr) ABSL_RETURN_IF_ERROR(Annotate("folded", ReadFolded(*folded)));
    ABSL_RETURN_IF_ERROR(ReadEach("mesh", mesh, &Reader::ReadMeshAxis));
    ABSL_RETURN_IF_ERROR(ReadEach("models", models, &Reader::ReadOrigin));
    ABSL_RETURN_IF_ERROR(ReadEach("inputs", inputs, &Reader::ReadInput));
    ABSL_RETURN_IF_ERROR(ReadEach("params", params, &Reader::ReadParam));
    ABSL_RETURN_IF_ERROR(ReadEach("states", states, &Reader::ReadState));
    ABSL_RETURN_IF_ERROR(ReadEach("nodes", nodes, &Reader::ReadNode));
    ABSL_RETURN_IF_ERROR(ReadEach("outputs", outputs, &Reader::ReadOutput));
    if (updates != nullptr) ABSL_RETURN_IF_ERROR(Annotate("updates", ReadUpdates(*updates)));
    return ReadEach("recompute", spans, &Reader::ReadSpan);
  }

 private:
  // An error names an entry by its index, until the entry has been found to have a name.
  absl::Status ReadEach(std::string_view list, std::span<const Json> entries,
                        absl::Status (Reader::*read)(const Json&)) {
    for (const Json& entry : entries) {
      name_.clear();
      const absl::Status status = (this->*read)(entry);
      if (status.ok()) continue;
      return Annotate(name_.empty() ? absl::StrCat(list, "[", &entry - entries.data(), "]")
                                    : absl::StrCat(name_, " (", kind_, ")"),
                      status);
    }
    return absl::OkStatus();
  }

  absl::Status ReadDims(const Json& dims) {
    if (!dims.is_object()) return Fields(dims).status();
    for (const auto& [name, bounds] : dims.get_ref<const Json::object_t&>()) {
      if (IsRemark(name) && !bounds.contains("max")) continue;
      Fields fields(bounds);
      int64_t max = 0;
      fields.Read({"max", &max});
      ABSL_RETURN_IF_ERROR(Annotate(name, fields.Finish()));
      if (bounds.contains("max")) graph_.SetMaxSize(name, max);
    }
    return absl::OkStatus();
  }

  absl::Status ReadFolded(const Json& folded) {
    Fields fields(folded);
    if (!folded.is_object()) return fields.status();
    for (const auto& [name, value] : folded.get_ref<const Json::object_t&>()) {
      if (!IsRemark(name)) fields.Read({name, &graph_.program().folded[name]});
    }
    return fields.status();
  }

  absl::Status ReadMeshAxis(const Json& json) {
    Fields fields(json);
    MeshAxis& axis = graph_.program().mesh.emplace_back();
    fields.Read("name", axis.name, kRequired);
    fields.Read({"size", &axis.size, kRequired});
    return fields.Finish();
  }

  absl::Status ReadOrigin(const Json& json) {
    Fields fields(json);
    std::string name;
    std::string file;
    fields.Read("name", name);
    fields.Read("file", file);
    graph_.program().models[name] =
        file.empty() ? file : std::filesystem::absolute(Beside(path_, file)).string();
    return fields.Finish();
  }

  // Reads the keys that all declarations share, except the shape.
  Declaration ReadDeclaration(Fields& fields, std::string_view kind) {
    kind_ = kind;
    Declaration declared{};
    fields.Read("name", name_, kRequired);
    fields.Read({"dtype", &declared.dtype, kRequired});
    fields.Read({"placement", &declared.placement});
    fields.Read({"device", &declared.placement.device});
    return declared;
  }

  absl::Status ReadInput(const Json& json) { return ReadInto(graph_.program().inputs, json); }
  absl::Status ReadState(const Json& json) { return ReadInto(graph_.program().states, json); }

  absl::Status ReadInto(Program::Sources& sources, const Json& json) {
    Program& program = graph_.program();
    Fields fields(json);
    Declaration declared = ReadDeclaration(fields, program.RoleOf(sources));
    fields.Read({"shape", &declared.shape, kRequired});
    ABSL_RETURN_IF_ERROR(fields.Finish());
    declared.name = name_;
    return Define(name_, {&program, program.Declare(sources, std::move(declared))});
  }

  absl::Status ReadParam(const Json& json) {
    Fields fields(json);
    Declaration param = ReadDeclaration(fields, "param");
    Shape shape;
    Tensor value;
    ParamOptions options{.placement = std::move(param.placement)};
    fields.Read({"shape", &shape, kRequired});
    fields.Read("key", options.key);
    fields.Read({"value", &value});
    fields.Read("alias", param.alias);
    fields.Read({"buffer", &param.buffer});
    ABSL_RETURN_IF_ERROR(fields.Finish());
    if (json.contains("value")) options.value = std::move(value);
    const Var var = graph_.Param(name_, param.dtype, shape, std::move(options));
    Declaration& declared = graph_.program().params.declared.back();
    declared.alias = std::move(param.alias);
    declared.buffer = param.buffer;
    return Define(name_, var);
  }

  absl::Status ReadNode(const Json& json) {
    Fields fields(json);
    const std::vector<std::string> out = fields.Names("out", kRequired);
    if (!out.empty()) name_ = out[0];
    kind_ = "node";
    fields.Read("op", kind_, kRequired);
    if (!json.contains("op") || !json["op"].is_string()) return fields.status();
    if (kind_ == "model") return ReadModel(fields, out);
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Operator> op, context_.registry.Make(kind_));

    std::vector<std::string> in;
    if (dynamic_cast<Grad*>(op.get()) != nullptr) {
      in = fields.Names("of", kRequired);
      const std::vector<std::string> wrt = fields.Names("wrt", kRequired);
      const std::vector<std::string> seeds = fields.Names("seed");
      op = std::make_shared<Grad>(Count(in), Count(wrt));
      in.insert(in.end(), wrt.begin(), wrt.end());
      in.insert(in.end(), seeds.begin(), seeds.end());
    } else {
      in = fields.Names("in");
    }
    std::vector<std::string> patterns;
    if (op->info().kind == Kind::kOptimiser) patterns = fields.Names("params");
    for (const Attribute& attribute : op->attributes()) fields.Read(attribute);
    ABSL_RETURN_IF_ERROR(fields.Finish());
    if (!patterns.empty() && !in.empty()) ABSL_RETURN_IF_ERROR(AddMatches(patterns, in));
    ABSL_RETURN_IF_ERROR(op->info().CheckInputCount(Count(in)));
    if (const int count = op->info().OutputCount(Count(in)); count != Count(out)) {
      return BadInput("it has ", count, count == 1 ? " output" : " outputs", " but \"out\" names ",
                      out.size());
    }

    ABSL_ASSIGN_OR_RETURN(const std::vector<Var> inputs, FindAll(in));
    return DefineAll(out, AddNode(std::move(op), inputs, {}, &graph_.program()));
  }

  // The first of `in` is the loss.
  absl::Status AddMatches(const std::vector<std::string>& patterns, std::vector<std::string>& in) {
    ABSL_ASSIGN_OR_RETURN(const Var loss, Find(in[0]));
    ABSL_ASSIGN_OR_RETURN(const std::vector<Var> matches,
                          Annotate("params", MatchParams(loss, patterns)));
    const std::set<std::string> listed(in.begin() + 1, in.end());
    for (const Var& param : matches) {
      if (!listed.contains(param.name())) in.push_back(param.name());
    }
    return absl::OkStatus();
  }

  absl::Status ReadModel(Fields& fields, const std::vector<std::string>& out) {
    std::string file;
    std::string name;
    fields.Read("file", file, kRequired);
    fields.Read("name", name, kRequired);
    const std::vector<std::string> in = fields.Names("in");
    ABSL_RETURN_IF_ERROR(fields.Finish());
    ABSL_ASSIGN_OR_RETURN(const std::vector<Var> inputs, FindAll(in));
    auto model = models_.find(file);
    if (model == models_.end()) {
      ABSL_ASSIGN_OR_RETURN(Graph loaded, context_.load_model(Beside(path_, file)));
      model = models_.emplace(file, std::move(loaded)).first;
    }
    if (const std::vector<std::string> outputs = model->second.outputs();
        out.size() > outputs.size()) {
      return BadInput("the model gives [", absl::StrJoin(outputs, ", "), "], but \"out\" names ",
                      out.size());
    }
    const int declared = Count(graph_.params());
    ABSL_ASSIGN_OR_RETURN(const std::vector<Var> outputs,
                          AddModel(graph_, model->second, name, inputs));
    for (const VarId id : std::span(graph_.program().params.vars).subspan(declared)) {
      const Var param(&graph_.program(), id);
      ABSL_RETURN_IF_ERROR(Define(param.name(), param));
    }
    return DefineAll(out, outputs);
  }

  absl::Status DefineAll(const std::vector<std::string>& out, const std::vector<Var>& outputs) {
    for (size_t i = 0; i < out.size(); ++i) {
      ABSL_RETURN_IF_ERROR(Define(out[i], outputs[i].Named(out[i])));
    }
    return absl::OkStatus();
  }

  absl::Status ReadOutput(const Json& json) {
    std::string name = json.is_string() ? json.get<std::string>() : "";
    std::string var = name;
    if (!json.is_string()) {
      Fields fields(json);
      fields.Read("name", name, kRequired);
      fields.Read("var", var, kRequired);
      ABSL_RETURN_IF_ERROR(json.is_object() ? fields.Finish()
                                            : BadInput("expected a name, not ", Quote(json)));
    }
    ABSL_ASSIGN_OR_RETURN(const Var found, Find(var));
    graph_.Output(std::move(name), found);
    return absl::OkStatus();
  }

  absl::Status ReadUpdates(const Json& updates) {
    if (!updates.is_object()) return Fields(updates).status();
    for (const auto& [name, value] : updates.get_ref<const Json::object_t&>()) {
      const auto named = vars_.find(name);
      const bool is_param =
          named != vars_.end() && graph_.program().ParamOf(named->second.id()) >= 0;
      if (!is_param && IsRemark(name)) continue;
      if (!is_param) {
        std::vector<std::string_view> params;
        for (const Declaration& param : graph_.params()) params.push_back(param.name);
        return UnknownName("param", name, params);
      }
      if (!value.is_string()) return BadInput(name, ": expected a var's name, not ", Quote(value));
      ABSL_ASSIGN_OR_RETURN(const Var var, Annotate(name, Find(value.get<std::string>())));
      graph_.Update(named->second, var);
    }
    return absl::OkStatus();
  }

  absl::Status ReadSpan(const Json& json) {
    Fields fields(json);
    const std::vector<std::string> from = fields.Names("from", kRequired);
    const std::vector<std::string> to = fields.Names("to", kRequired);
    ABSL_RETURN_IF_ERROR(fields.Finish());
    ABSL_ASSIGN_OR_RETURN(const std::vector<Var> starts, FindAll(from));
    ABSL_ASSIGN_OR_RETURN(const std::vector<Var> ends, FindAll(to));
    graph_.Recompute(starts, ends);
    return absl::OkStatus();
  }

  absl::Status Define(const std::string& name, Var var) {
    if (vars_.emplace(name, var).second) return absl::OkStatus();
    return BadInput("\"", name, "\" is defined twice");
  }

  absl::StatusOr<Var> Find(const std::string& name) const {
    if (const auto found = vars_.find(name); found != vars_.end()) return found->second;
    return graph_.Find(name);  // This finds a var inside a model, or else the nearest name.
  }

  absl::StatusOr<std::vector<Var>> FindAll(const std::vector<std::string>& names) const {
    std::vector<Var> vars;
    for (const std::string& name : names) {
      ABSL_ASSIGN_OR_RETURN(vars.emplace_back(), Find(name));
    }
    return vars;
  }

  std::string path_;
  const ReadContext& context_;
  Graph& graph_;
  std::unordered_map<std::string, Var> vars_;
  std::map<std::string, Graph> models_;  // Each file is read once.
  // These describe the entry that is being read.
  std::string name_;
  std::string kind_;
};

absl::StatusOr<Graph> GraphOf(absl::StatusOr<Json> json, const std::string& path,
                              const ReadContext& context) {
  ABSL_RETURN_IF_ERROR(json.status());
  const absl::Cleanup release = [&] { Release(*json); };
  Graph graph;
  ABSL_RETURN_IF_ERROR(Reader(graph, path, context).Read(*json, kRequired));
  return graph;
}

}  // namespace

absl::StatusOr<Graph> ParseGraphFile(std::string_view text, const std::string& path,
                                     const ReadContext& context) {
  return GraphOf(ParseJson(std::string(text), kNodeLimit), path, context);
}

absl::StatusOr<Graph> ReadGraphFile(const std::string& path, const ReadContext& context) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file, InputFile::Open(path));
  return GraphOf(ReadJson(*file, kNodeLimit), path, context);
}

absl::Status ExtendGraph(Graph& graph, std::string_view text, const ReadContext& context) {
  ABSL_ASSIGN_OR_RETURN(Json json, ParseJson(std::string(text), kNodeLimit));
  const absl::Cleanup release = [&] { Release(json); };
  Program before = graph.program();
  const VarId first = Count(before.vars);
  absl::Cleanup undo = [&] { graph.program() = std::move(before); };
  ABSL_RETURN_IF_ERROR(Reader(graph, "", context).Read(json, Attribute::kOptional));
  ABSL_RETURN_IF_ERROR(CheckAdditions(graph.program(), first));
  std::move(undo).Cancel();
  return absl::OkStatus();
}

}  // namespace plait::internal
