// Defines the graph of `plait.torch.clip_loss`, and its runs on each rank's own tensors.
#include <absl/status/status_macros.h>

#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"
#include "plait/tools/python/session.h"

namespace plait::python {
namespace {

// One graph has both passes, so that they share a session's threads, memory and NCCL communicator.
Graph ClipLossGraph(std::string_view dtype, int ranks) {
  const DType type = Check(ParseDType(dtype));
  const Placement by_row = {{"dp", Shard{0}}};
  const Placement by_column = {{"dp", Shard{1}}};
  Graph graph({{"dp", ranks}});
  const Var image = graph.Input("image", type, {"pairs", "width"}, by_row);
  const Var text = graph.Input("text", type, {"pairs", "width"}, by_row);
  const Var scale = graph.Input("scale", DType::kF32, {});
  const std::vector<Var> forward = internal::ClipLossForward(image, text, scale);
  graph.Output("loss", redistribute(forward[0], {}));
  graph.Output("new_row_folds", forward[1]);
  graph.Output("new_column_folds", forward[2]);

  const Var rows = graph.Input("row_folds", DType::kF32, {2, "pairs"}, by_column);
  const Var columns = graph.Input("column_folds", DType::kF32, {2, "pairs"}, by_column);
  const Var weight = graph.Input("weight", DType::kF32, {});
  const std::vector<Var> backward =
      internal::ClipLossBackward(image, text, scale, rows, columns, weight);
  graph.Output("dimage", backward[0]);
  graph.Output("dtext", backward[1]);
  graph.Output("dscale", redistribute(backward[2], {}));
  return graph;
}

// Each array is this process's piece, on the device of its one mesh position.
void RunOnOwnPieces(const OpenSession& self, const NamedArrays& inputs, const NamedArrays& out,
                    const RunSettings& settings) {
  std::vector<Array> held;
  const auto pieces = [&](const NamedArrays& arrays, Access access) {
    TensorRefs refs;
    for (const auto [key, value] : arrays) {
      const auto name = nb::cast<std::string>(key);
      refs[name] = TensorRef::OwnPieces({held.emplace_back(Import(value, name, access)).tensor});
    }
    return refs;
  };
  const TensorRefs read = pieces(inputs, Access::kRead);
  const TensorRefs written = pieces(out, Access::kWrite);
  RunWithoutGil(&settings, [&](const RunOptions& options) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(BoundRun run, self.session.Bind(read, written));
    return run.Run(options);
  });
}

}  // namespace

void DefineTorchLoss(nb::module_& module) {
  module.def("clip_loss_graph", ClipLossGraph);
  module.def("run_on_own_pieces", RunOnOwnPieces);
}

}  // namespace plait::python
