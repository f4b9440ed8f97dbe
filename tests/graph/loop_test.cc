#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

TensorMap Counting(int64_t n) {
  const auto value = [](const Index& i) { return static_cast<double>(i[0] + 1); };
  return {{"x", Array::Tabulate({n}, value).ToTensor()}};
}

Var ElementOf(Graph& graph, Var x, const std::string& index) {
  return gather(x, size(graph, index));
}

TEST_CASE("a branch that is not taken may have shapes that do not fit") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"n"});
  const Var pairs = sum(reshape(x, {"=n/2", 2}), {{1}});
  graph.Output("y", loop({pairs}, {-x}, {"=n-n/2*2"})[0]);
  const Session session = SessionOf(Ok(ParseGraph(Ok(FormatGraph(graph)))));
  CheckClose(Ok(session.Run(Counting(4))).at("y"), {{2}, {3, 7}});
  CheckClose(Ok(session.Run(Counting(3))).at("y"), {{3}, {-1, -2, -3}});
}

TEST_CASE("a loop carries values, grows them and has their gradients, for any count") {
  Graph graph({{"w", 2}});
  const Var x = graph.Input("x", DType::kF32, {"n"}, {{"w", Shard{0}}});
  const Var product = carried(graph, "i", {}) * ElementOf(graph, x, "i");
  const Var all = concat({carried(graph, "i", {"i"}, DType::kF32, 1), reshape(product, {1})}, 0);
  const std::vector<Var> last =
      loop({constant(graph, 1), slice(x, {0, 0, 0})}, {product, all}, {"n", "i"});
  CHECK(last[1].shape() == std::vector<Dim>{"n"});
  graph.Output("all", last[1]);
  graph.Output("dx", grad(last[0], {x})[0]);
  const Session session = SessionOf(graph);
  const TensorMap got = Ok(session.Run(Counting(4)));
  CheckClose(got.at("all"), {{4}, {1, 2, 6, 24}});
  CheckClose(got.at("dx"), {{4}, {24, 12, 8, 6}});
  CheckClose(Ok(session.Run(Counting(0))).at("all"), {{0}, {}});
}

TEST_CASE("the count of an inner loop may depend on the turn of the outer one") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"n"});
  const Var before = carried(graph, "i", {});
  const Var inner =
      loop({before}, {carried(graph, "j", {}) + ElementOf(graph, x, "j")}, {"i", "j"})[0];
  graph.Output("y", loop({constant(graph, 0)}, {inner}, {"n", "i"})[0]);
  CheckClose(RunOnce(graph, Counting(4)).at("y"), {{}, {1 + 3 + 6}});
}

TEST_CASE("rows are not independent if their number decides a branch") {
  for (const std::string dim : {"rows", "width"}) {
    Graph graph;
    const Var x = graph.Input("x", DType::kF32, {"rows", "width"});
    graph.Output("y", loop({x}, {-x}, {"=" + dim + "-2"})[0]);
    const RowAxis y = Ok(FindRowAxes(graph, {"x"}, {{"rows", 5}, {"width", 3}})).at("y");
    CHECK(y.mixed_by.empty() == (dim == "width"));
  }
}

TEST_CASE("mistakes in loops are named") {
  const auto status = [](const std::function<Var(Graph&, Var)>& build) {
    Graph graph;
    graph.Output("y", build(graph, graph.Input("x", DType::kF32, {"n"})));
    const absl::StatusOr<Session> session = Compile(graph, {.threads = 1});
    return session.ok() ? session->Run(Counting(2)).status() : session.status();
  };
  CheckError(status([](Graph&, Var x) { return loop({x}, {sum(x)}, {"n"})[0]; }), {"rank"});
  CheckError(status([](Graph&, Var x) { return loop({x}, {x, x}, {1})[0]; }), {"3 inputs"});
  CheckError(status([](Graph& g, Var) { return carried(g, "i", {}); }), {"outside its loop"});
  CheckError(status([](Graph& g, Var x) {
               return loop({x}, {carried(g, "i", {"n"}, DType::kF32, 1)}, {"n", "i"})[0];
             }),
             {"no output 1"});
  CheckError(status([](Graph& g, Var x) {
               return loop({x}, {-carried(g, "i", {"n"})}, {"=n*1000000", "i"})[0];
             }),
             {"2000000 turns", "limit"}, absl::StatusCode::kResourceExhausted);
}

}  // namespace
}  // namespace plait::test
