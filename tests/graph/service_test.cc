// What a long-running host program counts on.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <ctime>
#include <filesystem>
#include <future>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/runtime/cpu/machine.h"
#include "plait/tests/ops/reference.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

Graph Scorer() {
  Graph graph({{"dp", 2}, {"tp", 2}});
  const Var x = graph.Input("x", DType::kF32, {"rows", 8}, {{"dp", Shard{0}}});
  const Var w =
      graph.Param("w", DType::kF32, {8, 4}, {{{"tp", Shard{0}}}, "", Random({8, 4}, 1).ToTensor()});
  graph.Output("y", softmax(matmul(x, w)));
  return graph;
}

TensorMap Rows(int64_t count, unsigned seed = 0) {
  return {{"x", Random({count, 8}, seed).ToTensor()}};
}

// Holds a run at its first step until it is opened.
class Gate final : public Observer {
 public:
  void Before(const Step& /*step*/) override {
    reached_ = true;
    reached_.notify_all();
    open_.wait(false);
  }
  void AwaitRun() const { reached_.wait(false); }
  void Open() {
    open_ = true;
    open_.notify_all();
  }

 private:
  std::atomic<bool> reached_ = false;
  std::atomic<bool> open_ = false;
};

TEST_CASE("concurrent runs of different shapes each equal their serial result", "[threads]") {
  // The second session keeps dropping the plans and arenas that other threads have just used.
  for (const int64_t cache_bytes : {1 << 30, 2 << 20}) {
    const Session session = Ok(Compile(Scorer(), {.threads = 3, .cache_bytes = cache_bytes}));
    std::vector<TensorMap> inputs;
    std::vector<Tensor> serial(16);
    for (unsigned i = 0; i < 16; ++i) {
      serial[i] = RunOnce(Scorer(), inputs.emplace_back(Rows(1 + i % 7, i)), 3).at("y");
    }
    std::atomic<int> right = 0;
    {
      std::vector<std::jthread> clients(8);
      for (int client = 0; client < 8; ++client) {
        clients[client] = std::jthread([&, client] {
          for (int i = client; i < client + 200; ++i) {
            absl::StatusOr<BoundRun> run = session.Bind(inputs[i % 16]);
            const bool ran =
                run.ok() && (i % 2 == 0 ? run->Run().ok() : run->Start().ok() && run->Wait().ok());
            right += ran && SameBits(Ok(run->Outputs()).at("y"), serial[i % 16]) ? 1 : 0;
          }
        });
      }
    }
    CHECK(right == 8 * 200);
  }
}

TEST_CASE("runs that share their kernels' work are right, whenever others are cancelled",
          "[threads]") {
  Graph graph({{"dp", 2}});
  const Var x = graph.Input("x", DType::kF32, {160, 128}, {{"dp", Shard{0}}});
  const Var y = softmax(matmul(x, x, {.transpose_b = true}), {.scale = 0.01});
  graph.Output("dx", grad(clip_loss(y, y, constant(graph, 100.0)), {x})[0]);
  const TensorMap inputs = {{"x", Random({160, 128}, 1).ToTensor()}};
  const Session session = Ok(Compile(graph, {.threads = 4}));
  const Tensor want = Ok(session.Run(inputs)).at("dx");

  constexpr int kClients = 3;
  constexpr int kRuns = 12;
  std::atomic<int> sound = 0;
  {
    std::vector<std::jthread> clients(kClients);
    for (std::jthread& client : clients) {
      client = std::jthread([&, run = Ok(session.Bind(inputs))]() mutable {
        for (int i = 0; i < kRuns; ++i) {
          const bool cancel = i % 2 == 0;
          std::stop_source stop;
          if (!run.Start({.stop = stop.get_token()}).ok()) return;
          if (cancel) {
            std::this_thread::sleep_for(std::chrono::microseconds(20 << i));
            stop.request_stop();
          }
          const absl::Status status = run.Wait();
          const bool right = status.ok() && SameBits(run.Outputs()->at("dx"), want);
          sound += right || (cancel && absl::IsCancelled(status)) ? 1 : 0;
        }
      });
    }
  }
  CHECK(sound == kClients * kRuns);
}

