// Steps that would spoil the params, and params that have no gradient.
#include <cmath>
#include <limits>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/processes.h"

namespace plait::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The param w and the input x have three elements each, split over the mesh.
struct Toy {
  Toy(int64_t positions, DType dtype, const std::vector<double>& start = {1, 1, 1})
      : graph({{"dp", positions}}),
        x(graph.Input("x", dtype, {3}, {{"dp", Shard{0}}})),
        w(graph.Param("w", dtype, {3}, {{{"dp", Shard{0}}}, "", Array{{3}, start}.ToTensor()})) {
    graph.Output("x", x);
  }

  void Optimise(bool adam, Var loss, const DescentOptions& descent) const {
    (adam ? adamw(loss, {w}, descent) : sgd(loss, {w}, descent, {0.5})).Named("trainer");
  }

  static TensorMap Feed(double last) { return {{"x", Array{{3}, {1, 1, last}}.ToTensor()}}; }

  Graph graph;
  Var x;
  Var w;
};

// A good step, a bad one and a good one must end as two good ones do.
void CheckStepIsRefused(const Toy& toy, double bad, const std::vector<std::string>& words) {
  const Session session = SessionOf(toy.graph);
  const Session unbroken = SessionOf(toy.graph);
  Ok(session.Run(Toy::Feed(1)));
  CheckError(session.Run(Toy::Feed(bad)).status(), words, absl::StatusCode::kAborted);
  Ok(session.Run(Toy::Feed(1)));
  for (int step = 0; step < 2; ++step) Ok(unbroken.Run(Toy::Feed(1)));
  const TensorMap params = Ok(session.Params());
  for (const auto& [name, want] : Ok(unbroken.Params())) CHECK(SameBits(params.at(name), want));
}

TEST_CASE("a step whose loss or gradient is not finite changes no param", "[anywhere]") {
  const int64_t positions = GENERATE(1, 4);
  const auto [dtype, adam, clip_norm] =
      GENERATE(table<DType, bool, double>({{DType::kF32, false, 0},
                                           {DType::kF32, true, 1},
                                           {DType::kBF16, true, 0},
                                           {DType::kF16, false, 1}}));
  const DescentOptions descent{.lr = 0.01, .clip_norm = clip_norm};

  const Toy offset(positions, dtype);  // Its gradient is finite whatever x is.
  offset.Optimise(adam, sum(offset.w + offset.x), descent);
  for (const double bad : {kNan, -kInf}) {
    CheckStepIsRefused(offset, bad, {"trainer (", "the loss is not finite"});
  }
  const Toy root(positions, dtype);  // Its loss is finite at 0, where its gradient is not.
  root.Optimise(adam, sum(sqrt(root.w * root.x)), descent);
  CheckStepIsRefused(root, 0,
                     {"trainer (", clip_norm > 0 ? "norm of the gradients" : "gradient of w"});
}

TEST_CASE("a step that overflows changes no param, and a large one that does not is taken",
          "[anywhere]") {
  const int64_t positions = GENERATE(1, 2);
  const auto linear = [&](DType dtype, bool adam, const DescentOptions& descent) {
    Toy toy(positions, dtype);
    toy.Optimise(adam, sum(toy.w * toy.x), descent);
    return toy;
  };
  CheckStepIsRefused(linear(DType::kF32, false, {.lr = 4}), 1e38, {"step of w overflows"});
  CheckStepIsRefused(linear(DType::kF16, false, {.lr = 1.5}), 60000, {"step of w overflows"});
  // Only the variance overflows, which would stop the element for good.
  CheckStepIsRefused(linear(DType::kF32, true, {}), 1e30, {"step of w overflows"});
  CheckStepIsRefused(linear(DType::kF32, false, {.clip_norm = 1}), 1e30, {"norm of the gradients"});

  const Session session = SessionOf(linear(DType::kF32, false, {.lr = 1e-30}).graph);
  Ok(session.Run(Toy::Feed(3e30)));
  CheckClose(Ok(session.Params()).at("w"), {{3}, {1, 1, -2}});
}

TEST_CASE("AdamW trains the finite elements of a param that holds an infinity", "[anywhere]") {
  const Toy toy(2, GENERATE(DType::kF32, DType::kBF16), {0, -kInf, 0});
  toy.Optimise(true, sum(exp(toy.w)), {.lr = 0.25});
  const Session session = SessionOf(toy.graph);
  Ok(session.Run(Toy::Feed(1)));
  CheckClose(Ok(session.Params()).at("w"), {{3}, {-0.25, -kInf, -0.25}});
  Ok(session.Run(Toy::Feed(1)));
}

