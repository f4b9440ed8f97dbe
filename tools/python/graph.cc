// Defines graphs and their vars. A builder that fails leaves its graph as it was.
#include <absl/status/status_macros.h>

#include "plait/tools/python/arrays.h"
#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"

namespace plait::python {
namespace {

using Path = std::filesystem::path;
using Line = std::pair<std::string, int>;
// A number is the position that a var is pinned to.
using Where = std::variant<std::map<std::string, Shard>, int64_t>;

SourceLocation LocationOf(const Line& line) {
  static auto* const kFiles = new std::set<std::string>;  // Sessions may use these until the end.
  return {kFiles->insert(line.first).first->c_str(), line.second};
}

Placement PlacementOf(const Where& where) {
  if (const auto* device = std::get_if<int64_t>(&where)) return Placement::Pinned(*device);
  Placement placement;
  for (const auto& [axis, shard] : std::get<0>(where)) placement.axes[axis] = shard;
  return placement;
}

template <class Build>
auto Building(Graph& graph, const Build& build) {
  std::optional<decltype(build())> built;
  Check(TryBuilding(graph, [&] {
    built = build();
    return absl::OkStatus();
  }));
  return *std::move(built);  // NOLINT(bugprone-unchecked-optional-access)
}

void Change(Graph& graph, absl::FunctionRef<void()> change) {
  Building(graph, [&] { return change(), true; });
}

std::vector<Var> Apply(Graph& graph, std::string_view op,
                       const std::vector<std::variant<Var, int64_t, double>>& inputs,
                       std::string_view attributes, const Line& line) {
  const SourceLocation where = LocationOf(line);
  std::vector<ArgOrNumber> operands;
  operands.reserve(inputs.size());
  for (const auto& input : inputs) {
    std::visit([&](auto value) { operands.emplace_back(value, where); }, input);
  }
  std::vector<Var> outputs;
  Check(TryBuilding(graph, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(outputs, AddOperator(graph, op, operands, attributes, where));
    return absl::OkStatus();
  }));
  return outputs;
}

template <Var (Graph::*kDeclare)(std::string, DType, std::vector<Dim>, Placement)>
Var Declare(Graph& graph, const std::string& name, std::string_view dtype,
            const std::vector<Dim>& shape, const Where& where) {
  const DType type = Check(ParseDType(dtype));
  return Building(graph, [&] { return (graph.*kDeclare)(name, type, shape, PlacementOf(where)); });
}

Var DeclareParam(Graph& graph, const std::string& name, std::string_view dtype, const Shape& shape,
                 const Where& where, const std::string& key, nb::handle value) {
  const DType type = Check(ParseDType(dtype));
  ParamOptions options{PlacementOf(where), key};
  if (!value.is_none()) options.value = CopyOf(value, name);
  return Building(graph, [&] { return graph.Param(name, type, shape, std::move(options)); });
}

Var Constant(Graph& graph, nb::handle value, std::optional<std::string_view> dtype,
             const Line& line) {
  std::optional<DType> type;
  if (dtype) type = Check(ParseDType(*dtype));
  const Tensor values = CopyOf(value, "a constant");
  return Building(graph, [&] { return constant(graph, values, type, LocationOf(line)); });
}

// Returns the names of the params that keep their values, since the file lacks them.
std::vector<std::string> SetWeights(Graph& graph, const Path& path) {
  const TensorFile file = Check(TensorFile::Open(path));
  graph.SetWeights(path);
  std::vector<std::string> kept;
  for (const Declaration& param : graph.params()) {
    if (param.value && !file.Has(param.key)) kept.push_back(param.name);
  }
  return kept;
}

void DefineValues(nb::module_& module) {
  nb::class_<Shard>(module, "Shard").def(nb::init<int64_t, int64_t, std::vector<int64_t>>());
  nb::class_<Declaration>(module, "Declaration", "Describes an input, a param or an output.")
      .def_ro("name", &Declaration::name)
      .def_prop_ro("dtype", [](const Declaration& self) { return Name(self.dtype); })
      .def_ro("shape", &Declaration::shape)
      .def_ro("alias", &Declaration::alias)
      .def_ro("buffer", &Declaration::buffer)
      .def_prop_ro("placed", [](const Declaration& self) { return self.placement != Placement(); })
      .def("__repr__", [](nb::pointer_and_handle<Declaration> self) {
        return nb::str("{}: {}{}").format(self.p->name, Name(self.p->dtype), self.p->shape);
      });
  nb::class_<Var>(module, "Var")
      .def_prop_ro("dtype", [](Var var) { return Name(var.dtype()); })
      .def_prop_ro("shape", &Var::shape)
      .def_prop_ro("name", &Var::name)
      .def_prop_ro("id", &Var::id)
      .def("named", &Var::Named);
  module.def("add_dims", [](const Dim& a, const Dim& b) { return a + b; });
  module.def("subtract_dims", [](const Dim& a, const Dim& b) { return a - b; });
  module.def("multiply_dims", [](const Dim& a, const Dim& b) { return a * b; });
  module.def("divide_dims", [](const Dim& a, const Dim& b) { return a / b; });
}

void DefineBuilders(nb::class_<Graph>& type) {
  using Vars = const std::vector<Var>&;
  type.def("input", Declare<&Graph::Input>)
      .def("state", Declare<&Graph::State>)
      .def("param", DeclareParam, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("constant", Constant, nb::arg(), nb::arg().none(), nb::arg())
      .def("apply", Apply)
      .def("grad",
           [](Graph& graph, Vars of, Vars wrt, Vars seeds, const Line& line) {
             return Building(graph, [&] { return grad(of, wrt, seeds, LocationOf(line)); });
           })
      .def("model", [](Graph& graph, const Graph& model, const std::string& name,
                       Vars inputs) { return Check(AddModel(graph, model, name, inputs)); })
      .def("model", [](Graph& graph, const Path& file, const std::string& name,
                       Vars inputs) { return Check(AddModel(graph, file.string(), name, inputs)); })
      .def("match_params",
           [](Graph& /*graph*/, Var loss, const std::vector<std::string>& patterns) {
             return Check(MatchParams(loss, patterns));
           })
      .def("match_declared", MatchDeclared)
      .def("output", &Graph::Output)
      .def("update", [](Graph& graph, Var param,
                        Var value) { Change(graph, [&] { graph.Update(param, value); }); })
      .def("recompute", &Graph::Recompute)
      .def("place",
           [](Graph& graph, std::string_view name, const Where& where) {
             Change(graph, [&] { graph.SetPlacement(name, PlacementOf(where)); });
           })
      .def("set_mesh_axis", &Graph::SetMeshAxis)
      .def("set_max_size", &Graph::SetMaxSize)
      .def("set_weights", SetWeights)
      .def("require_inputs", [](Graph& graph, const std::set<std::string>& names) {
        Check(graph.RequireInputs(names));
      });
}

// These release the GIL, so the package gives them graphs that no other thread has.
void DefinePasses(nb::class_<Graph>& type) {
  type.def_static(
          "load",
          [](const Path& path) { return ResultWithoutGil([&] { return LoadGraph(path); }); })
      .def_static("parse",
                  [](const nb::bytes& text) {
                    const std::string_view view(text.c_str(), text.size());
                    return ResultWithoutGil([&] { return ParseGraph(view); });
                  })
      .def("save",
           [](Graph& graph, const Path& path, const std::optional<Path>& weights) {
             WithoutGil([&]() -> absl::Status {
               if (weights) ABSL_RETURN_IF_ERROR(MoveValuesToWeights(graph, *weights));
               return SaveGraph(graph, path);
             });
           })
      .def("auto_shard",
           [](Graph& graph, const DimSizes& dims) {
             WithoutGil([&] { return AutoShard(graph, dims); });
           })
      .def("convert_for_generation",
           [](Graph& graph) { WithoutGil([&] { return ConvertForGeneration(graph); }); });
}

}  // namespace

void DefineGraphs(nb::module_& module) {
  DefineValues(module);
  nb::class_<Graph> type(module, "Graph");
  type.def(nb::init<>())
      .def("copy", [](const Graph& graph) { return graph.Copy(); })
      .def("find",
           [](const Graph& graph, std::string_view name) { return Check(graph.Find(name)); })
      .def("format", [](const Graph& graph) { return Check(FormatGraph(graph)); })
      .def("mesh",
           [](const Graph& graph) {
             std::vector<std::pair<std::string, int64_t>> axes;
             for (const MeshAxis& axis : graph.mesh()) axes.emplace_back(axis.name, axis.size);
             return axes;
           })
      .def("inputs", &Graph::inputs, nb::rv_policy::copy)
      .def("params", &Graph::params, nb::rv_policy::copy)
      .def("states", &Graph::states, nb::rv_policy::copy)
      .def("optional_inputs", &Graph::optional_inputs)
      .def("outputs", &Graph::outputs)
      .def("output_vars", &Graph::output_vars);
  DefineBuilders(type);
  DefinePasses(type);
}

}  // namespace plait::python
