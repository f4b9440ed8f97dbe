// Computes a contrastive loss over the pairs of two processes. Neither knows how many pairs the
// other has.
//
//   mpirun -n 2 example-processes
#include <mpi.h>

#include <iostream>
#include <vector>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "plait/plait.h"

namespace {

using plait::DType;
using plait::TensorRef;

TensorRef OwnRows(const std::vector<float>& values) {
  return TensorRef::OwnPieces({*plait::Tensor::Of({std::ssize(values) / 2, 2}, values)});
}

absl::Status PrintOwnLosses(const plait::Processes& processes) {
  plait::Graph graph({{"dp", processes.size()}});
  const plait::Placement by_row = {{"dp", plait::Shard{0}}};
  const auto image = graph.Input("image", DType::kF32, {"pairs", 2}, by_row);
  const auto text = graph.Input("text", DType::kF32, {"pairs", 2}, by_row);
  graph.Output("losses", clip_loss(image, text, constant(graph, 2), {plait::LossReduction::kNone}));
  ABSL_ASSIGN_OR_RETURN(const plait::Session session, Compile(graph, {.processes = processes}));

  plait::TensorRefs inputs = {{"image", OwnRows({1, 0})}, {"text", OwnRows({0.8, 0.6})}};
  if (processes.rank() > 0) {
    inputs = {{"image", OwnRows({0, 1, 0.6, 0.8})}, {"text", OwnRows({0, 1, 1, 0})}};
  }
  ABSL_ASSIGN_OR_RETURN(plait::BoundRun run, session.Bind(inputs, {{"losses", {}}}));
  ABSL_RETURN_IF_ERROR(run.Run());
  ABSL_ASSIGN_OR_RETURN(const std::vector<plait::Tensor> own, run.OwnPieces("losses"));
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> losses, own[0].Values<float>());
  std::cout << absl::StrCat("rank ", processes.rank(), ": ", absl::StrJoin(losses, " "), "\n");
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &threads);
  const absl::StatusOr<plait::Processes> processes = plait::Processes::Join(MPI_COMM_WORLD);
  const absl::Status status =
      processes.ok() ? processes->Leave(PrintOwnLosses(*processes)) : processes.status();
  if (!status.ok()) {
    std::cerr << status.message() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
