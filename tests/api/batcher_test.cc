// A batcher's answers must have the bits that a session gives each request alone.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <future>
#include <latch>
#include <limits>
#include <map>
#include <random>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/ir/program.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/random_graph.h"
#include "plait/tests/support/requests.h"

namespace plait::test {
namespace {

// A GPU's products of other sizes may round differently.
void CheckAsAlone(const Session& session, const Request& request, const Answer& answer) {
  const Answer alone = session.Run(request.inputs);
  REQUIRE(answer.status() == alone.status());
  if (!alone.ok()) return;
  CHECK(answer->size() == (request.outputs.empty() ? alone->size() : request.outputs.size()));
  for (const auto& [name, tensor] : *answer) {
    if (!Hardware().devices.empty()) {
      CheckClose(tensor, Array::Of(alone->at(name)), 1e-4);
    } else {
      CHECK(SameBits(tensor, alone->at(name)));
    }
  }
}

// Returns the batcher's counts after it has answered the requests together.
BatcherStats CheckTogether(const Session& session, const std::vector<Request>& requests,
                           int64_t max_rows = 0) {
  const Batcher batcher =
      Ok(Batcher::Create(session, {.max_rows = max_rows, .max_running = kOneAtATime}));
  const std::vector<Answer> answers = Together(batcher, requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    CheckAsAlone(session, requests[i], answers[i]);
  }
  return batcher.stats();
}

struct Positions {
  int64_t dp = 1, tp = 1, sp = 1;
};

// Builds graphs on tokens of shape [batch, length, 64].
class TokenGraph {
 public:
  static constexpr int64_t kFeatures = 64;
  static constexpr int64_t kIds = 40;
  static constexpr int kSteps = 20;

  explicit TokenGraph(Positions mesh = {})
      : graph({{"dp", mesh.dp}, {"tp", mesh.tp}, {"sp", mesh.sp}}) {
    const Placement rows = {{"dp", Shard{0}}, {"sp", Shard{1}}};
    const Var ids = graph.Input("ids", DType::kI64, {"batch", "length"}, rows);
    x = gather(Weight({kIds, kFeatures}), ids) +
        graph.Input("extra", DType::kF32, {"batch", "length", kFeatures}, rows);
  }

  static Request RequestOf(int64_t batch, int64_t length, unsigned seed) {
    return {{{"ids", Random({batch, length}, seed, 0, kIds).ToTensor(DType::kI32)},
             {"extra", Random({batch, length, kFeatures}, seed).ToTensor()}}};
  }

  Var Weight(const Shape& shape, Placement placement = {}) {
    const auto serial = static_cast<unsigned>(graph.params().size());
    return graph.Param(
        "w" + std::to_string(serial), DType::kF32, shape,
        {.placement = std::move(placement), .value = Random(shape, serial, -0.2, 0.2).ToTensor()});
  }
  Var Product(Var of, int split_axis) {
    return matmul(of, Weight({kFeatures, kFeatures}, {{"tp", Shard{split_axis, 32}}}));
  }
  Var Dense(Var of, int split_axis = 0) { return Product(of, split_axis) + Weight({kFeatures}); }

  // The attention is spelled out, with its scale on a product's result, which fusion moves.
  Var Attention() {
    const auto heads = [](Var of) {
      return transpose(reshape(of, {"batch", "length", 4, kFeatures / 4}), {0, 2, 1, 3});
    };
    const Var q = heads(Dense(x, 1)) * 0.3;
    const Var k = heads(Dense(x, 1));
    const Var v = heads(Dense(x, 1));
    const Var y = matmul(softmax(matmul(q, k, {.transpose_b = true})), v);
    return x + Dense(reshape(transpose(y, {0, 2, 1, 3}), x.shape()));
  }

