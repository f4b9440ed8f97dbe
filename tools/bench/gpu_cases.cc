#include "plait/tools/bench/gpu_cases.h"

#include <bit>
#include <cmath>
#include <numeric>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "plait/tools/bench/cases.h"

namespace plait::bench {
namespace {

constexpr DType kBF16 = DType::kBF16, kF16 = DType::kF16, kF32 = DType::kF32;

// Params and scalars have this deviation. A larger one would saturate softmaxes, and hide mistakes.
constexpr float kSmall = 0.05F;
// A loss's seed has this one. As in training, it keeps the peers' f16 gradients from underflowing.
constexpr float kLossScale = 256;

enum Direction : uint8_t { kForward, kWithBackward };

struct Operand {
  std::string name;
  Shape shape;
  std::optional<DType> dtype;  // The default is the case's type.
};

using Vars = std::vector<Var>;
using Function = std::function<Var(const Vars&)>;

// Returns the side of a square of half elements that has about `bytes`.
int64_t SideOf(int64_t bytes) {
  return std::bit_floor(static_cast<uint32_t>(std::sqrt(bytes / 2)));
}

Var Declare(Graph& graph, const Operand& operand, DType dtype) {
  return graph.Input(operand.name, operand.dtype.value_or(dtype),
                     {operand.shape.begin(), operand.shape.end()});
}

// Builds y0 = function(inputs). With a `seed`, y1 and on are the float inputs' gradients.
std::function<Graph()> GraphOf(DType dtype, const std::vector<Operand>& inputs,
                               const Function& function, const std::optional<Operand>& seed = {}) {
  return [=] {
    Graph graph;
    Vars all, floats;
    for (const Operand& input : inputs) {
      all.push_back(Declare(graph, input, dtype));
      if (IsFloat(input.dtype.value_or(dtype))) floats.push_back(all.back());
    }
    const Var y = function(all);
    OutputAll(graph, {y});
    if (seed) OutputAll(graph, grad({y}, floats, {Declare(graph, *seed, dtype)}));
    return graph;
  };
}

// Builds the list. The least bytes of a case are given in passes over its main tensor, which
// leaves out vectors such as gamma and ids: they add well under a hundredth.
class CaseList {
 public:
  explicit CaseList(int64_t bytes) : bytes_(bytes), side_(SideOf(bytes)) {}

  std::vector<GpuCase> Take() { return std::move(cases_); }

  // `kind` is "softmax", "masked softmax", "causal softmax" or "rms_norm".
  void RowWise(const std::string& kind, DType dtype, int64_t width, Direction direction) {
    const int64_t rows = Rows(dtype, width)[0], queries = std::min(rows, width);
    const Shape shape = {rows / queries, queries, width};
    std::vector<Operand> inputs = {{"x", shape}};
    const Causal causal = kind == "causal softmax" ? Causal::kBottomRight : Causal::kNone;
    Function function = [=](const Vars& v) { return softmax(v[0], {.causal = causal}); };
    if (kind == "masked softmax") {
      inputs.push_back({"mask", {shape[0], 1, width}, DType::kBool});
      function = [](const Vars& v) { return softmax(v[0], v[1], {.scale = 0.125}); };
    } else if (kind == "rms_norm") {
      inputs.push_back({"gamma", {width}});
      function = [](const Vars& v) { return rms_norm(v[0], v[1]); };
    }
    Streaming(kind, absl::StrCat(" rows of ", width), dtype, direction == kForward ? 2 : 5, inputs,
              function, SeedOf(direction, shape))
        .target = 0.9;
  }

  void LayerNorm(DType dtype, Direction direction) {
    const Shape shape = Rows(dtype, 1024);
    Streaming(
        "layer_norm", "", dtype, direction == kForward ? 2 : 5,
        {{"x", shape}, {"gamma", {1024}}, {"beta", {1024}}},
        [](const Vars& v) { return layer_norm(v[0], v[1], v[2]); }, SeedOf(direction, shape));
  }

  void ResidualLayerNorm(DType dtype) {
    const Shape shape = Rows(dtype, 1024);
    Streaming("residual layer_norm", "", dtype, 3,
              {{"x", shape}, {"residual", shape}, {"gamma", {1024}}, {"beta", {1024}}},
              [](const Vars& v) { return layer_norm(v[0] + v[1], v[2], v[3]); });
  }

