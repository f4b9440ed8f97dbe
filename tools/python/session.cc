// Defines sessions, their states, and bound runs.
#include "plait/tools/python/session.h"

#include <absl/status/status_macros.h>

#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"

namespace plait::python {
namespace {

struct HeldState {
  State state;
  bool in_use = false;
};

struct HeldRun {
  template <class Call>
  void With(const RunSettings* settings, const Call& call) {
    const InUse self(&in_use, "bound run");
    const InUse of_state(state != nullptr ? &state->in_use : nullptr, "state");
    RunWithoutGil(settings, call);
  }

  Arguments arguments;  // The run waits for its work before these are released.
  BoundRun run;
  HeldState* state;
  bool in_use = false;
};

// Returns the outputs that Plait allocates: those of `names`, or else all.
nb::typed<nb::list, nb::any> Run(const OpenSession& self, const NamedArrays& inputs,
                                 const std::optional<std::vector<std::string>>& names,
                                 const std::optional<NamedArrays>& out,
                                 const std::optional<DimSizes>& dims, HeldState* state,
                                 const RunSettings* settings) {
  Arguments arguments(self.inputs, inputs, Access::kValues);
  if (names && (out || *names != self.outputs)) arguments.Want(*names, out ? &*out : nullptr);
  const InUse of_state(state != nullptr ? &state->in_use : nullptr, "state");
  std::vector<Tensor> results;
  RunWithoutGil(settings, [&](RunOptions& options) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(BoundRun run, arguments.Bind(self.session, dims.value_or(DimSizes()),
                                                       state != nullptr ? &state->state : nullptr));
    options.streams = arguments.Streams();
    ABSL_RETURN_IF_ERROR(run.Run(options));
    for (const std::string& name : names ? *names : self.outputs) {
      ABSL_ASSIGN_OR_RETURN(Tensor result, run.Output(name));
      results.push_back(std::move(result));
    }
    return absl::OkStatus();
  });
  nb::list arrays;
  for (Tensor& result : results) arrays.append(ToNumpy(std::move(result)));
  return arrays;
}

// This is the commonest call, which Python would slow by naming the outputs itself.
NamedArrays RunAll(const OpenSession& self, const NamedArrays& inputs) {
  const nb::list arrays = Run(self, inputs, {}, {}, {}, nullptr, nullptr);
  nb::dict named;
  for (size_t i = 0; i < self.outputs.size(); ++i) named[nb::cast(self.outputs[i])] = arrays[i];
  return named;
}

HeldRun Bind(const OpenSession& self, const NamedArrays& inputs, const NamedArrays& out,
             const DimSizes& dims, HeldState* state) {
  if (out.empty()) Check(BadArgument("a bound run needs an array for at least one output"));
  Arguments arguments(self.inputs, inputs, Access::kRead);
  arguments.Want({}, &out);
  BoundRun run = ResultWithoutGil([&] {
    return arguments.Bind(self.session, dims, state != nullptr ? &state->state : nullptr);
  });
  return {std::move(arguments), std::move(run), state};
}

void DefineRuns(nb::module_& module) {
  const nb::class_<HeldState> state(module, "State", "A copy of a graph's states, on its devices.");
  nb::class_<HeldRun>(module, "BoundRun")
      .def(
          "run",
          [](HeldRun& self, const RunSettings* settings) {
            self.With(settings, [&](const RunOptions& options) { return self.run.Run(options); });
          },
          nb::arg().none())
      .def("enqueue",
           [](HeldRun& self, const RunSettings& settings) {
             self.With(&settings, [&](const RunOptions& options) {
               return self.run.Enqueue(options.streams);
             });
           })
      .def(
          "wait",
          [](HeldRun& self, const RunSettings* settings) {
            self.With(settings, [&](const RunOptions& options) { return self.run.Wait(options); });
          },
          nb::arg().none());
}

void DefinePlans(nb::module_& module) {
  nb::class_<PlanReport>(module, "PlanReport")
      .def("json", &PlanReport::ToJson)
      .def_ro("nodes", &PlanReport::nodes)
      .def_ro("instructions", &PlanReport::instructions)
      .def_ro("picture", &PlanReport::picture);
  module.def("explain", [](const Graph& graph, const SessionOptions& options) {
    return ResultWithoutGil([&] { return Explain(graph, options, Listings::kAll); });
  });
  module.def("quantize", [](const Graph& graph, const SessionOptions& options) {
    return ResultWithoutGil([&] { return Quantize(graph, options); });
  });
}

}  // namespace

void DefineSessions(nb::module_& module) {
  DefineRuns(module);
  DefinePlans(module);
  using Self = const OpenSession&;
  nb::class_<OpenSession>(module, "Session")
      .def("__init__",
           [](OpenSession* self, const Graph& graph, const SessionOptions& options) {
             new (self) OpenSession(ResultWithoutGil([&] { return Compile(graph, options); }));
           })
      .def("inputs", [](Self self) { return self.session.inputs(); })
      .def("states", [](Self self) { return self.session.states(); })
      .def("outputs", [](Self self) { return self.session.output_types(); })
      .def("run", Run, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg().none())
      .def("run_all", RunAll)
      .def("bind", Bind, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::keep_alive<0, 1>(),
           nb::keep_alive<0, 5>())
      .def("new_state",
           [](Self self, const DimSizes& dims) {
             return HeldState{ResultWithoutGil([&] { return self.session.NewState(dims); })};
           })
      .def("explain",
           [](Self self, const DimSizes& dims) {
             return ResultWithoutGil([&] { return self.session.Explain(dims, Listings::kAll); });
           })
      .def("warm_up",
           [](Self self, const DimSizes& dims) {
             WithoutGil([&] { return self.session.WarmUp(dims); });
           })
      .def("cache_stats",
           [](Self self) {
             const CacheStats stats = self.session.cache_stats();
             return std::pair(stats.plans, stats.bytes);
           })
      .def("updates", [](Self self) { return self.session.updates(); })
      .def("without_updates", [](Self self) { return OpenSession(self.session.WithoutUpdates()); })
      .def("params",
           [](Self self) {
             return ToNumpy(ResultWithoutGil([&] { return self.session.Params(); }));
           })
      .def("export",
           [](Self self, const std::filesystem::path& path, const std::string& model,
              const std::string& like) {
             WithoutGil([&] { return ExportModel(self.session, path, {model, like}); });
           })
      .def("save", [](Self self, const std::filesystem::path& path, bool weights_only,
                      const Metadata& metadata) {
        WithoutGil([&] { return self.session.Save(path, {weights_only, metadata}); });
      });
}

}  // namespace plait::python