  // Many of these steps mix tokens or rows, or read their number or their positions.
  Var Step(unsigned which) {
    const Var y = Dense(x, static_cast<int>(graph.params().size() % 3 == 0));
    const auto as_float = [](Var count) { return cast(count, DType::kF32); };
    switch (which) {
      case 0:
        return Attention();
      case 1:
        return layer_norm(gelu(y) + x, Weight({kFeatures}), Weight({kFeatures}));
      case 2:
        return y - mean(y, {{0}, true});
      case 3:
        return y - mean(y, {{1}, true});
      case 4:
        return y / max(abs(y));
      case 5:
        return y * as_float(size(graph, "batch"));
      case 6:
        return y / as_float(size(graph, "length"));
      case 7:
        return y + as_float(reshape(arange(graph, "batch"), {"batch", 1, 1}));
      case 8:
        return y + slice(Weight({1, 300, kFeatures}), {1, 0, "length"});
      case 9:
        return x + Dense(slice(y, {1, -1}));
      case 10:
        return x + Dense(slice(y, {0, 0, 1}));
      case 11:
        return softmax(y, {.causal = Causal::kTopLeft});
      case 12:
        return reshape(Dense(reshape(y, {-1, kFeatures})), x.shape());
      case 13:
        return transpose(Dense(transpose(y, {1, 0, 2})), {1, 0, 2});
      case 14:
        return concat({slice(y, {2, 7}), tanh(slice(y, {2, 0, 7}))}, 2);
      case 15:
        return cast(cast(y, DType::kBF16) * cast(x, DType::kBF16), DType::kF32);
      case 16:
        return grad(sum(sin(y)), {x})[0];
      case 17:
        return x * sum(y, {{2}, true});
      case 18:
        return x + concat({slice(y, {1, 1}), slice(y, {1, 0, 1})}, 1);
      default:
        return x + mean(clip_loss(mean(y, {{1}}), mean(x, {{1}}), constant(graph, 1.0)));
    }
  }

  static Graph Encoder(Positions mesh = {}) {
    TokenGraph built(mesh);
    for (const unsigned step : {0, 1, 0, 1}) built.x = built.Step(step);
    built.graph.Output("tokens", built.x);
    built.graph.Output("pooled", built.Product(mean(built.x, {{1}}), 0));
    built.graph.Output("by_length", transpose(built.x, {1, 0, 2}));
    return std::move(built.graph);
  }

