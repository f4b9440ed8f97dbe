// Times collectives between two processes against MPI's own: mpirun -n 2 plait-bench-mpi
#include <mpi.h>

#include <cstdio>
#include <thread>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/bench/table.h"

namespace plait::bench {
namespace {

// Both processes must make the same number of calls, so the clock does not decide that.
Timer Together(int calls, std::function<absl::Status()> work) {
  return [=, work = std::move(work)]() -> absl::StatusOr<double> {
    absl::Status status;
    MPI_Barrier(MPI_COMM_WORLD);
    const double seconds = SecondsOf([&] {
      for (int i = 0; i < calls; ++i) status.Update(work());
    });
    ABSL_RETURN_IF_ERROR(status);
    return seconds / calls;
  };
}

absl::StatusOr<Trial> Timed(absl::StatusOr<BoundRun> bound, int calls) {
  ABSL_RETURN_IF_ERROR(bound.status());
  ABSL_RETURN_IF_ERROR(bound->Run());
  return Trial{Together(
      calls, [run = std::make_shared<BoundRun>(*std::move(bound))] { return run->Run(); })};
}

absl::StatusOr<Tensor> Ones(int64_t count) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(DType::kF32, {count}));
  std::fill_n(tensor.data<float>(), count, 1.0F);
  return tensor;
}

// Each process gives `bytes`.
Case Collective(const Processes& processes, bool reduces, int bytes) {
  const int count = bytes / 4;
  const int calls = bytes > 1 << 20 ? 3 : 5000;
  const auto start = [=]() -> absl::StatusOr<Trial> {
    Graph graph({{"dp", 2}});
    const Placement sharding = reduces ? Placement() : Placement{{"dp", Shard{0}}};
    graph.Output("y", redistribute(graph.Input("x", DType::kF32, {"count"}, sharding), {}));
    ABSL_ASSIGN_OR_RETURN(const Session session,
                          Compile(graph, {.threads = 1, .processes = processes}));
    ABSL_ASSIGN_OR_RETURN(const Tensor own, Ones(count));
    const std::vector<std::string> partial(reduces ? 1 : 0, "dp");
    return Timed(session.Bind({{"x", TensorRef::OwnPieces({own}, partial)}}, {{"y", {}}}), calls);
  };
  const auto rival = [=](const Trial&) -> absl::StatusOr<Timer> {
    ABSL_ASSIGN_OR_RETURN(const Tensor memory, Ones(int64_t{3} * count));
    return Together(calls, [=] {
      auto* from = memory.data<float>();
      if (reduces) {
        MPI_Allreduce(from, from + count, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      } else {
        MPI_Allgather(from, count, MPI_FLOAT, from + count, count, MPI_FLOAT, MPI_COMM_WORLD);
      }
      return absl::OkStatus();
    });
  };
  return {absl::StrCat(reduces ? "all-reduce of " : "all_gather of 2 × ", FormatBytes(bytes)),
          start,
          {{reduces ? "MPI_Allreduce" : "MPI_Allgather", bytes > 1 << 20 ? 1.15 : 2, rival}},
          41};
}

// MPI's own barrier would spin.
void SleepUntilAllAreHere() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int here = 0; MPI_Test(&request, &here, MPI_STATUS_IGNORE) == MPI_SUCCESS && here == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

Case Loss(const Processes& processes) {
  const auto graph = std::make_shared<Graph>(std::vector<MeshAxis>{{"dp", 2}});
  const Var image = graph->Input("image", DType::kF32, {8192, 512}, {{"dp", Shard{0}}});
  const Var text = graph->Input("text", DType::kF32, {8192, 512}, {{"dp", Shard{0}}});
  OutputAll(*graph, grad(clip_loss(image, text, constant(*graph, 0.1)), {image, text}));
  const auto start = [=]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(const Session session,
                          Compile(*graph, {.threads = 1, .processes = processes}));
    ABSL_ASSIGN_OR_RETURN(const TensorMap inputs, WithRandom({}, *graph));
    return Timed(session.Bind(inputs), 1);
  };
  const auto alone = [=](const Trial&) -> absl::StatusOr<Timer> {
    ABSL_ASSIGN_OR_RETURN(const Trial first, processes.rank() == 0 ? TrialOf(*graph) : Trial());
    return [timer = first.timer] {
      absl::StatusOr<double> seconds = timer ? timer() : 1;
      SleepUntilAllAreHere();
      return seconds;
    };
  };
  return {"clip_loss [8192, 512] with backward",
          start,
          {{"two comp nodes in one process", 1.15, alone}},
          7};
}

absl::Status MeasureProcesses() {
  ABSL_ASSIGN_OR_RETURN(const Processes processes, Processes::Join(MPI_COMM_WORLD));
  if (processes.size() != 2) return absl::InvalidArgumentError("it needs two processes");
  std::vector<Case> cases;
  for (const int bytes : {32 << 20, 4 << 10}) {
    for (const bool reduces : {false, true}) cases.push_back(Collective(processes, reduces, bytes));
  }
  cases.push_back(Loss(processes));
  if (processes.rank() == 0) PrintHeading();
  for (const Case& work : cases) ABSL_RETURN_IF_ERROR(Measure(work, processes.rank() == 0));
  return processes.Leave();
}

}  // namespace
}  // namespace plait::bench

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &threads);
  if (const absl::Status status = plait::bench::MeasureProcesses(); !status.ok()) {
    std::fprintf(stderr, "%s\n", status.ToString().c_str());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