TEST_CASE("an update may bring no NaN, and one along a gradient no infinity", "[anywhere]") {
  const int64_t positions = GENERATE(1, 4);
  const DType dtype = GENERATE(DType::kF32, DType::kF16, DType::kBF16);
  Toy descent(positions, dtype);
  descent.graph.Update(descent.w, descent.w - grad(sum(descent.w * descent.x), {descent.w})[0]);
  for (const double bad : {kNan, kInf}) {
    CheckStepIsRefused(descent, bad, {"w (update)", "not finite"});
  }

  Toy total(positions, dtype, {kNan, -kInf, 0});
  total.graph.Update(total.w, total.w + total.x);
  const Session session = SessionOf(total.graph);
  Ok(session.Run(Toy::Feed(kInf)));
  CheckError(session.Run(Toy::Feed(-kInf)).status(), {"w (update)", "NaN"},
             absl::StatusCode::kAborted);
  CheckClose(Ok(session.Params()).at("w"), {{3}, {kNan, -kInf, kInf}});
}

TEST_CASE("a hand-written step is refused if its loss is not finite", "[anywhere]") {
  Toy toy(GENERATE(1, 4), GENERATE(DType::kF32, DType::kBF16));
  const Var loss = sum(toy.w + toy.x).Named("cost");  // Its gradient is finite whatever x is.
  toy.graph.Update(toy.w, toy.w - grad(loss, {toy.w})[0]);
  for (const double bad : {kNan, kInf}) {
    CheckStepIsRefused(toy, bad, {"cost", "the loss is not finite"});
  }
}

TEST_CASE("a warm-up passes even if a step on zeros is not finite", "[anywhere]") {
  const Toy toy(2, DType::kF32);
  toy.Optimise(false, sum(toy.w / toy.x), {.lr = 0.25});
  const Session session = SessionOf(toy.graph);
  Ok(session.WarmUp());
  Ok(session.Run(Toy::Feed(0.5)));
  CheckClose(Ok(session.Params()).at("w"), {{3}, {0.75, 0.75, 0.5}});
}

TEST_CASE("a gradient that is not finite in one process changes the params of none", "[threads]") {
  const Toy toy(3, DType::kF32);
  toy.Optimise(true, sum(sqrt(toy.w * toy.x)), {});
  std::vector<TensorMap> params(3);
  for (const absl::Status& status : InProcesses(3, [&](const Processes& processes) {
         const Session session = Ok(Compile(toy.graph, {.processes = processes}));
         absl::Status refusal = session.Run(Toy::Feed(0)).status();
         params[processes.rank()] = Ok(session.Params());
         return refusal;
       })) {
    CheckError(status, {"rank 2: trainer (adamw", "gradient of w"}, absl::StatusCode::kAborted);
  }
  for (const TensorMap& kept : params) {
    CheckClose(kept.at("w"), {{3}, {1, 1, 1}}, 0);
    CheckClose(kept.at("optimiser.w.steps"), {{}, {0}}, 0);
  }
}

TEST_CASE("a param that the loss does not depend on stays as it is", "[anywhere]") {
  const int64_t positions = GENERATE(1, 2);
  const double decay = GENERATE(0.0, 0.5);
  const bool adam = GENERATE(false, true);
  Graph graph({{"dp", positions}});
  const auto ones = [&](const char* name) {
    return graph.Param(name, DType::kF32, {2}, {.value = Array{{}, {1}}.ToTensor()});
  };
  const std::vector<Var> params = {ones("w"), ones("unused"), ones("stopped")};
  const Var loss = sum(params[0] * stop_grad(params[2]));
  const DescentOptions descent{.lr = 0.1, .weight_decay = decay};
  graph.Output("norm", adam ? adamw(loss, params, descent) : sgd(loss, params, descent));
  const Session session = SessionOf(graph);
  CheckClose(Ok(session.Run({})).at("norm"), {{}, {std::sqrt(2)}});
  const TensorMap after = Ok(session.Params());
  CheckClose(after.at("w"), {{2}, std::vector(2, 0.9 - 0.1 * decay)});
  for (const char* name : {"unused", "stopped"}) CheckClose(after.at(name), {{2}, {1, 1}}, 0);
}

}  // namespace
}  // namespace plait::test