  Graph graph;
  Var x;
};

std::vector<Request> Sentences() {
  std::vector<Request> requests;
  for (unsigned seed = 0;
       const auto& [batch, length] : {std::pair{1, 9}, {1, 1}, {2, 5}, {1, 33}, {3, 1}, {1, 9}}) {
    requests.push_back(TokenGraph::RequestOf(batch, length, ++seed));
  }
  return requests;
}

TEST_CASE("requests of different lengths share one run, without padding", "[threads]") {
  const Session session = Ok(Compile(TokenGraph::Encoder(), {.threads = 3}));
  const Batcher batcher = Ok(Batcher::Create(session, {.max_running = kOneAtATime}));
  std::vector<Request> requests = Sentences();
  requests.erase(requests.begin() + 4);
  for (const Request& request : requests) CheckAsAlone(session, request, batcher.Run(request));
  const BatcherStats before = batcher.stats();
  CHECK(before.joined == 0);
  const std::vector<Answer> answers = Together(batcher, requests);
  for (size_t i = 0; i < requests.size(); ++i) CheckAsAlone(session, requests[i], answers[i]);
  const BatcherStats after = batcher.stats();
  CHECK(after.runs == before.runs + 1);
  CHECK(after.joined == 5);
  CHECK(after.rows == before.rows + 9 + 1 + 10 + 33 + 9);
  CHECK(after.waiting + after.running == 0);
}

TEST_CASE("requests of different lengths share a run on any mesh, and a bad one fails alone",
          "[anywhere][threads]") {
  std::vector<Request> requests = {TokenGraph::RequestOf(1, 2, 1), TokenGraph::RequestOf(1, 3, 2),
                                   TokenGraph::RequestOf(2, 5, 3), TokenGraph::RequestOf(1, 4, 4)};
  requests[3].inputs.at("ids").data<int32_t>()[1] = TokenGraph::kIds;
  for (const Positions& mesh : {Positions{}, {.dp = 2, .tp = 2}, {.sp = 2}}) {
    CAPTURE(mesh.dp, mesh.tp, mesh.sp);
    TokenGraph built(mesh);
    built.x = built.Attention();
    built.x = built.Step(1);
    // A GPU pads the rows of this width, and the last output is partial.
    built.graph.Output("narrow", tanh(matmul(built.x, built.Weight({TokenGraph::kFeatures, 5}))));
    built.graph.Output("pooled", built.Product(mean(built.x, {{1}}), 0));
    const BatcherStats stats = CheckTogether(SessionOf(built.graph), requests);
    CHECK(stats.runs == 1);
    CHECK(stats.joined == 4);
  }
}

TEST_CASE("a batcher stacks and cuts on any mesh, and computes the chosen outputs",
          "[anywhere][threads]") {
  std::vector<Request> requests = {TokenGraph::RequestOf(1, 2, 1), TokenGraph::RequestOf(2, 2, 2),
                                   TokenGraph::RequestOf(1, 3, 3), TokenGraph::RequestOf(0, 4, 4)};
  requests[2].outputs = {"pooled"};
  for (const int64_t dp : {1, 2}) {
    const Session session = SessionOf(TokenGraph::Encoder({dp}));
    CHECK(CheckTogether(session, requests).joined >= 2);
    CHECK(CheckTogether(session, {TokenGraph::RequestOf(5, 6, 5)}, 1).runs > 1);
  }
}

TEST_CASE("random graphs on tokens give each request its own bits, joined or in pieces") {
  int64_t joined = 0;
  int64_t cut = 0;
  for (unsigned seed = 0; seed < RandomGraphCount(0.08); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    constexpr std::array<Positions, 4> kMeshes = {{{}, {2}, {1, 2}, {3, 2, 2}}};
    TokenGraph built(kMeshes[seed / TokenGraph::kSteps % kMeshes.size()]);
    built.x = built.Step(seed % TokenGraph::kSteps);
    for (unsigned i = 0; i < seed % 3; ++i) {
      if (random() % 3 == 0) built.graph.Output("inner" + std::to_string(i), built.x);
      built.x = built.Step(random() % TokenGraph::kSteps);
    }
    built.graph.Output("y", built.Dense(built.x));
    SessionOptions options = Fitted(Hardware(), built.graph);
    options.threads = 2;
    options.fuse = random() % 4 > 0;
    options.quantize = random() % 3 == 0 ? Quantization::kInt8 : Quantization::kNone;
    const Session session = Ok(Compile(built.graph, options));
    std::vector<Request> requests = Sentences();
    requests.push_back(TokenGraph::RequestOf(1, 1, seed));
    requests.push_back(TokenGraph::RequestOf(2, 5, seed));
    if (seed % 7 == 0) *requests[0].inputs.at("ids").data<int32_t>() = TokenGraph::kIds;
    joined += CheckTogether(session, requests).joined;
    cut += CheckTogether(session, {TokenGraph::RequestOf(7, 30, seed)}, 1).runs > 1 ? 1 : 0;
  }
  CHECK(joined > 0);
  CHECK(cut > 0);
}

TEST_CASE("random graphs of any operators give each request its own bits") {
  int64_t joined = 0;
  for (unsigned seed = 0; seed < std::max(RandomGraphCount(0.15), 60U); ++seed) {
    CAPTURE(seed);
    RandomGraph random = seed % 2 == 0 ? RandomGraph::On(1, 1, seed) : RandomGraph::Split(seed);
    // All inputs but the first become weights.
    internal::Program& program = random.graph.program();
    program.params = program.inputs;
    program.RemoveParam(0);
    program.inputs = {{program.inputs.declared[0]}, {program.inputs.vars[0]}};
    program.vars[program.inputs.vars[0]].name = "x0";
    for (Declaration& param : program.params.declared) param.value = random.feeds.at(param.name);
    std::vector<Request> requests(3);
    for (unsigned i = 0; Request& request : requests) {
      request.inputs["x0"] = Random(random.feeds.at("x0").shape(), seed + i++, -1, 1).ToTensor();
    }
    joined += CheckTogether(SessionOf(random.graph), requests).joined;
  }
  CHECK(joined > 0);
}

TEST_CASE("a weight of one row is not broadcast by an operator that cannot do so") {
  for (const int which : {0, 1, 2}) {
    CAPTURE(which);
    Graph graph({{"devices", 2}});
    const auto weight = [&](const std::string& name, const Shape& shape) {
      return graph.Param(name, DType::kF32, shape, {.value = Random(shape, 1).ToTensor()});
    };
    const Var y = matmul(graph.Input("x", DType::kF32, {1, 4}), weight("w", {4, 4}));
    const Var of = which == 0   ? y
                   : which == 1 ? slice(y, {.axis = 1, .stop = 2})
                                : all_gather({copy(y, 0), copy(y, 1)})[0];
    const Var seed = weight("seed", {which == 2 ? 2 : 1, which == 1 ? 2 : 4});
    graph.Output("z", y * grad({of}, {y}, {seed})[0]);
    std::vector<Request> requests(3);
    for (unsigned i = 0; Request& request : requests) {
      request.inputs["x"] = Random({1, 4}, i++).ToTensor();
    }
    CHECK(CheckTogether(SessionOf(graph), requests).joined == 3);
  }
}

TEST_CASE("a bad, cancelled, late or NaN request harms no other", "[threads]") {
  const Session session = Ok(Compile(TokenGraph::Encoder(), {.threads = 2}));
  const Batcher batcher = Ok(Batcher::Create(session, {.max_running = kOneAtATime}));
  std::vector<Request> requests = Sentences();
  requests[0].inputs.at("ids").data<int32_t>()[3] = TokenGraph::kIds;
  requests[2].inputs.at("extra").data<float>()[0] = std::numeric_limits<float>::quiet_NaN();
  requests[4].inputs.erase("extra");
  const size_t checked = requests.size();
  std::stop_source stop;
  stop.request_stop();
  requests.emplace_back(requests[3]).stop = stop.get_token();
  requests.emplace_back(requests[3]).timeout = std::chrono::seconds(0);
  const std::vector<Answer> answers = Together(batcher, requests);
  for (size_t i = 0; i < checked; ++i) CheckAsAlone(session, requests[i], answers[i]);
  CheckError(answers[0].status(), {"id 40 is out of range"});
  CHECK(std::isnan(*answers[2]->at("pooled").data<float>()));
  CHECK(absl::IsCancelled(answers[checked].status()));
  CHECK(absl::IsDeadlineExceeded(answers[checked + 1].status()));
  CHECK(batcher.stats().joined > 0);
}

TEST_CASE("a failure in shared work reaches only the request that caused it", "[threads]") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"rows", 1});
  const Var twice =
      graph.Param("twice", DType::kF32, {1, 1}, {.value = Ok(Tensor::Of<float>({}, {2}))});
  const Var table = graph.Param("table", DType::kF32, {4}, {.value = Random({4}, 1).ToTensor()});
  graph.Output("y", gather(table, cast(matmul(x, twice), DType::kI64)));
  const auto request = [](float value) -> Request {
    return {{{"x", Ok(Tensor::Of<float>({2, 1}, {0, value}))}}};
  };
  const BatcherStats stats =
      CheckTogether(Ok(Compile(graph)), {request(1), request(9), request(0.5)});
  CHECK(stats.failures == 2);  // The other is the one that `Together` has refused.
}

