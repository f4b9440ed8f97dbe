#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/bench/peers.h"

namespace plait::bench {
namespace {

Var Rows(Graph& graph, const char* name, std::vector<Dim> shape, DType dtype = DType::kF32) {
  return graph.Input(name, dtype, std::move(shape), {{"dp", Shard{0}}});
}

void RmsNorm(Graph& graph, const std::vector<Dim>& shape, DType dtype, bool backward = false) {
  const Var x = Rows(graph, "x", shape, dtype);
  const Var gamma = graph.Input("gamma", dtype, {shape.back()});
  const Var y = rms_norm(x, gamma);
  OutputAll(graph, {y});
  if (backward) OutputAll(graph, grad({y}, {x, gamma}, {Rows(graph, "dy", shape, dtype)}));
}

void MaskedSoftmax(Graph& graph, int64_t batch, int64_t heads, int64_t length) {
  const Var mask = graph.Input("mask", DType::kBool, {batch, 1, length, length});
  const Var x = Rows(graph, "x", {batch, heads, length, length});
  OutputAll(graph, {softmax(x, mask, {.scale = 0.125})});
}

void CausalSoftmax(Graph& graph) {
  const Var x = Rows(graph, "x", {8, 16, 512, 512});
  const Var y = softmax(x, {.scale = 0.125, .causal = Causal::kSquare});
  OutputAll(graph, {y, grad({y}, {x}, {Rows(graph, "dy", {8, 16, 512, 512})})[0]});
}

void CausalAttention(Graph& graph, const std::vector<Dim>& shape) {
  const std::vector<Var> in = {Rows(graph, "q", shape), Rows(graph, "k", shape),
                               Rows(graph, "v", shape)};
  const Var y = attention(in[0], in[1], in[2], {.causal = Causal::kSquare});
  OutputAll(graph, {y});
  OutputAll(graph, grad({y}, in, {Rows(graph, "dy", shape)}));
}

void AllGather(Graph& graph, int64_t bytes) {
  OutputAll(graph, all_gather({graph.Input("a", DType::kF32, {bytes / 4}, Placement::Pinned(0)),
                               graph.Input("b", DType::kF32, {bytes / 4}, Placement::Pinned(1))}));
}

void ClipLoss(Graph& graph, const std::vector<Dim>& shape) {
  const Var image = Rows(graph, "image", shape);
  const Var text = Rows(graph, "text", shape);
  const Var scale = constant(graph, 0.1);
  const Var loss = clip_loss(image, text, scale);
  OutputAll(graph, {loss});
  OutputAll(graph, grad(loss, {image, text, scale}));
}

// The factor keeps the logits as small as a model's, so that no probability is subnormal.
void LinearLoss(Graph& graph) {
  constexpr int64_t kTokens = 2048;
  constexpr int64_t kClasses = 50257;
  const Var x = Rows(graph, "x", {kTokens, 768});
  const Var weight = graph.Input("weight", DType::kF32, {kClasses, 768});
  const Var logits = matmul(x * constant(graph, 0.05), weight, {.transpose_b = true});
  const Var loss = cross_entropy(logits, graph.Input("labels", DType::kI64, {kTokens}));
  OutputAll(graph, {loss});
  OutputAll(graph, grad(loss, {x, weight}));
}

void Chain(Graph& graph) {
  Var x = Rows(graph, "x", {1, 16});
  for (int i = 0; i < 1000; ++i) x = softmax(x);
  OutputAll(graph, {x});
}

// Times the planning of a chain and its gradient, with an occasional redistribution.
std::function<absl::StatusOr<Trial>()> Planning(int nodes) {
  return [=] {
    const auto graph = std::make_shared<Graph>(std::vector<MeshAxis>{{"dp", 2}});
    const Var x = Rows(*graph, "x", {64, 64});
    Var y = x;
    for (int i = 0; i < nodes; i += 4) {
      y = softmax(transpose(sin(y) + y, {i % 40 == 0, i % 40 != 0}));
    }
    OutputAll(*graph, grad(sum(y), {x}));
    return Trial{Repeating([=] { return Explain(*graph).status(); })};
  };
}

// Returns the limit of `count` passes over a tensor of 128 MiB.
Rival Passes(int64_t count, double target) {
  return Limit(target, [=] { return MemcpyLimit(count * (128 << 20)); });
}

void AddRowCases(Peers& peers, std::vector<Case>& cases) {
  for (const auto& [shape, dtype] : {std::pair<Shape, DType>{{8192, 4096}, DType::kBF16},
                                     {{128, 1024}, DType::kF32},
                                     {{2048, 64}, DType::kF32},
                                     {{333, 77}, DType::kF32}}) {
    for (const std::string work : {"rms_norm", "softmax"}) {
      const auto build = [=, dims = std::vector<Dim>(shape.begin(), shape.end())](Graph& g) {
        work == "softmax" ? OutputAll(g, {softmax(Rows(g, "x", dims, dtype))})
                          : RmsNorm(g, dims, dtype);
      };
      cases.push_back({absl::StrCat(work, " ", dtype, ToString(shape)),
                       Building(1, build),
                       {peers.Doing("PyTorch", work, 1 / 1.25)}});
      if (dtype == DType::kF32) {
        cases.back().rivals.push_back(peers.Doing("ONNX Runtime", work, 1 / 1.25));
      }
    }
  }
}

// Gives the last case a peer as a rival, if there are peers.
void AddPeer(Peers* peers, std::vector<Case>& cases, const char* peer, const std::string& work,
             double target) {
  if (peers != nullptr) cases.back().rivals.push_back(peers->Doing(peer, work, target));
}

void AddProductCases(Peers* peers, std::vector<Case>& cases) {
  cases.push_back({"clip_loss [8192, 512] with backward",
                   Building(2, [](Graph& g) { ClipLoss(g, {8192, 512}); }),
                   {Limit(1.2, [] { return MatMulLimit(3 * 2.0 * 8192 * 8192 * 512); })},
                   9});
  AddPeer(peers, cases, "PyTorch", "clip_loss", 1 / 1.7);
  cases.push_back({"clip_loss [7001, 640] with backward",
                   Building(1, [](Graph& g) { ClipLoss(g, {7001, 640}); }),
                   {Limit(1.2, [] { return MatMulLimit(3 * 2.0 * 7001 * 7001 * 640); })},
                   9});
  AddPeer(peers, cases, "PyTorch", "clip_loss", 1 / 1.2);
  cases.push_back({"cross_entropy of [2048, 768] × [768, 50257] with backward",
                   Building(1, LinearLoss),
                   {Limit(1.2, [] { return MatMulLimit(4 * 2.0 * 2048 * 768 * 50257); })},
                   3});
  AddPeer(peers, cases, "PyTorch", "linear_loss", 1);
  for (const Shape& shape : {Shape{2, 8, 2048, 64}, {3, 5, 1001, 40}, {1, 1, 8191, 128}}) {
    // The limit is seven products over the visible half of the scores: two forward, five backward.
    const auto flops = static_cast<double>(7 * ElementCount(shape) * shape[2]);
    cases.push_back(
        {absl::StrCat("causal attention ", ToString(shape), " with backward"),
         Building(1, [=](Graph& g) { CausalAttention(g, {shape.begin(), shape.end()}); }),
         {Limit(1.3, [=] { return MatMulLimit(flops); })},
         9});
    AddPeer(peers, cases, "PyTorch", "attention", 1 / 1.3);
  }
}

}  // namespace

std::vector<Case> OperatorCases(Peers* peers) {
  std::vector<Case> cases;
  const auto norm = [](bool backward) {
    return [=](Graph& g) { RmsNorm(g, {8192, 4096}, DType::kF32, backward); };
  };
  cases = {{"rms_norm [8192, 4096]", Building(1, norm(false)), {Passes(2, 1.15)}},
           {"rms_norm with backward", Building(2, norm(true)), {Passes(5, 1.15)}},
           {"causal softmax with backward", Building(2, CausalSoftmax), {Passes(5, 1.15)}},
           {"masked softmax [8, 16, 512, 512]",
            Building(1, [](Graph& g) { MaskedSoftmax(g, 8, 16, 512); }),
            {Passes(2, 1.3)}},
           {"masked softmax [7, 9, 731, 731]",
            Building(1, [](Graph& g) { MaskedSoftmax(g, 7, 9, 731); }),
            {Limit(1.2, [] { return MemcpyLimit(int64_t{2} * 7 * 9 * 731 * 731 * 4); })}}};
  for (const int64_t axis : {0, 1}) {
    const auto build = [=](Graph& g) { OutputAll(g, {sum(Rows(g, "x", {8192, 4096}), {{axis}})}); };
    cases.push_back(
        {absl::StrCat("sum [8192, 4096] over axis ", axis), Building(1, build), {Passes(1, 1.1)}});
    AddPeer(peers, cases, "PyTorch", absl::StrCat("sum", axis), 1);
  }
  cases.push_back({"all_gather of 2 × 32 MiB",
                   Building(2, [](Graph& g) { AllGather(g, 32 << 20); }),
                   {Passes(2, 1.1)}});
  AddPeer(peers, cases, "PyTorch", "all_gather", 1);
  cases.push_back({"all_gather of 2 × 4 KiB",
                   Building(2, [](Graph& g) { AllGather(g, 4096); }),
                   {Budget(5e-6)}});
  AddPeer(peers, cases, "Gloo", "all_gather", 1.0 / 20);
  AddProductCases(peers, cases);
  cases.push_back({"planning 100,000 nodes",
                   Planning(100'000),
                   {Itself("10,000 nodes", 15, Planning(10'000))},
                   3});
  if (peers == nullptr) return cases;
  cases.push_back({"chain of 1,000 softmaxes of 16",
                   Building(1, Chain),
                   {peers->Doing("ONNX Runtime", "chain", 1.0 / 3)}});
  AddRowCases(*peers, cases);
  return cases;
}

}  // namespace plait::bench
