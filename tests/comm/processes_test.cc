// Tests sessions that span processes. tests/tools/mpi_test.py tests the same under mpirun.
#include "plait/tests/support/processes.h"

#include <atomic>
#include <latch>
#include <stdexcept>

#include <absl/status/status_macros.h>
#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/random_graph.h"

namespace plait::test {
namespace {

using namespace std::chrono_literals;

// Returns a graph that computes the loss of each pair, and the scale's gradient.
Graph PairLoss(int64_t positions, DType dtype = DType::kF32) {
  Graph graph({{"dp", positions}});
  const Var image = graph.Input("image", dtype, {"pairs", 2}, {{"dp", Shard{0}}});
  const Var text = graph.Input("text", dtype, {"pairs", 2}, {{"dp", Shard{0}}});
  const Var scale = constant(graph, 2);
  const Var each = clip_loss(image, text, scale, {LossReduction::kNone});
  graph.Output("each", each);
  graph.Output("dscale", grad(mean(each), {scale})[0]);
  return graph;
}

TensorMap ThreePairs() {
  return {{"image", Array{{3, 2}, {1, 0, 0, 1, 0.6, 0.8}}.ToTensor()},
          {"text", Array{{3, 2}, {0.8, 0.6, 0, 1, 1, 0}}.ToTensor()}};
}

Array EachPairsLoss() { return {{3}, {1.052614, 0.525648, 1.387339}}; }

Session Among(const Processes& processes, const Graph& graph, int threads = 1) {
  return Ok(Compile(graph, {.threads = threads, .processes = processes}));
}

void CheckAll(const std::vector<absl::Status>& statuses, const std::vector<std::string>& words,
              absl::StatusCode code = absl::StatusCode::kInvalidArgument) {
  for (const absl::Status& status : statuses) CheckError(status, words, code);
}

void AllOk(const std::vector<absl::Status>& statuses) {
  for (const absl::Status& status : statuses) Ok(status);
}

TEST_CASE("random graphs give every process the result of one", "[threads]") {
  for (unsigned seed = 0; seed < RandomGraphCount(0.1); ++seed) {
    INFO("seed " << seed);
    const RandomGraph random = RandomGraph::Split(seed);
    std::vector<TensorMap> results(2 + seed / 9 % 3);
    AllOk(InProcesses(static_cast<int>(results.size()), [&](const Processes& processes) {
      Hook shaker = Shaker(seed);
      const Session session = Among(processes, random.graph, 1 + processes.rank() % 2);
      results[processes.rank()] = Ok(session.Run(random.feeds, {.observers = {&shaker}}));
      return processes.Leave();
    }));
    for (const auto& [name, want] : Ok(Ok(Compile(random.graph)).Run(random.feeds))) {
      CheckClose(results[0].at(name), Array::Of(want), 5e-5);
      CHECK(SameBits(results.back().at(name), results[0].at(name)));
    }
  }
}

TEST_CASE("processes that differ each hear how, and can go on", "[threads]") {
  const auto differing = [](const Graph& graph, const TensorMap& inputs) {
    return InProcesses(3, [&](const Processes& processes) {
      const bool odd = processes.rank() == 2;
      const Graph usual = PairLoss(3);
      const absl::StatusOr<Session> session =
          Compile(odd ? graph : usual, {.processes = processes});
      absl::Status status = session.status();
      if (session.ok()) status = session->Run(odd ? inputs : ThreePairs()).status();
      Ok(Among(processes, usual).Run(ThreePairs()));
      return status;
    });
  };
  CheckAll(differing(PairLoss(4), ThreePairs()),
           {"meshes: rank 0 has {dp=3}, but rank 2 has {dp=4}"});
  CheckAll(differing(PairLoss(3, DType::kF16), ThreePairs()), {"inputs", "image f32", "image f16"});
  Graph longer = PairLoss(3);
  longer.Output("more", exp(Ok(longer.Find("each"))));
  CheckAll(differing(longer, ThreePairs()), {"nodes", "exp(each)"});
  const Tensor two = Random({2, 2}, 1).ToTensor();
  CheckAll(differing(PairLoss(3), {{"image", two}, {"text", two}}),
           {"the shape of image: rank 0 has [3, 2], but rank 2 has [2, 2]"});
  CheckAll(differing(PairLoss(3), {{"image", two}}), {"rank 2: text (input): it is not fed"});
}

TEST_CASE("processes that repeat different runs hear so", "[threads]") {
  const Tensor two = Random({2, 2}, 1).ToTensor();
  CheckAll(InProcesses(2,
                       [&](const Processes& processes) {
                         const Session session = Among(processes, PairLoss(2));
                         BoundRun first = Ok(session.Bind(ThreePairs()));
                         BoundRun second = Ok(session.Bind({{"image", two}, {"text", two}}));
                         Ok(first.Run());
                         Ok(second.Run());
                         return (processes.rank() == 0 ? first : second).Run();
                       }),
           {"out of step", "running", "binding"});
}

TEST_CASE("a failure at any step of one process reaches all, and the next run works", "[threads]") {
  std::atomic<int> steps = 1;
  for (int victim = 0; victim < steps; ++victim) {
    std::vector<Tensor> losses(3);
    const auto body = [&](const Processes& processes) {
      Hook saboteur([&](const Step& step) {
        if (processes.rank() != 1 || step.index != victim) return;
        steps = step.count;
        throw std::runtime_error("injected");
      });
      BoundRun run = Ok(Among(processes, PairLoss(4)).Bind(ThreePairs()));
      absl::Status status = run.Run({.observers = {&saboteur}});
      Ok(run.Run());
      losses[processes.rank()] = Ok(run.Output("each"));
      return status;
    };
    CheckAll(InProcesses(3, body), {"rank 1: ", "injected"}, absl::StatusCode::kAborted);
    for (const Tensor& loss : losses) CheckClose(loss, EachPairsLoss());
  }
  CHECK(steps > 5);
}

TEST_CASE("a process that stalls is named, with the node, and the others refuse more runs",
          "[threads]") {
  std::latch stalled(1);
  std::latch given_up(2);
  std::vector<absl::Status> later(3);
  const std::vector<absl::Status> statuses = InProcesses(3, [&](const Processes& processes) {
    const bool stalls = processes.rank() == 2;
    Hook staller([&](const Step& step) {
      if (step.index != 0) return;
      stalled.count_down();
      given_up.wait();
    });
    BoundRun run = Ok(Among(processes, PairLoss(3)).Bind(ThreePairs()));
    if (stalls) return run.Run({.observers = {&staller}});
    stalled.wait();
    absl::Status status = run.Run({50ms});
    later[processes.rank()] = run.Run();
    given_up.count_down();
    return status;
  });
  CheckAll({statuses[0], statuses[1]}, {"each (clip_loss", "rank 2 did not answer"},
           absl::StatusCode::kUnavailable);
  CheckAll({later[0], later[1]}, {"no longer work together", "rank 2"},
           absl::StatusCode::kUnavailable);
  CHECK_FALSE(statuses[2].ok());
}

TEST_CASE("a process that waits long says whom for, before a run and in one", "[threads]") {
  for (const bool in_run : {false, true}) {
    std::atomic<bool> stalled = false;
    std::latch reported(1);
    const auto hear = [&](std::string_view news) {
      if (news.starts_with("rank 0 has waited") && news.ends_with("s for rank 1") &&
          stalled.exchange(false)) {
        reported.count_down();
      }
    };
    const auto body = [&](const Processes& processes) {
      const auto stall = [&](bool here) {
        if (!here || processes.rank() != 1) return;
        stalled = true;
        reported.wait();
      };
      stall(!in_run);
      Hook staller(
          [&](const Step& step) { stall(in_run && step.index == 0 && !reported.try_wait()); });
      return Among(processes, PairLoss(2)).Run(ThreePairs(), {.observers = {&staller}}).status();
    };
    AllOk(InProcesses(2, body, {.patience = 60s, .on_long_wait = hear, .long_wait = 5ms}));
    CHECK(reported.try_wait());
  }
}

TEST_CASE("a timeout bounds the wait for a process that does not begin a step", "[threads]") {
  Graph graph({{"dp", 2}});
  const Var w = graph.Param("w", DType::kF32, {}, {.value = Array{{}, {1}}.ToTensor()});
  graph.Update(w, w + w);
  graph.Output("w", w);
  const auto body = [&](const Processes& processes) {
    BoundRun run = Ok(Among(processes, graph).Bind({}));
    return processes.rank() == 0 ? run.Run({10ms}) : absl::OkStatus();
  };
  CheckError(InProcesses(2, body, {24h})[0], {"rank 1 did not answer"},
             absl::StatusCode::kUnavailable);
}

TEST_CASE("one that leaves after a failure of all is not waited for", "[threads]") {
  std::vector<absl::Status> later(2);
  const auto body = [&](const Processes& processes) {
    const Session session = Among(processes, PairLoss(2));
    const absl::Status failure = session.Run({}).status();
    if (processes.rank() == 0) return processes.Leave(failure);
    later = {session.Run(ThreePairs()).status(), session.Run(ThreePairs()).status()};
    return processes.Leave(later[0]);
  };
  CheckAll(InProcesses(2, body), {"it is not fed"});
  CheckError(later[1], {"another process has left"}, absl::StatusCode::kFailedPrecondition);
}

TEST_CASE("a warm-up that fails in one process fails in all, and none may start a run",
          "[threads]") {
  std::vector<absl::Status> started(2);
  const auto body = [&](const Processes& processes) {
    const Session session = Among(processes, PairLoss(2));
    absl::Status status = session.WarmUp({{processes.rank() == 0 ? "pairs" : "pears", 2}});
    started[processes.rank()] = Ok(session.Bind(ThreePairs())).Start();
    return status;
  };
  CheckAll(InProcesses(2, body), {"rank 1: ", "pears"});
  CheckAll(started, {"spans processes cannot be started"});
}

TEST_CASE("a process that never comes is named", "[threads]") {
  const auto body = [](const Processes& processes) {
    if (processes.rank() == 1) return absl::OkStatus();
    return Compile(PairLoss(3), {.processes = processes}).status();
  };
  const std::vector<absl::Status> statuses = InProcesses(3, body, {1s});
  CheckAll({statuses[0], statuses[2]}, {"rank 1 did not answer"}, absl::StatusCode::kUnavailable);
}

TEST_CASE("processes gather texts, and can cancel the wait for one that never comes", "[threads]") {
  const auto body = [](const Processes& processes) -> absl::Status {
    for (const int length : {0, 983, 984, 985, 5000}) {
      const std::vector<std::string> each = {"", "short", std::string(length, 'x') + "y"};
      ABSL_ASSIGN_OR_RETURN(const auto texts, processes.Gather(each[processes.rank()]));
      if (texts != each) return absl::DataLossError("the texts are wrong");
    }
    return processes.rank() == 1 ? absl::OkStatus() : processes.Gather("").status();
  };
  const std::vector<absl::Status> statuses =
      InProcesses(3, body, {.cancelled = [] { return true; }});
  Ok(statuses[1]);
  CheckAll({statuses[0], statuses[2]}, {"rank 1 did not answer"}, absl::StatusCode::kUnavailable);
  CheckError(Processes::Over(nullptr).status(), {"the transport is null"});
}

TEST_CASE("each process feeds and fetches its own pieces, of any sizes", "[threads]") {
  const std::vector<int64_t> bounds = {0, 0, 2, 3};
  std::vector<Tensor> pieces(3);
  AllOk(InProcesses(3, [&](const Processes& processes) -> absl::Status {
    const int rank = processes.rank();
    TensorRefs own;
    for (const auto& [name, whole] : ThreePairs()) {
      own[name] = TensorRef::OwnPieces({Ok(whole.Slice(0, bounds[rank], bounds[rank + 1]))});
    }
    ABSL_ASSIGN_OR_RETURN(BoundRun run, Among(processes, PairLoss(3)).Bind(own, {{"each", {}}}));
    ABSL_RETURN_IF_ERROR(run.Run());
    pieces[rank] = Ok(run.OwnPieces("each"))[0];
    return absl::OkStatus();
  }));
  CHECK(pieces[0].size() == 0);
  CheckClose(pieces[1], {{2}, {1.052614, 0.525648}});
  CheckClose(pieces[2], {{1}, {1.387339}});
}

TEST_CASE("pieces that are fed as partial are added, and ones that do not fit are refused",
          "[threads]") {
  Graph graph({{"dp", 2}});
  const Var x = graph.Input("x", DType::kF32, {"n"});
  graph.Output("y", x * x);
  std::vector<Tensor> squares(2);
  const auto body = [&](const Processes& processes) {
    const int rank = processes.rank();
    const Session session = Among(processes, graph);
    const Tensor term = Array{{2}, {1.0 + rank, 10.0 * rank}}.ToTensor();
    squares[rank] = Ok(Tensor::Allocate(DType::kF32, {2}));
    Ok(Ok(session.Bind({{"x", TensorRef::OwnPieces({term}, {"dp"})}},
                       {{"y", TensorRef::OwnPieces({squares[rank]})}}))
           .Run());
    const Tensor misfit = Ok(term.Slice(0, 0, 1 + rank));
    return session.Bind({{"x", TensorRef::OwnPieces({misfit})}}, {{"y", {}}}).status();
  };
  CheckAll(InProcesses(2, body), {"x (input): position 1 has a piece of shape [2]", "[1]"});
  for (const Tensor& square : squares) CheckClose(square, {{2}, {9, 100}});
}

TEST_CASE("processes take contiguous positions, and share out their host's GPUs", "[threads]") {
  std::vector<std::pair<int, int>> positions(3);
  std::vector<std::vector<std::string>> devices(3);
  AllOk(InProcesses(3, [&](const Processes& processes) {
    positions[processes.rank()] = processes.PositionsOf(5);
    devices[processes.rank()] = processes.DealGpus(5, 2 + 3 * processes.rank());
    return absl::OkStatus();
  }));
  CHECK(positions == std::vector<std::pair<int, int>>{{0, 2}, {2, 4}, {4, 5}});
  CHECK(devices[0].empty());
  CHECK(devices[1] == std::vector<std::string>{"cuda:0", "cuda:0", "cuda:1", "cuda:1", "cuda:2"});
  CHECK(devices[2] == std::vector<std::string>{"cuda:0", "cuda:1", "cuda:2", "cuda:3", "cuda:4"});
}

}  // namespace
}  // namespace plait::test