TEST_CASE("a session without updates joins requests, on the params of the latest step") {
  TokenGraph built({.tp = 2});
  const Var w = built.Weight({TokenGraph::kFeatures, TokenGraph::kFeatures});
  built.graph.Output("y", built.Dense(matmul(built.Attention(), w)));
  built.graph.Update(w, w * 0.5);
  const Session trainer = Ok(Compile(built.graph, {.threads = 2}));
  const Batcher batcher =
      Ok(Batcher::Create(trainer.WithoutUpdates(), {.max_running = kOneAtATime}));
  const std::vector<Request> requests = {Sentences()[0], Sentences()[3]};
  for (int step = 0; step < 3; ++step) {
    const std::vector<Answer> answers = Together(batcher, requests);
    for (size_t i = 0; i < 2; ++i) CheckAsAlone(batcher.session(), requests[i], answers[i]);
    Ok(trainer.Run(requests[0].inputs));
  }
  CHECK(batcher.stats().joined == 6);
}

TEST_CASE("the copies that convert a request's inputs come from the budget", "[threads]") {
  Graph graph;
  graph.Output("y", slice(graph.Input("x", DType::kF32, {"count"}), {0, 0, 1}));
  const MemoryBudget budget(1 << 20);
  const Batcher batcher = Ok(Batcher::Create(Ok(Compile(graph)), {.budget = budget}));
  const auto run = [&](int64_t count, DType dtype) {
    return batcher.Run({{{"x", Random({count}, 1).ToTensor(dtype)}}}).status();
  };
  CHECK(run(1 << 18, DType::kF32).ok());
  CHECK(run(1 << 17, DType::kF16).ok());
  CheckError(run(1 << 18, DType::kF16), {"memory budget"}, absl::StatusCode::kResourceExhausted);
  CHECK(budget.used() == 0);
}

