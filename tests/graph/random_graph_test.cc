#include "plait/tests/support/random_graph.h"

#include <catch2/catch_test_macros.hpp>

#include "plait/config.h"
#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

TEST_CASE("random graphs give the one-device values and gradients on any mesh", "[anywhere]") {
  for (unsigned seed = 0; seed < RandomGraphCount(); ++seed) {
    INFO("seed " << seed);
    const RandomGraph single = RandomGraph::On(1, 1, seed);
    const RandomGraph split = RandomGraph::Split(seed);
    const Session session = SessionOf(split.graph, 3);
    Hook shaker = Shaker(seed);
    const TensorMap calm = Ok(session.Run(split.feeds));
    const TensorMap shaken = Ok(session.Run(split.feeds, {.observers = {&shaker}}));
    for (const auto& [name, want] :
         Ok(Ok(Compile(single.graph, {.threads = 1})).Run(single.feeds))) {
      INFO(name);
      CheckClose(calm.at(name), Array::Of(want), 5e-5);
      CHECK(SameBits(calm.at(name), shaken.at(name)));
    }
  }
}

TEST_CASE("random graphs train to the one-device params on any mesh", "[anywhere]") {
  const auto train = [](const Session& session, const TensorMap& feeds) {
    Ok(session.Run(feeds));
    TensorMap results = Ok(session.Run(feeds));
    results.merge(Ok(session.Params()));
    return results;
  };
  for (unsigned seed = 0; seed < RandomGraphCount(0.2); ++seed) {
    INFO("seed " << seed);
    const RandomGraph single = RandomGraph::Training(1, 1, seed);
    RandomGraph split = RandomGraph::Training(2 + seed % 2, 1 + seed / 2 % 2, seed);
    const bool fully_shard = seed % 3 == 0;
    if (fully_shard) split.graph.SetMeshAxis("dp", 2 + seed / 3 % 2);
    SessionOptions options = Fitted(Hardware(), split.graph);
    options.threads = 2;
    options.fully_shard = fully_shard;
    const Session session = Ok(Compile(split.graph, options));
    const TensorMap before = Ok(session.Params());
    const TensorMap after = train(session, split.feeds);
    for (const auto& [name, want] : train(Ok(Compile(single.graph)), single.feeds)) {
      INFO(name);
      CheckClose(after.at(name), Array::Of(want), 5e-5);
    }
    for (const char* name : {"unused", "stopped"}) CHECK(SameBits(after.at(name), before.at(name)));
  }
}

TEST_CASE("random graphs give the whole batch's results in micro-batches", "[anywhere]") {
  unsigned cut = 0;
  for (unsigned seed = 0; seed < RandomGraphCount(0.5); ++seed) {
    INFO("seed " << seed);
    const RandomGraph single = RandomGraph::On(1, 1, seed);
    const RandomGraph split =
        seed % 4 == 0 ? RandomGraph::On(1, 1, seed) : RandomGraph::Split(seed);
    SessionOptions options = Fitted(Hardware(), split.graph);
    options.micro_batch = 1 + seed / 4 % 2;
    const absl::StatusOr<Session> session = Compile(split.graph, options);
    if (!session.ok()) {
      CheckError(session.status(), {"no node can run in micro-batches"});
      continue;
    }
    cut += Ok(session->Explain({}, Listings::kNodes)).nodes.find("for each") != std::string::npos;
    const TensorMap got = Ok(session->Run(split.feeds));
    for (const auto& [name, want] : Ok(Ok(Compile(single.graph)).Run(single.feeds))) {
      INFO(name);
      CheckClose(got.at(name), Array::Of(want), 5e-5);
    }
  }
  CHECK(cut >= RandomGraphCount(0.5) / 4);
}

TEST_CASE("random graphs survive a graph file") {
  for (unsigned seed = 0; seed < RandomGraphCount(0.1); ++seed) {
    INFO("seed " << seed);
    const auto [graph, feeds] = RandomGraph::Split(seed);
    const std::string text = Ok(FormatGraph(graph));
    const Graph reread = Ok(ParseGraph(text));
    CHECK(Ok(FormatGraph(reread)) == text);
    const TensorMap again = RunOnce(reread, feeds);
    for (const auto& [name, tensor] : RunOnce(graph, feeds)) {
      CHECK(SameBits(again.at(name), tensor));
    }
  }
}

TEST_CASE("random graphs' plans cannot lose a wait or overlap live buffers unnoticed") {
  Mutations caught;
  for (unsigned seed = 0; seed < RandomGraphCount(0.03); ++seed) {
    INFO("seed " << seed);
    SessionOptions options{.threads = 2};
    if (PLAIT_CUDA != 0 && seed % 2 == 1) options.devices = {"cuda:0", "cuda:1"};
    if (seed % 4 == 3) options.cuda.transport = Transport::kNccl;
    CheckMutationsAreCaught(RandomGraph::On(2, 1 + seed % 2, seed).graph, options, caught);
  }
  CHECK(caught.confirmed > 0);
  CHECK(caught.overlaps > 0);
}

}  // namespace
}  // namespace plait::test
