// Loads, builds and saves graphs.
#include <nlohmann/json.hpp>

#include "plait/dlpack.h"
#include "plait/graph/file/fields.h"
#include "plait/graph/file/graph_file.h"
#include "plait/graph/ir/program.h"
#include "plait/graph/passes/passes.h"
#include "plait/tools/api/c/handles.h"
#include "plait/tools/api/load.h"

namespace plait::internal {
namespace {

absl::StatusOr<plait_graph*> NewGraph(absl::StatusOr<Graph> graph) {
  ABSL_RETURN_IF_ERROR(graph.status());
  return new plait_graph{*std::move(graph)};
}

// Changes the declaration of this name, unless that would make it invalid.
absl::Status Redeclare(Graph& graph, const char* name,
                       absl::FunctionRef<absl::Status(Declaration&, bool is_param)> change) {
  Program& program = graph.program();
  std::vector<std::string_view> known;
  for (size_t role = 0; Program::Sources* sources : program.AllSources()) {
    for (Declaration& declared : sources->declared) {
      if (known.emplace_back(declared.name) != name) continue;
      Declaration changed = declared;
      ABSL_RETURN_IF_ERROR(Annotate(name, change(changed, sources == &program.params)));
      Program alone{.mesh = program.mesh};
      alone.Declare(*alone.AllSources()[role], changed);
      ABSL_RETURN_IF_ERROR(CheckAdditions(alone, 0));
      declared = std::move(changed);
      return absl::OkStatus();
    }
    ++role;
  }
  return UnknownName("input, param or state", name, known);
}

}  // namespace

extern "C" {

plait_status* plait_graph_new(plait_graph** graph) {
  return Making(__func__, {}, graph, [] { return NewGraph(Graph()); });
}

plait_status* plait_graph_load(const char* path, plait_graph** graph) {
  return Making(__func__, {path}, graph, [&] { return NewGraph(LoadGraph(path)); });
}

plait_status* plait_graph_parse(const char* text, size_t length, plait_graph** graph) {
  return Making(__func__, {text}, graph, [&] { return NewGraph(ParseGraph({text, length})); });
}

void plait_graph_free(plait_graph* graph) { delete graph; }

plait_status* plait_graph_add(plait_graph* graph, const char* json) {
  return Boundary(__func__, {graph, json}, [&] {
    return ExtendGraph(graph->graph, json, Loader(GetBuiltins().operators).context());
  });
}

plait_status* plait_graph_set_value(plait_graph* graph, const char* param, const DLTensor* value) {
  const auto change = [&](Declaration& declared, bool is_param) -> absl::Status {
    if (!is_param) return BadInput("it is not a param");
    ABSL_ASSIGN_OR_RETURN(const std::string device, DeviceOf(*value));
    if (device != "cpu") return BadInput("its value is on ", device, ", not on the host");
    ABSL_ASSIGN_OR_RETURN(const Tensor borrowed, BorrowDLPack(*value));
    ABSL_ASSIGN_OR_RETURN(declared.value, Cast(borrowed, borrowed.dtype()));
    return absl::OkStatus();
  };
  return Boundary(__func__, {graph, param, value},
                  [&] { return Redeclare(graph->graph, param, change); });
}

plait_status* plait_graph_set_placement(plait_graph* graph, const char* name, const char* json) {
  const auto change = [&](Declaration& declared, bool /*is_param*/) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Json object, ParseJson(json));
    Fields fields(object);
    declared.placement = {};
    fields.Read({"placement", &declared.placement});
    fields.Read({"device", &declared.placement.device});
    return fields.Finish();
  };
  return Boundary(__func__, {graph, name, json},
                  [&] { return Redeclare(graph->graph, name, change); });
}

const char* plait_graph_optional_input(const plait_graph* graph, size_t index) {
  return graph == nullptr ? nullptr : NameAt(graph->graph.optional_inputs(), index);
}

plait_status* plait_graph_require_input(plait_graph* graph, const char* name) {
  return Boundary(__func__, {graph, name}, [&] { return graph->graph.RequireInputs({name}); });
}

plait_status* plait_graph_find(plait_graph* graph, const char* name, const plait_input** var) {
  return Making(__func__, {graph, name}, var, [&]() -> absl::StatusOr<const plait_input*> {
    ABSL_ASSIGN_OR_RETURN(const Var found, graph->graph.Find(name));
    return graph->found.emplace(std::vector<Declaration>{{name, found.dtype(), found.shape()}})
        .At(0);
  });
}

plait_status* plait_graph_save(const plait_graph* graph, const char* path, const char* weights) {
  return Boundary(__func__, {graph, path}, [&]() -> absl::Status {
    Graph copy = graph->graph.Copy();
    if (weights != nullptr) ABSL_RETURN_IF_ERROR(MoveValuesToWeights(copy, weights));
    return SaveGraph(copy, path);
  });
}

plait_status* plait_graph_format(const plait_graph* graph, char** text) {
  return Making(__func__, {graph}, text, [&]() -> absl::StatusOr<char*> {
    ABSL_ASSIGN_OR_RETURN(const std::string file, FormatGraph(graph->graph));
    return NewString(file);
  });
}

}  // extern "C"
}  // namespace plait::internal
