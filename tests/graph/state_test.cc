// State stays in its shards between runs, and a run writes only past its filled length.
#include <algorithm>
#include <atomic>
#include <stop_token>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/passes/passes.h"
#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

// Keeps twice each row that it is given. Its output "count" does not depend on the state.
Graph Ledger(const Placement& placement = {}) {
  Graph graph({{"a", 2}, {"b", 2}});
  const Var rows = graph.Input("rows", DType::kF32, {3, "count"}, {{"a", Shard{1}}});
  const Var length = graph.Input("length", DType::kI64, {});
  const Var kept = graph.State("kept", DType::kF32, {3, "capacity"}, placement);
  graph.Output("all", append(kept, rows * 2, length, {1}));
  graph.Output("count", size(graph, "count"));
  return graph;
}

// Returns [3, N], where each of the three rows is `values` times its number.
Array Thrice(const std::vector<double>& values) {
  return Array::Tabulate({3, std::ssize(values)}, [&](const Index& at) {
    return static_cast<double>(at[0] + 1) * values[at[1]];
  });
}

absl::StatusOr<Tensor> Write(const Session& session, const State& state, int64_t length,
                             const std::vector<double>& values, const RunOptions& options = {},
                             const std::string& output = "all") {
  const TensorRefs inputs = {{"rows", Thrice(values).ToTensor()},
                             {"length", Ok(Tensor::Of<int64_t>({}, {length}))}};
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session.Bind(inputs, {{output, {}}}, {}, state));
  ABSL_RETURN_IF_ERROR(run.Run(options));
  return run.Output(output);
}

TEST_CASE("each state keeps its own rows between runs, however it is placed", "[anywhere]") {
  for (const Placement& placement :
       {Placement(), Placement{{"a", Shard{0}}}, Placement{{"a", Shard{1}}, {"b", Shard{0}}},
        Placement{{"a", Shard{0}}, {"b", Shard{0}}}, Placement::Pinned(3)}) {
    const Session session = SessionOf(Ledger(placement));
    const State first = Ok(session.NewState({{"capacity", 5}}));
    const State second = Ok(session.NewState({{"capacity", 5}}));
    Hook shaker = Shaker(1);
    Ok(Write(session, first, 0, {1, 2}, {}, "count"));
    CheckClose(Ok(Write(session, second, 0, {7, 8})), Thrice({14, 16, 0, 0, 0}), 0);
    const int plans = session.cache_stats().plans;
    CheckClose(Ok(Write(session, first, 2, {3, 4}, {.observers = {&shaker}})),
               Thrice({2, 4, 6, 8, 0}), 0);
    CHECK(session.cache_stats().plans == plans);
    CheckClose(Ok(Write(session, first, 4, {5})), Thrice({2, 4, 6, 8, 10}), 0);
  }
}

TEST_CASE("a full cache is an error, and a failed run keeps the filled rows", "[anywhere]") {
  const Session session = SessionOf(Ledger({{"a", Shard{1}}}));
  const State state = Ok(session.NewState({{"capacity", 3}}));
  Ok(Write(session, state, 0, {1, 2}));
  CheckError(Write(session, state, 2, {3, 4}).status(),
             {"all (append", "the cache is full", "room for 3 rows, not for 2 more after 2"});
  CheckError(Write(session, state, -1, {3}).status(), {"the length cannot be -1"});
  CheckError(Write(session, state, 0, {1, 2, 3, 4}).status(), {"do not fit a cache of shape"});

  std::stop_source stop;
  std::atomic<int> appends = 0;
  Hook cancel([&](const Step& step) {
    if (step.kernel == "append" && ++appends == 2) stop.request_stop();
  });
  const RunOptions cancelled{.observers = {&cancel}, .stop = stop.get_token()};
  CHECK(absl::IsCancelled(Write(session, state, 2, {9}, cancelled).status()));
  CheckClose(Ok(Write(session, state, 2, {3})), Thrice({2, 4, 6}), 0);
}

TEST_CASE("a graph file keeps its states, and a run without one starts from zeros") {
  const Graph graph = Ok(ParseGraph(Ok(FormatGraph(Ledger({{"b", Shard{0}}})))));
  CHECK(graph.states().at(0).placement == Placement{{"b", Shard{0}}});
  const Session session = Ok(Compile(graph.Copy(), {.dims = {{"capacity", 3}}}));
  Ok(Write(session, {}, 0, {1}));
  CheckClose(Ok(Write(session, {}, 1, {2})), Thrice({0, 4, 0}), 0);
}

TEST_CASE("a state must suit its session, its run and the memory limit") {
  const Session session = Ok(Compile(Ledger(), {.max_memory = 1 << 20}));
  CheckError(session.NewState().status(), {"kept (state)", "\"capacity\" has no size"});
  CheckError(session.NewState({{"capacity", 30000}}).status(), {"the states need", "memory limit"},
             absl::StatusCode::kResourceExhausted);
  const State state = Ok(session.NewState({{"capacity", 4}}));
  CheckError(Write(SessionOf(Ledger()), state, 0, {1}).status(), {"another session"});
  CheckError(session.Bind({}, {}, {{"capacity", 5}}, state).status(), {"is 4 in the state, not 5"});

  Graph graph = Ledger();
  graph.Output("old", -Ok(graph.Find("kept")));
  CheckError(Compile(graph).status(), {"kept (state)", "nothing else may read it"});
}

TEST_CASE("the verifier refuses a race on state, and a write that is no update") {
  Graph graph = Ledger({{"a", Shard{0}}});
  graph.Output("gathered", redistribute(Ok(graph.Find("all")), {}));
  const internal::Mesh mesh = Ok(internal::Mesh::Create(graph.mesh()));
  const DimSizes sizes = {{"count", 2}, {"capacity", 5}};
  internal::Plan plan = Ok(Schedule(Ok(Prepare(graph.program(), sizes, mesh)), mesh,
                                    {std::vector<internal::Device>(4)}, 2))
                            .plan;
  const auto write = std::ranges::find(plan.instructions, "append", &internal::Instruction::name);
  std::string fault;
  SECTION("a read that does not wait for the append") {
    const auto is_wait = [](const auto& x) { return x.kind == internal::Instruction::Kind::kWait; };
    plan.instructions.erase(std::remove_if(write, plan.instructions.end(), is_wait),
                            plan.instructions.end());
    fault = "(append on comp node";
  }
  SECTION("an overwrite") {
    write->inputs.erase(write->inputs.begin());
    fault = "overwrites state";
  }
  CheckError(Verify(plan), {fault}, absl::StatusCode::kInternal);
}

}  // namespace
}  // namespace plait::test