TEST_CASE("a request that has waited long for memory goes before newer ones that are not small",
          "[threads]") {
  Graph graph;
  graph.Output("y", -graph.Input("x", DType::kF32, {"count"}));
  const MemoryBudget budget(64 << 10);
  const Batcher batcher = Ok(Batcher::Create(Ok(Compile(graph)), {.budget = budget}));
  const auto of = [](int64_t bytes) { return Request{{{"x", Random({bytes / 4}, 1).ToTensor()}}}; };
  Answer held = batcher.Run(of(16 << 10));
  Request large = of(50 << 10);
  large.arrival = std::chrono::steady_clock::now() - std::chrono::hours(1);
  std::future<bool> served = std::async([&] { return batcher.Run(large).ok(); });
  Request medium = of(16 << 10);
  medium.arrival = std::chrono::steady_clock::now() + std::chrono::hours(1);
  while (!budget.MustYield(*medium.arrival, 16 << 10)) std::this_thread::yield();
  medium.timeout = std::chrono::milliseconds(30);
  CHECK(absl::IsDeadlineExceeded(batcher.Run(medium).status()));
  CHECK(batcher.Run(of(1 << 10)).ok());
  held = TensorMap();
  CHECK(served.get());
  medium.timeout.reset();
  CHECK(batcher.Run(medium).ok());
}

TEST_CASE("small requests overtake the pieces of large ones", "[threads]") {
  const Session session = Ok(Compile(TokenGraph::Encoder(), {.threads = 2}));
  const Batcher batcher = Ok(Batcher::Create(session, {.max_rows = 1, .max_running = kOneAtATime}));
  const std::vector<Request> requests = {TokenGraph::RequestOf(8, 12, 1),
                                         TokenGraph::RequestOf(3, 12, 2),
                                         TokenGraph::RequestOf(1, 3, 3)};
  std::vector<size_t> order;
  const std::vector<Answer> answers = Together(batcher, requests, &order);
  for (size_t i = 0; i < requests.size(); ++i) CheckAsAlone(session, requests[i], answers[i]);
  CHECK(order == std::vector<size_t>{2, 1, 0});
  CHECK(batcher.stats().runs > 6);
}

