// Builds sentence-transformers/all-MiniLM-L6-v2 and saves it as a graph file: the encoder, or one
// step of fine-tuning it on pairs of texts.
//
//   minilm GRAPH.json [train] [f32|f16|bf16]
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
  // The towers of one graph share their weights. The names of their other vars start with `tower`.
  MiniLm(plait::Graph& graph, DType dtype, const std::string& tower)
      : graph_(graph), dtype_(dtype), tower_(tower), seq_(tower + "seq") {}

  Var Embed(bool recompute) {
    graph_.SetMaxSize(seq_, kPositions);
    const Placement by_text = {{"dp", Shard{0}}};
    const Var ids = graph_.Input(tower_ + "input_ids", DType::kI64, {"batch", seq_}, by_text);
    const Var attention_mask =
        graph_.Input(tower_ + "attention_mask", DType::kI64, {"batch", seq_}, by_text);
    const Var padding =
        reshape(logical_not(attention_mask), {"batch", 1, 1, seq_}).Named(tower_ + "padding");
    Var x = Tokens(ids);
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::string name = "encoder.layer." + std::to_string(layer);
      const Var start = x;
      x = Residual(name + ".attention.output", x, Attention(name + ".attention.self", x, padding),
                   kWidth, kHeadWidth);
      const Var inner = gelu(Expand(name + ".intermediate.dense", x, kInnerWidth, 1));
      x = Residual(name + ".output", x, inner, kInnerWidth, 1);
      if (recompute) graph_.Recompute({start}, {x});
    }
    return Normalise(
        MeanOfTokens(dtype_ == DType::kF32 ? x : cast(x, DType::kF32), attention_mask));
  }

 private:
  Var Weight(const std::string& name, const plait::Shape& shape, Placement placement = {}) {
    if (const absl::StatusOr<Var> known = graph_.Find(name); known.ok()) return *known;
    return graph_.Param(name, dtype_, shape, {.placement = std::move(placement)});
  }

  Var LayerNorm(const std::string& name, Var x) {
    const Var gamma = Weight(name + ".weight", {kWidth});
    const Var beta = Weight(name + ".bias", {kWidth});
    return layer_norm(x, gamma, beta, {.eps = 1e-12}).Named(tower_ + name);
  }

  Var Tokens(Var ids) {
    const Var word =
        gather(Weight("embeddings.word_embeddings.weight", {kVocabulary, kWidth}), ids);
    const Var type =
        slice(Weight("embeddings.token_type_embeddings.weight", {2, kWidth}), {.stop = 1});
    const Var position = slice(
        Weight("embeddings.position_embeddings.weight", {kPositions, kWidth}), {.stop = seq_});
    return LayerNorm("embeddings.LayerNorm", word + type + position);
  }

  // Builds a linear layer whose outputs are split over tp, in blocks of `unit`.
  Var Expand(const std::string& name, Var x, int64_t width, int64_t unit) {
    const Placement by_output = {{"tp", Shard{.axis = 0, .unit = unit}}};
    const Var product =
        matmul(x, Weight(name + ".weight", {width, kWidth}, by_output), {.transpose_b = true});
    return (product + Weight(name + ".bias", {width}, by_output)).Named(tower_ + name);
  }

  // Projects `inner`, which is split over tp, back onto x.
  Var Residual(const std::string& name, Var x, Var inner, int64_t width, int64_t unit) {
    const Placement by_input = {{"tp", Shard{.axis = 1, .unit = unit}}};
    const Var product = matmul(inner, Weight(name + ".dense.weight", {kWidth, width}, by_input),
                               {.transpose_b = true});
    const Var bias = Weight(name + ".dense.bias", {kWidth});
    return LayerNorm(name + ".LayerNorm", product.Named(tower_ + name + ".dense") + bias + x);
  }

  Var Attention(const std::string& name, Var x, Var padding) {
    const auto heads = [&](const std::string& role) {
      const Var all = Expand(name + role, x, kWidth, kHeadWidth);
      return transpose(reshape(all, {"batch", seq_, kHeads, kHeadWidth}), {0, 2, 1, 3});
    };
    const Var query = heads(".query");
    const Var key = heads(".key");
    const Var value = heads(".value");
    const Var scores = matmul(query, key, {.transpose_b = true});
    const Var weights = softmax(scores, padding, {.scale = 1 / std::sqrt(kHeadWidth)});
    return reshape(transpose(matmul(weights, value), {0, 2, 1, 3}), {"batch", seq_, kWidth})
        .Named(tower_ + name);
  }

  Var MeanOfTokens(Var x, Var attention_mask) {
    const Var present = reshape(cast(attention_mask, DType::kF32), {"batch", seq_, 1});
    const Var total = sum(x * present, {.axes = {1}});
    const Var count = sum(present, {.axes = {1}});
    return total / maximum(count, constant(graph_, 1e-9));
  }

  Var Normalise(Var x) {
    const Var length = sqrt(sum(x * x, {.axes = {1}, .keepdims = true}));
    return x / maximum(length, constant(graph_, 1e-12));
  }

  plait::Graph& graph_;
  DType dtype_;  // This is the type of the weights and the layers. The embedding is f32.
  std::string tower_;
  std::string seq_;
};

// The loss pulls each word nearer to its own definition than to the others in its batch.
void AddTraining(plait::Graph& graph, DType dtype) {
  const Var words = cast(MiniLm(graph, dtype, "word.").Embed(/*recompute=*/true), dtype);
  const Var definitions =
      cast(MiniLm(graph, dtype, "definition.").Embed(/*recompute=*/true), dtype);
  const plait::Tensor first_log_scale = *plait::Tensor::Of<double>({}, {std::log(20)});
  const Var scale = exp(graph.Param("log_scale", DType::kF32, {}, {.value = first_log_scale}));
  const Var loss = clip_loss(words, definitions, scale);
  std::vector<Var> params;
  for (const plait::Declaration& param : graph.params()) params.push_back(*graph.Find(param.name));
  const plait::DescentOptions descent{.lr = 1e-4,
                                      .weight_decay = 0.01,
                                      .decay_vectors = false,
                                      .clip_norm = 1,
                                      .warmup_steps = 10,
                                      .total_steps = 300,
                                      .state_placement = {{"dp", Shard{0}}}};
  graph.Output("loss", loss);
  graph.Output("scale", scale);
  graph.Output("gradient_norm", adamw(loss, params, descent));
}

}  // namespace

int main(int argc, char** argv) {
  const bool train = argc > 2 && std::string(argv[2]) == "train";
  const int fewest = train ? 3 : 2;
  const absl::StatusOr<DType> dtype = plait::ParseDType(argc > fewest ? argv[fewest] : "f32");
  if (argc < fewest || argc > fewest + 1 || !dtype.ok() || !IsFloat(*dtype)) {
    std::cerr << "usage: minilm GRAPH.json [train] [f32|f16|bf16]\n";
    return 2;
  }
  plait::Graph graph({{"dp", 1}, {"tp", 1}});
  graph.SetWeights(std::filesystem::path(argv[1]).replace_filename("model.safetensors"));
  if (train) {
    AddTraining(graph, *dtype);
  } else {
    graph.Output("embedding", MiniLm(graph, *dtype, "").Embed(/*recompute=*/false));
  }

  const absl::Status saved = SaveGraph(graph, argv[1]);
  if (!saved.ok()) std::cerr << saved.message() << '\n';
  return saved.ok() ? 0 : 1;
}
