#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/allocations.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

Graph ShardedBlock(int64_t comp_nodes) {
  Graph graph({{"dp", comp_nodes}});
  const Var x = graph.Input("x", DType::kF32, {600, 64}, {{"dp", Shard{0}}});
  const Var gamma = graph.Param("gamma", DType::kF32, {64}, {.value = Random({64}, 1).ToTensor()});
  graph.Output("dgamma", grad(mean(tanh(softmax(rms_norm(x, gamma))) * x), {gamma})[0]);
  return graph;
}

TensorMap BlockInputs() { return {{"x", Random({600, 64}, 2).ToTensor()}}; }

TEST_CASE("memory is not reused under a slow reader") {
  // Comp node 0 needs no more than two buffers, so the third value takes the bytes of the first.
  Graph graph({{"mesh", 2}});
  const Var first = -graph.Input("x", DType::kF32, {1000}, Placement::Pinned(0));
  graph.Output("copied", copy(first, 1));
  graph.Output("later", sin(cos(exp(first))));
  REQUIRE(Ok(Explain(graph)).workspace_bytes < int64_t{3} * 4000);

  Hook slow_reader([](const Step& step) {
    if (step.comp_node == 1) std::this_thread::sleep_for(std::chrono::milliseconds(30));
  });
  const Array x = Random({1000}, 1);
  const TensorMap outputs = Ok(
      Ok(Compile(graph, {.threads = 2})).Run({{"x", x.ToTensor()}}, {.observers = {&slow_reader}}));
  CheckClose(outputs.at("copied"), Array::Tabulate({1000}, [&](const Index& i) { return -x[i]; }));
}

TEST_CASE("a failure at any step comes back by name, and the next run works") {
  BoundRun run = Ok(Ok(Compile(ShardedBlock(3), {.threads = 3})).Bind(BlockInputs()));
  const Tensor want = RunOnce(ShardedBlock(3), BlockInputs(), 3).at("dgamma");
  std::atomic<int> steps = 1;
  for (int victim = 0; victim < steps; ++victim) {
    std::string node;
    bool refusing = false;
    Hook saboteur([&](const Step& step) {
      if (step.index != victim) return;
      steps = step.count;
      node = step.node;
      if (refusing) throw std::bad_alloc();
      throw std::runtime_error("injected");
    });
    const absl::Status status = run.Run({.observers = {&saboteur}});
    CheckError(status, {node, "injected"}, absl::StatusCode::kAborted);
    refusing = true;
    CheckError(run.Run({.observers = {&saboteur}}), {node, "out of memory"},
               absl::StatusCode::kResourceExhausted);
    CHECK_FALSE(run.Outputs().ok());
    Ok(run.Run());
    CHECK(SameBits(Ok(run.Outputs()).at("dgamma"), want));
  }
  CHECK(steps > 20);
}

TEST_CASE("an allocation that is refused fails its call, and the next run works") {
  const TensorMap inputs = BlockInputs();
  const Tensor want = RunOnce(ShardedBlock(2), inputs, 1).at("dgamma");
  // With no room for plans, every run makes its own.
  const Session session = Ok(Compile(ShardedBlock(2), {.threads = 1, .cache_bytes = 0}));
  int refusals = 0;
  for (int64_t spared = 0;; spared += 1 + spared / 200) {
    RefuseAllocationAfter(spared);
    const absl::StatusOr<TensorMap> outputs = session.Run(inputs);
    RefuseAllocationAfter(-1);
    if (outputs.ok() && SameBits(outputs->at("dgamma"), want) && spared > 1000) break;
    if (outputs.ok()) continue;  // Some allocations are optional.
    CheckError(outputs.status(), {"out of memory"}, absl::StatusCode::kResourceExhausted);
    ++refusals;
  }
  CHECK(refusals > 300);
}

TEST_CASE("a run past its timeout stops, and the next run works") {
  const Session session = Ok(Compile(ShardedBlock(2)));
  Hook dawdler([](const Step&) { std::this_thread::sleep_for(std::chrono::milliseconds(5)); });
  CheckError(session.Run(BlockInputs(), {std::chrono::milliseconds(1), {&dawdler}}).status(),
             {"timeout"}, absl::StatusCode::kDeadlineExceeded);
  CHECK(session.Run(BlockInputs()).ok());
}

TEST_CASE("hundreds of comp nodes run on the calling thread alone") {
  std::atomic<bool> strayed = false;
  Hook watcher([&, caller = std::this_thread::get_id()](const Step&) {
    strayed = strayed || std::this_thread::get_id() != caller;
  });
  const TensorMap got = Ok(
      Ok(Compile(ShardedBlock(256), {.threads = 1})).Run(BlockInputs(), {.observers = {&watcher}}));
  CheckClose(got.at("dgamma"), Array::Of(RunOnce(ShardedBlock(1), BlockInputs()).at("dgamma")));
  CHECK_FALSE(strayed);
}

TEST_CASE("a warm run allocates nothing") {
  const int64_t at_first = AllocationCount();
  BoundRun run = Ok(Ok(Compile(ShardedBlock(2), {.threads = 4})).Bind(BlockInputs()));
  const int64_t before = AllocationCount();
  const bool ran = run.Run().ok();
  const int64_t after = AllocationCount();
  CHECK(ran);
  CHECK(before > at_first);
  CHECK(after == before);
}

}  // namespace
}  // namespace plait::test