TEST_CASE("long runs that cannot be cut leave room for small ones, and stop when cancelled",
          "[threads]") {
  Graph graph;
  Var x = graph.Input("x", DType::kF32, {"rows", 8});
  for (int i = 0; i < 100; ++i) {
    const Var heads = reshape(x, {1, 1, "rows", 8});
    x = reshape(attention(heads, heads, heads), {"rows", 8});
  }
  graph.Output("y", x);
  const SharedThreads threads(2);
  const std::array batchers = {
      Ok(Batcher::Create(Ok(Compile(graph, {.shared_threads = threads})))),
      Ok(Batcher::Create(Ok(Compile(graph, {.shared_threads = threads}))))};
  std::stop_source stop;
  const Request endless{{{"x", Random({100'000, 8}, 1).ToTensor()}}, {}, {}, stop.get_token()};
  const auto cancelled = std::make_shared<std::latch>(4);
  for (int i = 0; i < 4; ++i) {
    batchers[i % 2].Submit(endless, [cancelled](const Answer& answer) {
      if (absl::IsCancelled(answer.status())) cancelled->count_down();
    });
  }
  const Request small{{{"x", Random({3, 8}, 2).ToTensor()}}};
  for (const Batcher& batcher : batchers) {
    CheckAsAlone(batcher.session(), small, batcher.Run(small));
  }
  Request late = endless;
  late.timeout = std::chrono::milliseconds(20);
  CheckError(batchers[0].Run(late).status(), {"timeout of 0.02 s"},
             absl::StatusCode::kDeadlineExceeded);
  std::stop_source interrupt;
  late = {.inputs = endless.inputs, .stop = interrupt.get_token()};
  CHECK(absl::IsCancelled(batchers[1].Run(late, [&] { interrupt.request_stop(); }).status()));
  stop.request_stop();
  cancelled->wait();
}

TEST_CASE("a run is known to be long, whichever operator makes it so", "[threads]") {
  // Each request has a few megabytes, and would take minutes or hours.
  const auto image = [](Var x) { return reshape(x, {1, 1, "rows"}); };
  const std::map<std::string, std::function<Var(Var)>> kinds = {
      {"a contrastive loss", [](Var x) { return clip_loss(x, x, sum(x)); }},
      {"a convolution", [&](Var x) { return conv(image(x), image(x), {.padding = {"rows"}}); }},
      {"a transposed convolution", [&](Var x) { return conv_transpose(image(x), image(x)); }},
      {"a pool",
       [&](Var x) {
         return max_pool(image(x), {.kernel = {1 << 16}, .strides = {1}, .padding = {1 << 15}});
       }},
  };
  for (const auto& [name, build] : kinds) {
    CAPTURE(name);
    Graph graph;
    graph.Output("y", build(graph.Input("x", DType::kF32, {"rows", 1})));
    const Batcher batcher = Ok(Batcher::Create(Ok(Compile(graph, {.threads = 1}))));
    std::stop_source stop;
    const auto ended = std::make_shared<std::promise<absl::Status>>();
    std::future<absl::Status> end = ended->get_future();
    batcher.Submit(
        {.inputs = {{"x", Random({1 << 20, 1}, 1).ToTensor()}}, .stop = stop.get_token()},
        [ended](const Answer& answer) { ended->set_value(answer.status()); });
    while (batcher.stats().waiting > 0) std::this_thread::yield();
    const Request small{{{"x", Random({3, 1}, 2).ToTensor()}}, {}, std::chrono::seconds(60)};
    CheckAsAlone(batcher.session(), small, batcher.Run(small));
    stop.request_stop();
    CHECK(end.get().code() == absl::StatusCode::kCancelled);
  }
}

TEST_CASE("answers hold their memory, and a request that waits for it holds up no smaller one",
          "[threads]") {
  const MemoryBudget budget(2 << 20);
  TokenGraph built;
  built.graph.Output("tokens", built.x);
  built.graph.Output("negated", -built.x);
  const Session session = Ok(Compile(built.graph, {.threads = 2}));
  const Batcher batcher =
      Ok(Batcher::Create(session, {.budget = budget, .max_rows = 4, .max_waiting = 2}));
  Request large = TokenGraph::RequestOf(200, 20, 1);
  large.outputs = {"tokens"};
  Tensor held = Ok(batcher.Run(large)).at("tokens");
  CHECK(budget.used() == held.layout().bytes());

  const auto waiter = std::make_shared<std::promise<Answer>>();
  std::future<Answer> waited = waiter->get_future();
  batcher.Submit(large, [waiter](Answer answer) { waiter->set_value(std::move(answer)); });
  while (budget.refusals() == 0) std::this_thread::yield();
  CheckAsAlone(session, Sentences()[0], batcher.Run(Sentences()[0]));
  CheckError(batcher.Run({large.inputs}).status(), {"memory budget"},
             absl::StatusCode::kResourceExhausted);
  held = {};
  CHECK(waited.get().ok());
  CHECK(budget.used() == 0);
}

TEST_CASE("a full queue refuses, and a batcher's end cancels what waits", "[threads]") {
  const MemoryBudget budget(1 << 20);
  const auto taken = budget.TryReserve(budget.largest());
  const Session session = Ok(Compile(TokenGraph::Encoder()));
  CheckError(Batcher::Create(session, {.max_rows = -1}).status(), {"max_rows"});
  std::optional<Batcher> batcher =
      Ok(Batcher::Create(session, {.max_running = kOneAtATime, .max_waiting = 2}));
  const std::vector<Answer> answers = Together(*batcher, std::vector(3, Sentences()[0]));
  CHECK(answers[1].ok());
  CheckError(answers[2].status(), {"queue is full"}, absl::StatusCode::kUnavailable);

  batcher = Ok(Batcher::Create(session, {.budget = budget}));
  absl::Status status;
  batcher->Submit(TokenGraph::RequestOf(4, 30, 1),
                  [&](const Answer& answer) { status = answer.status(); });
  batcher.reset();
  CHECK(absl::IsCancelled(status));
}

TEST_CASE("a batcher applies updates one at a time, in order", "[threads]") {
  Graph graph;
  const Var total =
      graph.Param("total", DType::kF32, {}, {.value = Ok(Tensor::Of<float>({}, {0}))});
  const Var next = total * 10 + graph.Input("digit", DType::kF32, {});
  graph.Update(total, next);
  graph.Output("next", next);
  std::vector<Request> digits;
  for (const float digit : {3.0F, 1.0F, 4.0F, 5.0F}) {
    digits.push_back({{{"digit", Ok(Tensor::Of<float>({}, {digit}))}}});
  }
  const std::vector<Answer> answers = Together(Ok(Batcher::Create(Ok(Compile(graph)))), digits);
  CHECK(*Ok(answers[3]).at("next").data<float>() == 3145);
}

TEST_CASE("many callers on several batchers get their own answers", "[threads]") {
  const SessionOptions options{.shared_threads = SharedThreads(3)};
  const BatcherOptions limits{.budget = MemoryBudget(4 << 20), .max_rows = 40};
  const std::array batchers = {
      Ok(Batcher::Create(Ok(Compile(TokenGraph::Encoder(), options)), limits)),
      Ok(Batcher::Create(Ok(Compile(TokenGraph::Encoder(), options)), limits))};
  const std::vector<Request> requests = Sentences();
  std::vector<Tensor> wanted;
  wanted.reserve(requests.size());
  for (const Request& one : requests) {
    wanted.push_back(Ok(batchers[0].session().Run(one.inputs)).at("tokens"));
  }
  const auto call = [&](size_t caller) {
    bool right = true;
    for (size_t i = caller; i < caller + 12; ++i) {
      const Answer answer = batchers[caller % 2].Run(requests[i % requests.size()]);
      right = right && SameBits(Ok(answer).at("tokens"), wanted[i % requests.size()]);
    }
    return right;
  };
  std::vector<std::future<bool>> callers(8);
  for (size_t i = 0; i < callers.size(); ++i) callers[i] = std::async(std::launch::async, call, i);
  for (std::future<bool>& caller : callers) CHECK(caller.get());
}

}  // namespace
}  // namespace plait::test