  void Sums(DType dtype, Direction direction) {
    const Shape shape = Rows(dtype, 4096);
    for (const auto& [work, axes, left] : {std::tuple{"sum over axis 0", Axes{0}, Shape{shape[1]}},
                                           {"sum over axis 1", Axes{1}, Shape{shape[0]}},
                                           {"sum of all", Axes(), Shape()}}) {
      Streaming(
          work, "", dtype, direction == kForward ? 1 : 2, {{"x", shape}},
          [axes](const Vars& v) { return sum(v[0], {axes}); }, SeedOf(direction, left))
          .target = 0.9;
    }
  }

  void CrossEntropy(DType dtype) {
    const Shape shape = Rows(dtype, 2 * side_);
    Streaming(
        "cross_entropy", "", dtype, 3, {{"x", shape}, {"labels", {shape[0]}, DType::kI64}},
        [](const Vars& v) { return cross_entropy(v[0], v[1]); }, Operand{"dy", {}, kF32})
        .ids = shape[1];
  }

  void Elementwise(DType dtype) {
    const Shape shape = Rows(dtype, 4096);
    Streaming("add", "", dtype, 3, {{"x", shape}, {"b", shape}},
              [](const Vars& v) { return v[0] + v[1]; });
    Streaming("gelu", "", dtype, 2, {{"x", shape}}, [](const Vars& v) { return gelu(v[0]); });
    Streaming("silu(x) * b + bias", "", dtype, 3, {{"x", shape}, {"b", shape}, {"bias", {4096}}},
              [](const Vars& v) { return silu(v[0]) * v[1] + v[2]; });
  }

  void Cast(DType from, DType to) {
    Streaming(absl::StrCat("cast to ", to, " from"), "", from,
              1 + static_cast<double>(SizeOf(to)) / static_cast<double>(SizeOf(from)),
              {{"x", Rows(from, 4096)}}, [=](const Vars& v) { return cast(v[0], to); });
  }

  // The reshapes merge axes that the transposes have parted, so neither result can be a view.
  void Copies(DType dtype) {
    Streaming("transposing copy", "", dtype, 2, {{"x", Rows(dtype, side_)}},
              [](const Vars& v) { return reshape(transpose(v[0], {1, 0}), {-1}); });
    const int64_t tokens = side_ / 16;
    const Shape heads = {Rows(dtype, 16 * tokens * 64)[0], 16, tokens, 64};
    Streaming("swap of heads and tokens", "", dtype, 2, {{"x", heads}},
              [](const Vars& v) { return reshape(transpose(v[0], {0, 2, 1, 3}), {-1, 16 * 64}); });
  }

  // There are as many ids as rows. Each id reads a row, though some rows come up twice.
  void Gather(DType dtype) {
    const Shape shape = Rows(dtype, 4096);
    Streaming(
        "gather", "", dtype, 4, {{"x", shape}, {"ids", {shape[0]}, DType::kI64}},
        [](const Vars& v) { return gather(v[0], v[1]); }, Operand{"dy", shape})
        .ids = shape[0];
  }

  // An optimiser checks its loss, which reads w and x, and writes and reads their product. The
  // backward pass is the cheapest there is: it reads x and writes the gradient. The step reads
  // that, and reads and writes the param and its f32 state: two moments, and for a half type what
  // rounding took off.
  void AdamW(DType dtype) {
    const Shape shape = Rows(kF32, 4096);
    const auto build = [=] {
      Graph graph;
      const Var w = graph.Param("w", dtype, shape);
      adamw(sum(w * Declare(graph, {"x", shape}, dtype)), {w}, {.weight_decay = 0.01});
      OutputAll(graph, {constant(graph, 0)});  // A graph needs an output.
      return graph;
    };
    const int64_t elements = shape[0] * shape[1];
    const int64_t states = dtype == kF32 ? 2 : 3;
    Add("AdamW step", " with backward", dtype, build, elements).least_bytes =
        elements * (9 * SizeOf(dtype) + 2 * states * SizeOf(kF32));
  }

  void Linear(DType dtype) {
    const int64_t n = side_ / 2;
    const auto build = GraphOf(dtype, {{"x", {n, n}}, {"w", {n, n}}, {"bias", {n}}},
                               [](const Vars& v) { return matmul(v[0], v[1]) + v[2]; });
    Add("product with bias", "", dtype, build, n * n).flops = 2 * n * n * n;
  }