TEST_CASE("plans and arenas stay under the cap, and the plans in use are kept") {
  Graph graph;
  Var x = graph.Input("x", DType::kF32, {"rows", 8});
  graph.Output("y", exp(sin(cos(x))));
  for (const int64_t cap : {0, 100 << 10, 1 << 20, 1 << 30}) {
    int planned = 0;
    const auto count_plans = [&](LogLevel /*level*/, std::string_view message) {
      planned += message.starts_with("planned") ? 1 : 0;
    };
    const Session session = Ok(Compile(graph, {.cache_bytes = cap, .log = count_plans}));
    const Tensor rows = Rows(2000).at("x");
    CacheStats most{};
    for (int64_t n = 2000; n >= 1; --n) {
      for (const int64_t count : {n, int64_t{0}}) {
        Ok(session.Run({{"x", Ok(rows.Slice(0, 0, count))}}));
      }
      most = {std::max(most.plans, session.cache_stats().plans),
              std::max(most.bytes, session.cache_stats().bytes)};
    }
    CHECK(most.bytes <= cap);
    CHECK(most.bytes >= std::min<int64_t>(cap / 2, 128'000));
    CHECK(most.plans <= 256);
    CHECK(planned == (cap == 0 ? 4000 : 2001));
  }
}

TEST_CASE("a session describes itself, and is warm after a warm-up") {
  std::vector<std::string> log;
  const Session session = Ok(
      Compile(Scorer(),
              {.log = [&](LogLevel /*level*/, std::string_view line) { log.emplace_back(line); }}));
  CHECK(session.inputs().at(0).shape == std::vector<Dim>{"rows", 8});
  CHECK(session.outputs() == std::vector<std::string>{"y"});
  const PlanReport needs = Ok(session.Explain({{"rows", 5}}));
  CHECK(needs.inputs.at(0).pieces == std::vector<Shape>{{3, 8}, {3, 8}, {2, 8}, {2, 8}});
  CHECK(needs.outputs.at(0).shape == Shape{5, 4});

  Ok(session.WarmUp({{"rows", 5}}));
  const CacheStats warm = session.cache_stats();
  CHECK(warm.bytes > needs.workspace_bytes);
  Ok(session.Run(Rows(5)));
  CHECK(session.cache_stats().bytes == warm.bytes);
  REQUIRE(log.size() == 2);
  CHECK(log[1].find("rows=5") != std::string::npos);

  CheckError(session.WarmUp(), {"rows"});
  CheckError(session.Explain({{"row", 5}}).status(), {"\"row\"", "rows"});
  CheckError(session.WarmUp({{"rows", int64_t{1} << 40}}), {"memory limit"},
             absl::StatusCode::kResourceExhausted);
  CheckError(Ok(Compile(Scorer(), {.dims = {{"rows", 2}}})).WarmUp({{"rows", 3}}), {"fixed at 2"});
}

TEST_CASE("a bound run outlives its session and its graph") {
  const Array x = Random({3, 8}, 2);
  BoundRun run =
      Ok(Ok(Compile(Scorer())).Bind({{"x", x.ToTensor(DType::kF64)}, {"ignored", Tensor()}}));
  Ok(run.Run());
  CheckClose(Ok(run.Outputs()).at("y"),
             reference::Softmax({reference::MatMul(x, Random({8, 4}, 1))}));
}

TEST_CASE("idle workers do not spin", "[threads]") {
  const Session session = Ok(Compile(Scorer(), {.threads = 4}));
  Ok(session.Run(Rows(9)));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  CHECK(std::clock() - before < CLOCKS_PER_SEC / 20);
}

TEST_CASE("the threads follow the cgroup's quota, not the host's cores") {
  const ScratchFolder own;
  const ScratchFolder parent;
  const auto threads = [&] {
    return internal::cpu::ThreadsWithin(64, std::vector{own / "", parent / ""});
  };
  own.Write("cpu.max", "max 100000\n");
  CHECK(threads() == 64);
  parent.Write("cpu.max", "200000 100000\n");
  CHECK(threads() == 2);
  own.Write("cpu.cfs_quota_us", "50000\n");
  own.Write("cpu.cfs_period_us", "100000\n");
  CHECK(threads() == 1);
}

TEST_CASE(
    "after a fork the child gets an error and may destroy the session, and the parent goes on") {
  std::optional<Session> session = Ok(Compile(Scorer(), {.threads = 3}));
  std::optional<BoundRun> run = Ok(session->Bind(Rows(9)));
  const Tensor want = Ok(session->Run(Rows(9))).at("y");
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(session->Run(Rows(9)).status()) &&
                         absl::IsFailedPrecondition(run->Run());
    run.reset();
    session.reset();
    const absl::StatusOr<TensorMap> again = Ok(Compile(Scorer(), {.threads = 3})).Run(Rows(9));
    _exit(refused && again.ok() && SameBits(again->at("y"), want) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(SameBits(Ok(session->Run(Rows(9))).at("y"), want));
}

TEST_CASE("sessions that share threads start no more, and a child of fork needs its own") {
  const auto count_threads = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  };
  const Tensor want = Ok(Ok(Compile(Scorer(), {.threads = 3})).Run(Rows(9))).at("y");
  std::optional<SessionOptions> options = SessionOptions{.shared_threads = SharedThreads(3)};
  std::optional<Session> first = Ok(Compile(Scorer(), *options));
  const int64_t with_one = count_threads();
  std::optional<Session> second = Ok(Compile(Scorer(), *options));
  CHECK(count_threads() <= with_one);
  first.reset();

  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(Compile(Scorer(), *options).status());
    second.reset();
    options.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  options.reset();
  CHECK(SameBits(Ok(second->Run(Rows(9))).at("y"), want));
}

TEST_CASE("cancelling a blocked run ends that run only", "[threads]") {
  const Session session = Ok(Compile(Scorer(), {.threads = 1}));
  const Tensor want = Ok(session.Run(Rows(9))).at("y");
  std::stop_source stop;
  Gate gate;
  {
    BoundRun run = Ok(session.Bind(Rows(9, 1)));
    std::promise<absl::Status> told;
    Ok(run.Start({.observers = {&gate}, .stop = stop.get_token()},
                 [&](const absl::Status& status) { told.set_value(status); }));
    gate.AwaitRun();
    CHECK_FALSE(run.Outputs().ok());
    CHECK(SameBits(Ok(session.Run(Rows(9))).at("y"), want));
    stop.request_stop();
    gate.Open();
    CheckError(told.get_future().get(), {"cancelled"}, absl::StatusCode::kCancelled);
    CheckError(run.Wait(), {"cancelled"}, absl::StatusCode::kCancelled);
  }
  CHECK(SameBits(Ok(session.Run(Rows(9))).at("y"), want));
}

TEST_CASE("a run that waits for a thread loses that time from its timeout", "[threads]") {
  const Session session = Ok(Compile(Scorer(), {.threads = 1}));
  Gate gate;
  BoundRun first = Ok(session.Bind(Rows(9)));
  BoundRun second = Ok(session.Bind(Rows(9)));
  Ok(first.Start({.observers = {&gate}}));
  gate.AwaitRun();
  Ok(second.Start({std::chrono::milliseconds(20)}));
  std::this_thread::sleep_for(std::chrono::milliseconds(21));
  gate.Open();
  CheckError(second.Wait(), {"timeout of 0.02 s"}, absl::StatusCode::kDeadlineExceeded);
  Ok(first.Wait());
}

TEST_CASE("a started run keeps to the session's threads, and its failure to itself", "[threads]") {
  BoundRun run = Ok(Ok(Compile(Scorer(), {.threads = 1})).Bind(Rows(9)));
  const auto captured = std::make_shared<int>();
  int on_caller = 0;
  for (int i = 0; i < 200; ++i) {
    Ok(run.Start(
        {}, [&, captured, caller = std::this_thread::get_id()](const absl::Status& /*status*/) {
          on_caller += std::this_thread::get_id() == caller ? 1 : 0;
        }));
    Ok(run.Wait());
  }
  CHECK(on_caller == 0);
  CHECK(captured.use_count() == 1);
  Ok(run.Start({std::chrono::nanoseconds(1)}));
  Ok(run.Run());
}

// Each of these kernels would take hours.
TEST_CASE("a run stops in the middle of a long kernel", "[threads]") {
  for (const bool loss : {false, true}) {
    Graph graph;
    const int64_t rows = loss ? 1 << 22 : 1 << 12;
    const int64_t width = loss ? 1 << 6 : 1 << 24;
    const Var x = graph.Input("x", DType::kF32, {rows, width});
    graph.Output(
        "y", loss ? clip_loss(x, x, constant(graph, 1.0)) : matmul(x, x, {.transpose_b = true}));
    float one = 1;
    const Tensor ones = Ok(Tensor::Borrow(&one, DType::kF32, {rows, width}, {0, 0}));
    const Session session = Ok(Compile(graph, {.threads = 2, .max_memory = int64_t{1} << 50}));
    BoundRun run =
        Ok(session.Bind({{"x", TensorRef::InPieces({rows, width}, {ones})}}, {{"y", {}}}));
    CheckError(run.Run({std::chrono::milliseconds(200)}), {"timeout"},
               absl::StatusCode::kDeadlineExceeded);

    std::stop_source stop;
    Ok(run.Start({.stop = stop.get_token()}));
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    stop.request_stop();
    CheckError(run.Wait(), {"cancelled"}, absl::StatusCode::kCancelled);
  }
}

}  // namespace
}  // namespace plait::test
