// This is the program of docs/tutorial.md. It goes from a first graph to a sharded training step.
#include <cmath>
#include <iostream>
#include <vector>

#include <absl/status/status_macros.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "plait/plait.h"

namespace {

using plait::DType, plait::Graph, plait::Session, plait::Shard;
using plait::Tensor, plait::TensorMap, plait::Var;

absl::Status Print(const TensorMap& outputs, const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, outputs.at(name).Values<float>());
  absl::PrintF("%s = %s\n", name, absl::StrJoin(values, " "));
  return absl::OkStatus();
}

absl::Status FirstGraph() {
  ABSL_ASSIGN_OR_RETURN(const Tensor weights, Tensor::Of<float>({2, 1}, {3, -1}));

  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"batch", 2});
  const Var w = graph.Param("w", DType::kF32, {2, 1}, {.value = weights});
  const Var y = relu(matmul(x, w)) * 0.5;
  graph.Output("y", y);
  graph.Output("dw", grad(sum(y), {w})[0]);
  const std::vector<plait::Dim> shape = y.shape();
  absl::PrintF("y is [%s, %d]\n", shape[0].name, shape[1].size);

  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph));
  ABSL_ASSIGN_OR_RETURN(const Tensor rows, Tensor::Of<float>({3, 2}, {1, 2, 1, 4, 2, 1}));
  ABSL_ASSIGN_OR_RETURN(const TensorMap outputs, session.Run({{"x", rows}}));
  ABSL_RETURN_IF_ERROR(Print(outputs, "y"));
  return Print(outputs, "dw");
}

// Returns small values that differ from one another, and are the same in every run.
absl::StatusOr<Tensor> InitialWeights(int64_t rows, int64_t columns) {
  std::vector<float> values(rows * columns);
  for (int i = 0; float& value : values) value = std::sin(static_cast<float>(++i)) / 2;
  return Tensor::Of({rows, columns}, values);
}

absl::StatusOr<Graph> TrainingStep() {
  ABSL_ASSIGN_OR_RETURN(const Tensor initial_up, InitialWeights(2, 16));
  ABSL_ASSIGN_OR_RETURN(const Tensor initial_down, InitialWeights(16, 2));

  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"batch", 2});
  const Var labels = graph.Input("labels", DType::kI64, {"batch"});
  const Var up = graph.Param("up", DType::kF32, {2, 16}, {.value = initial_up});
  const Var down = graph.Param("down", DType::kF32, {16, 2}, {.value = initial_down});
  const Var hidden = gelu(matmul(x, up)).Named("hidden");
  const Var logits = matmul(hidden, down).Named("logits");
  const Var loss = cross_entropy(logits, labels).Named("loss");
  adamw(loss, {up, down}, {.lr = 0.02}).Named("optimiser");
  graph.Output("loss", loss);
  return graph;
}

absl::Status Train(const Graph& graph) {
  TensorMap batch;
  ABSL_ASSIGN_OR_RETURN(batch["x"], Tensor::Of<float>({5, 2}, {1, 1, 1, -1, -1, 1, -1, -1, 2, 1}));
  ABSL_ASSIGN_OR_RETURN(batch["labels"], Tensor::Of<int64_t>({5}, {0, 1, 1, 0, 0}));

  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph));
  for (int step = 0; step <= 30; ++step) {
    ABSL_ASSIGN_OR_RETURN(const TensorMap outputs, session.Run(batch));
    const float loss = *outputs.at("loss").data<float>();
    if (step % 10 == 0) absl::PrintF("step %d: loss %.4f\n", step, loss);
  }
  return absl::OkStatus();
}

void ShardOverFourPositions(Graph& graph) {
  graph.SetMeshAxis("dp", 2);
  graph.SetMeshAxis("tp", 2);
  graph.SetPlacement("x", {{"dp", Shard{0}}});
  graph.SetPlacement("labels", {{"dp", Shard{0}}});
  graph.SetPlacement("up", {{"tp", Shard{1}}});
  graph.SetPlacement("down", {{"tp", Shard{0}}});
}

absl::Status PrintMoves(const Graph& graph) {
  ABSL_ASSIGN_OR_RETURN(const plait::PlanReport plan, Explain(graph, {.dims = {{"batch", 5}}}));
  for (const plait::PlanReport::Move& move : plan.moves) {
    absl::PrintF("%3d bytes for %s", move.bytes, move.node);
    if (!move.var.empty()) absl::PrintF(": {%s} to {%s}", ToString(move.from), ToString(move.to));
    absl::PrintF("\n");
  }
  return absl::OkStatus();
}

absl::Status Run() {
  ABSL_RETURN_IF_ERROR(FirstGraph());
  ABSL_ASSIGN_OR_RETURN(Graph graph, TrainingStep());
  ABSL_RETURN_IF_ERROR(Train(graph));
  ShardOverFourPositions(graph);
  ABSL_RETURN_IF_ERROR(Train(graph));
  return PrintMoves(graph);
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
