// Builds sentence-transformers/all-MiniLM-L6-v2 and saves it as a graph file.
//
//   minilm GRAPH.json
#include <cmath>
#include <filesystem>
#include <iostream>
#include <string>

#include "plait/plait.h"

namespace {

using plait::DType;
using plait::Placement;
using plait::Shard;
using plait::Var;

constexpr int kLayers = 6;
constexpr int64_t kVocabulary = 30522;
constexpr int64_t kPositions = 512;
constexpr int64_t kHeads = 12;
constexpr int64_t kHeadWidth = 32;
constexpr int64_t kWidth = kHeads * kHeadWidth;
constexpr int64_t kInnerWidth = 1536;

// The batch is split over dp. Over tp, each block's first product is split by its outputs and its
// second by its inputs, so a block needs one all-reduce. Plait inserts it.
class MiniLm {
 public:
  explicit MiniLm(plait::Graph& graph) : graph_(graph) {}

  Var Embed(Var ids, Var attention_mask) {
    const Var padding =
        reshape(logical_not(attention_mask), {"batch", 1, 1, "seq"}).Named("padding");
    Var x = Tokens(ids);
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::string name = "encoder.layer." + std::to_string(layer);
      x = Residual(name + ".attention.output", x, Attention(name + ".attention.self", x, padding),
                   kWidth, kHeadWidth);
      const Var inner = gelu(Expand(name + ".intermediate.dense", x, kInnerWidth, 1));
      x = Residual(name + ".output", x, inner, kInnerWidth, 1);
    }
    return Normalise(MeanOfTokens(x, attention_mask));
  }

 private:
  Var Weight(const std::string& name, const plait::Shape& shape, Placement placement = {}) {
    return graph_.Param(name, DType::kF32, shape, {.placement = std::move(placement)});
  }

  Var LayerNorm(const std::string& name, Var x) {
    const Var gamma = Weight(name + ".weight", {kWidth});
    const Var beta = Weight(name + ".bias", {kWidth});
    return layer_norm(x, gamma, beta, {.eps = 1e-12}).Named(name);
  }

  Var Tokens(Var ids) {
    const Var word =
        gather(Weight("embeddings.word_embeddings.weight", {kVocabulary, kWidth}), ids);
    const Var type =
        slice(Weight("embeddings.token_type_embeddings.weight", {2, kWidth}), {.stop = 1});
    const Var position = slice(
        Weight("embeddings.position_embeddings.weight", {kPositions, kWidth}), {.stop = "seq"});
    return LayerNorm("embeddings.LayerNorm", word + type + position);
  }

  // A linear layer whose outputs are split over tp, in blocks of `unit`.
  Var Expand(const std::string& name, Var x, int64_t width, int64_t unit) {
    const Placement by_output = {{"tp", Shard{.axis = 0, .unit = unit}}};
    const Var product =
        matmul(x, Weight(name + ".weight", {width, kWidth}, by_output), {.transpose_b = true});
    return (product + Weight(name + ".bias", {width}, by_output)).Named(name);
  }

  // Projects `inner`, which is split over tp, back onto x.
  Var Residual(const std::string& name, Var x, Var inner, int64_t width, int64_t unit) {
    const Placement by_input = {{"tp", Shard{.axis = 1, .unit = unit}}};
    const Var product = matmul(inner, Weight(name + ".dense.weight", {kWidth, width}, by_input),
                               {.transpose_b = true});
    const Var bias = Weight(name + ".dense.bias", {kWidth});
    return LayerNorm(name + ".LayerNorm", product.Named(name + ".dense") + bias + x);
  }

  Var Attention(const std::string& name, Var x, Var padding) {
    const auto heads = [&](const std::string& role) {
      const Var all = Expand(name + role, x, kWidth, kHeadWidth);
      return transpose(reshape(all, {"batch", "seq", kHeads, kHeadWidth}), {0, 2, 1, 3});
    };
    const Var query = heads(".query");
    const Var key = heads(".key");
    const Var value = heads(".value");
    const Var scores = matmul(query, key, {.transpose_b = true});
    const Var weights = softmax(scores, padding, {.scale = 1 / std::sqrt(kHeadWidth)});
    return reshape(transpose(matmul(weights, value), {0, 2, 1, 3}), {"batch", "seq", kWidth})
        .Named(name);
  }

  Var MeanOfTokens(Var x, Var attention_mask) {
    const Var present = reshape(cast(attention_mask, DType::kF32), {"batch", "seq", 1});
    const Var total = sum(x * present, {.axes = {1}});
    const Var count = sum(present, {.axes = {1}});
    return total / maximum(count, constant(graph_, 1e-9));
  }

  Var Normalise(Var x) {
    const Var length = sqrt(sum(x * x, {.axes = {1}, .keepdims = true}));
    return x / maximum(length, constant(graph_, 1e-12));
  }

  plait::Graph& graph_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: minilm GRAPH.json\n";
    return 2;
  }
  plait::Graph graph({{"dp", 1}, {"tp", 1}});
  graph.SetWeights(std::filesystem::path(argv[1]).replace_filename("model.safetensors"));
  graph.SetMaxSize("seq", kPositions);
  const Placement by_sentence = {{"dp", Shard{0}}};
  const Var ids = graph.Input("input_ids", DType::kI64, {"batch", "seq"}, by_sentence);
  const Var mask = graph.Input("attention_mask", DType::kI64, {"batch", "seq"}, by_sentence);
  graph.Output("embedding", MiniLm(graph).Embed(ids, mask));

  const absl::Status saved = SaveGraph(graph, argv[1]);
  if (!saved.ok()) std::cerr << saved.message() << '\n';
  return saved.ok() ? 0 : 1;
}