  // Its four products are the logits, the same again, and the two gradients.
  void ClipLoss(DType dtype) {
    const Shape shape = {side_, 512};
    const auto build = GraphOf(
        dtype, {{"image", shape}, {"text", shape}, {"scale", {}, kF32}},
        [](const Vars& v) { return clip_loss(v[0], v[1], v[2]); }, Operand{"dy", {}, kF32});
    GpuCase& added =
        Add("clip_loss", ToString(shape) + " with backward", dtype, build, side_ * side_);
    added.flops = 4 * (2 * side_ * side_ * shape[1]);
    added.target = 0.8;
  }

  // `kind` is "attention", "causal attention" or "padded attention". An element is a score that the
  // diagonal leaves visible. It takes part in two products forward, and at least five backward.
  void Attention(const std::string& kind, DType dtype, int64_t width, Direction direction) {
    const int64_t batch = std::max<int64_t>(side_ / 4096, 1), heads = 1024 / width;
    const int64_t tokens = std::max<int64_t>(side_ / 8, 16);
    const Shape shape = {batch, heads, tokens, width};
    std::vector<Operand> inputs = {{"q", shape}, {"k", shape}, {"v", shape}};
    if (kind == "padded attention") inputs.push_back({"mask", {batch, 1, 1, tokens}, DType::kBool});
    const bool causal = kind == "causal attention";
    const auto function = [=](const Vars& v) {
      const AttentionOptions options{.causal = causal ? Causal::kSquare : Causal::kNone};
      return v.size() == 3 ? attention(v[0], v[1], v[2], options)
                           : attention(v[0], v[1], v[2], v[3]);
    };
    const int64_t scores = batch * heads * (causal ? tokens * (tokens + 1) / 2 : tokens * tokens);
    Add(kind, ToString(shape) + (direction == kForward ? "" : " with backward"), dtype,
        GraphOf(dtype, inputs, function, SeedOf(direction, shape)), scores)
        .flops = scores * 2 * width * (direction == kForward ? 2 : 7);
  }

  // One row reads the whole matrix, as a step of generation does.
  void QuantizedRow(int64_t bits) {
    const int64_t columns = side_ / 2, bands = bytes_ * 8 / bits / columns / 16;
    const Shape values = {bands, columns / 32, bits, 16, 4},
                scales = {bands, bits == 8 ? 1 : columns / 32, 16};
    const double passes =
        1 + static_cast<double>(2 * ElementsOf(scales)) / static_cast<double>(bytes_);
    Streaming(absl::StrCat("int", bits, " product of one row"), "", kF16, passes,
              {{"x", {1, columns}},
               {"values", values, DType::kU8},
               {"scales", scales},
               {"zero", {}, DType::kU8}},
              [](const Vars& v) { return quantized_matmul(v[0], {v[1], v[2], v[3]}); })
        .ids = 256;
  }

  // The graph file is in f32, and its constants take that type by default.
  void MiniLm(DType dtype, int64_t batch, int64_t tokens) {
    batch = std::max<int64_t>(batch * side_ / SideOf(kFullBytes), 1);
    tokens = std::max<int64_t>(tokens * side_ / SideOf(kFullBytes), 16);
    const auto build = [dtype]() -> absl::StatusOr<Graph> {
      ABSL_ASSIGN_OR_RETURN(Graph graph, LoadGraph("examples/minilm/graph.json"));
      graph.SetWeights("");
      ABSL_ASSIGN_OR_RETURN(const std::string text, FormatGraph(graph));
      return ParseGraph(absl::StrReplaceAll(
          text, {{"f32", std::string(Name(dtype))},
                 {R"("constant",)", absl::StrCat(R"("constant", "dtype": ")", dtype, "\",")}}));
    };
    Add("MiniLM", absl::StrCat(" at ", batch, "×", tokens), dtype, build, batch * tokens * 384)
        .dims = {{"batch", batch}, {"seq", tokens}};
  }

 private:
  Shape Rows(DType dtype, int64_t width) const { return {bytes_ / SizeOf(dtype) / width, width}; }

  static std::optional<Operand> SeedOf(Direction direction, const Shape& shape) {
    return direction == kForward ? std::nullopt : std::optional(Operand{"dy", shape});
  }

  GpuCase& Add(const std::string& work, const std::string& detail, DType dtype,
               std::function<absl::StatusOr<Graph>()> build, int64_t elements) {
    cases_.push_back(
        {absl::StrCat(work, " ", dtype, detail), work, dtype, std::move(build), elements});
    return cases_.back();
  }

  GpuCase& Streaming(const std::string& work, const std::string& detail, DType dtype, double passes,
                     const std::vector<Operand>& inputs, const Function& function,
                     const std::optional<Operand>& seed = {}) {
    GpuCase& added = Add(work, detail + (seed ? " with backward" : ""), dtype,
                         GraphOf(dtype, inputs, function, seed), bytes_ / SizeOf(dtype));
    added.least_bytes = static_cast<int64_t>(passes * static_cast<double>(bytes_));
    return added;
  }

  int64_t bytes_;
  int64_t side_;
  std::vector<GpuCase> cases_;
};

}  // namespace

// The cases with a target come first, since a run may be short of time. f16 differs from bf16 only
// in its conversions, so it has few cases.
std::vector<GpuCase> GpuCases(int64_t bytes) {
  CaseList list(bytes);
  for (const DType dtype : {kBF16, kF16, kF32}) list.ClipLoss(dtype);
  list.Sums(kBF16, kForward);
  for (const DType dtype : {kBF16, kF32}) list.Sums(dtype, kWithBackward);
  for (const std::string kind : {"softmax", "rms_norm", "masked softmax", "causal softmax"}) {
    const bool plain = kind == "softmax" || kind == "rms_norm";
    for (const int64_t width : {128, 1024, 4096, 16384}) {
      list.RowWise(kind, kBF16, width, kForward);
      list.RowWise(kind, kBF16, width, kWithBackward);
      if (plain) list.RowWise(kind, kF32, width, kWithBackward);
    }
    list.RowWise(kind, kF16, 1024, kWithBackward);
  }
  for (const Direction direction : {kForward, kWithBackward}) {
    list.Attention("attention", kBF16, 64, direction);
    list.Attention("causal attention", kBF16, 128, direction);
  }
  list.Attention("attention", kF16, 128, kForward);
  list.Attention("padded attention", kBF16, 64, kForward);
  list.LayerNorm(kBF16, kForward);
  for (const DType dtype : {kBF16, kF32}) {
    list.LayerNorm(dtype, kWithBackward);
    list.ResidualLayerNorm(dtype);
    list.CrossEntropy(dtype);
    list.Elementwise(dtype);
    list.Copies(dtype);
    list.Gather(dtype);
    list.AdamW(dtype);
    list.Linear(dtype);
  }
  list.Elementwise(kF16);
  list.Cast(kF32, kBF16);
  list.Cast(kBF16, kF32);
  for (const int bits : {8, 4}) list.QuantizedRow(bits);
  list.MiniLm(kF32, 8, 128);
  for (const auto& [batch, tokens] : {std::pair{1, 32}, {8, 128}, {64, 256}}) {
    list.MiniLm(kF16, batch, tokens);
  }
  return list.Take();
}

GpuCase DeviceCopy(int64_t bytes) {
  const auto build = GraphOf(kF32, {{"x", {bytes / 4}}}, [](const Vars& v) { return v[0]; });
  return {"copy", "a device copy", kF32, build, bytes / 4, 2 * bytes};
}

GpuCase SquareProduct(int64_t bytes, DType dtype) {
  const int64_t n = SideOf(bytes) / 2;
  const auto build = GraphOf(dtype, {{"x", {n, n}}, {"w", {n, n}}},
                             [](const Vars& v) { return matmul(v[0], v[1]); });
  return {absl::StrCat("product ", dtype), "cuBLASLt", dtype, build, n * n, 0, 2 * n * n * n};
}

SessionOptions OptionsOf(const GpuCase& work, const std::string& gpu) {
  return {.devices = {gpu}, .missing_param = [=](const Declaration& param) {
            return RandomTensor(param.dtype, ShapeOf(work, param), {.deviation = kSmall});
          }};
}

Shape ShapeOf(const GpuCase& work, const Declaration& operand) {
  Shape shape;
  for (const Dim& dim : operand.shape) {
    shape.push_back(dim.named() ? work.dims.at(dim.name) : dim.size);
  }
  return shape;
}

int64_t ElementsOf(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

absl::StatusOr<Tensor> RandomInput(const GpuCase& work, const Declaration& input) {
  const float deviation = !input.shape.empty() ? 1 : input.name == "dy" ? kLossScale : kSmall;
  return RandomTensor(input.dtype, ShapeOf(work, input), {deviation, work.ids});
}

}  // namespace plait::bench
