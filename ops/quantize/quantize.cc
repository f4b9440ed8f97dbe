#include "plait/ops/quantize/quantize.h"

#include <utility>
#include <vector>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/quantize/kernels.h"
#include "plait/ops/quantize/pass.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"
#include "plait/ops/statistics/statistics.h"

namespace plait {
namespace internal {
namespace {

// The rules of an operator whose inputs, from `kFirst` on, are the parts of a quantised matrix.
template <int kFirst>
class ReadsQuantized : public Operator {
 protected:
  enum : uint8_t { kRow, kColumn, kFirstOther };

  // Returns [N, K].
  absl::StatusOr<DimExprs> CheckMatrix(const ShapeContext& in) const {
    const auto& [values, scales, zeros] = std::tie(in[kFirst], in[kFirst + 1], in[kFirst + 2]);
    // A product is 0 if either of its factors is.
    if (values.dtype != DType::kU8 || values.rank() != 5 ||
        !in.MayEqual((values.shape[2] - 8) * (values.shape[2] - 4), 0) ||
        !in.MayEqual(values.shape[3], kTileRows) || !in.MayEqual(values.shape[4], kWordBytes)) {
      return BadInput("the values are ", values.dtype, " ", ToString(values.shape),
                      ", but must be u8 [N / 16, K / 32, 8 or 4, 16, 4]");
    }
    ABSL_RETURN_IF_ERROR(RequireFloat("scales", scales));
    if (scales.rank() != 3 || !in.MayEqual(scales.shape[0], values.shape[0]) ||
        !in.MayEqual(scales.shape[2], kTileRows)) {
      return BadInput("the scales are ", ToString(scales.shape), ", but must be [", values.shape[0],
                      ", blocks, 16]");
    }
    const DimExpr& tiles = values.shape[1];
    const DimExpr& blocks = scales.shape[1];
    const DimExpr left_over = tiles - tiles / Larger(blocks, 1) * blocks;
    if (!in.MayEqual(left_over * (blocks - 2 * tiles), 0)) {
      return BadInput("rows of ", tiles * kTileColumns, " cannot have ", blocks,
                      " blocks: a block has 16 elements or a multiple of 32");
    }
    if (zeros.dtype != DType::kU8 ||
        (zeros.rank() > 0 && !in.MayEqual(zeros.shape, scales.shape))) {
      return BadInput("the zero points are ", zeros.dtype, " ", ToString(zeros.shape),
                      ", but must be u8, with the shape of the scales or a scalar");
    }
    return DimExprs{values.shape[0] * kTileRows, values.shape[1] * kTileColumns};
  }

  std::vector<Labels> MatrixLabels(const ShardingContext& node) const {
    const Labels scales = {kRow, node.in[kFirst + 1].shape[1] == 1 ? kWhole : kColumn, kWhole};
    return {{kRow, kColumn, kWhole, kWhole, kWhole},
            scales,
            node.in[kFirst + 2].rank() == 0 ? Labels() : scales};
  }

  Quantized<Var> MatrixIn(const std::vector<Var>& inputs) const {
    return {inputs[kFirst], inputs[kFirst + 1], inputs[kFirst + 2]};
  }

  // Takes the f32 gradient of the whole matrix.
  static Var GradientOfScales(Quantized<Var> w, Var of_matrix) {
    const auto [dtype, shape] = TypeOf(w.scales);
    const int64_t block = shape[1] == 0 ? 0 : TypeOf(of_matrix).shape[1] / shape[1];
    w.scales = expand(ScalarLike(of_matrix, 1), {shape.begin(), shape.end()});
    const Var terms = reshape(of_matrix * dequantize(w), {shape[0], kTileRows, shape[1], block});
    return cast(transpose(sum(terms, {{3}}), {0, 2, 1}), dtype);
  }

  int BitsOf(const Piece& piece) const { return static_cast<int>(piece.input(kFirst).shape()[2]); }

  // Appends the parts as `QuantizedMatrix` describes them.
  void AddParts(const Piece& piece, std::vector<Operand>& inputs) const {
    for (int i = kFirst; i < kFirst + 3; ++i) {
      Operand part = piece.plan().Dense(piece.input(i));
      if (part.layout.offset % kTileRows != 0) {
        const Operand aligned = piece.Temporary(part.dtype(), part.shape());
        piece.plan().Copy(std::exchange(part, aligned), aligned);
      }
      const Shape& shape = part.shape();
      const int64_t across = shape.empty() ? 0 : ElementCount(std::span(shape).subspan(1));
      inputs.push_back(
          shape.empty() ? part
                        : piece.plan().Reshape(part, {shape[0] * kTileRows, across / kTileRows}));
    }
  }

  // Launches a kernel whose result is the output as a matrix.
  static void LaunchToRows(Piece& piece, Kernel kernel, std::vector<Operand> inputs) {
    PlanBuilder& plan = piece.plan();
    const Shape shape = piece.output_box(0).shape;
    const Operand y =
        plan.OnGpu(piece.position()) ? piece.NewOutput() : piece.Temporary(DType::kF32, shape);
    plan.Launch(std::move(kernel), std::move(inputs), {plan.Reshape(y, AsRows(shape))});
    piece.ConvertToOutput(y);
  }

  static Shape AsRows(const Shape& shape) {
    return {ElementCount(std::span(shape).first(shape.size() - 1)), shape.back()};
  }
};

class Dequantize final : public Cloneable<Dequantize, ReadsQuantized<0>> {
 public:
  OperatorInfo info() const override {
    return {"dequantize", "values, scales, zero_points, ids?",
            "A quantised matrix as floats, or its rows at the ids."};
  }
  Attributes attributes() override { return {{"dtype", &options.dtype}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_ASSIGN_OR_RETURN(DimExprs shape, CheckMatrix(in));
    if (!IsFloat(options.dtype)) return BadInput("its dtype must be a float, not ", options.dtype);
    if (in.size() > 3) {
      ABSL_RETURN_IF_ERROR(RequireIntegers("ids", in[3]));
      shape.insert(shape.erase(shape.begin()), in[3].shape.begin(), in[3].shape.end());
    }
    return Types{{options.dtype, std::move(shape)}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    AxisRule rule{MatrixLabels(node), {{kRow}}};
    if (node.in.size() > 3) {
      rule.outputs[0] = rule.inputs.emplace_back(Consecutive(node.in[3].rank(), kFirstOther));
    }
    rule.outputs[0].push_back(kColumn);
    rule.exact = {kRow};  // One piece has each row, and the others give -0.
    return node.Follow(rule);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Quantized<Var> w = MatrixIn(node.inputs);
    Var of_matrix = cast(node.grads[0], DType::kF32);
    if (node.inputs.size() > 3) of_matrix = ScatterRows(of_matrix, node.inputs[3], dequantize(w));
    return Gradients{{}, GradientOfScales(w, of_matrix)};
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    std::vector<Operand> inputs;
    AddParts(piece, inputs);
    if (piece.input_count() > 3) {
      const Operand ids = plan.Dense(plan.As(DType::kI64, piece.input(3)));
      inputs.push_back(plan.Reshape(ids, {ids.layout.size()}));
    }
    const TablePiece rows{piece.input_box(0).begin[0] * kTileRows,
                          piece.whole_input(0)[0] * kTileRows};
    LaunchToRows(piece, DequantizeKernel{BitsOf(piece), rows}, std::move(inputs));
  }

  DequantizeOptions options;
};

class QuantizedMatMul final : public Cloneable<QuantizedMatMul, ReadsQuantized<1>> {
 public:
  OperatorInfo info() const override {
    return {"quantized_matmul", "x, values, scales, zero_points, x_scale?, x_zero_point?",
            "The product of x and the transpose of a quantised matrix.", Kind::kQuantizedMatMul};
  }
  Attributes attributes() override { return {{"round_x", &options.round_x}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_RETURN_IF_ERROR(RequireFloat("x", in[0]));
    ABSL_ASSIGN_OR_RETURN(const DimExprs matrix, CheckMatrix(in));
    if (in[0].rank() == 0 || !in.MayEqual(in[0].shape.back(), matrix[1])) {
      return BadInput("x is ", ToString(in[0].shape), ", but the rows of the matrix have ",
                      matrix[1], " elements");
    }
    if (options.round_x && !in.MayBeAtMost(in[2].shape[1], Larger(in[1].shape[1], 1))) {
      return BadInput("round_x needs blocks of at least 32 elements");
    }
    if (in.size() > 4) ABSL_RETURN_IF_ERROR(CheckGivenRounding(in, matrix[1]));
    DimExprs shape = in[0].shape;
    shape.back() = matrix[0];
    return Types{{in[0].dtype, std::move(shape)}};
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& out) const override {
    return StepsFor(out, in[0].back());
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Labels leading = Consecutive(node.in[0].rank() - 1, kFirstOther);
    AxisRule rule{MatrixLabels(node), {leading}};
    rule.inputs.insert(rule.inputs.begin(), leading)->push_back(kColumn);
    rule.inputs.resize(node.in.size());
    rule.outputs[0].push_back(kRow);
    return node.Follow(rule);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Quantized<Var> w = MatrixIn(node.inputs);
    const auto as_rows = [](Var x) {
      const Shape rows = AsRows(TypeOf(x).shape);
      return reshape(x, {rows[0], rows[1]});
    };
    const Var dy = cast(node.grads[0], DType::kF32);
    const Var of_matrix = matmul(as_rows(dy), as_rows(Rounded(node.inputs)), {.transpose_a = true});
    return Gradients{cast(matmul(dy, dequantize(w)), node.inputs[0].dtype()),
                     {},
                     GradientOfScales(w, of_matrix)};
  }

  Var Decompose(const std::vector<Var>& inputs) const override {
    return cast(matmul(Rounded(inputs), dequantize(MatrixIn(inputs)), {.transpose_b = true}),
                inputs[0].dtype());
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    Operand x = piece.input(0);
    if (x.shape().back() == 0) return plan.Fill(piece.NewOutput(), 0);
    x = plan.OnGpu(piece.position()) ? plan.Dense(x) : plan.As(DType::kF32, x);
    std::vector<Operand> inputs = {plan.Dense(plan.Reshape(x, AsRows(x.shape())), 1)};
    AddParts(piece, inputs);
    for (int i = 4; i < piece.input_count(); ++i) inputs.push_back(piece.input(i));
    const Rounding rounding = piece.input_count() > 4 ? Rounding::kGiven
                              : options.round_x       ? Rounding::kByBlock
                                                      : Rounding::kNone;
    LaunchToRows(piece, QuantizedMatMulKernel{BitsOf(piece), rounding}, std::move(inputs));
  }

  QuantizedMatMulOptions options;

 private:
  absl::Status CheckGivenRounding(const ShapeContext& in, const DimExpr& depth) const {
    if (options.round_x) return BadInput("give either round_x or x_scale, not both");
    if (in.size() != 6 || in[4].dtype != DType::kF32 || in[5].dtype != DType::kU8 ||
        in[4].rank() + in[5].rank() > 0) {
      return BadInput("x_scale must be an f32 scalar, and x_zero_point a u8 scalar");
    }
    if (!in.MayEqual(in[1].shape[2], 8) || !in.MayEqual(in[2].shape[1], 1) ||
        !in.MayBeAtMost(depth, kLongestIntegerSum)) {
      return BadInput("with x_scale, the matrix must have 8 bits, one block for each row, and ",
                      "rows of at most ", kLongestIntegerSum, " elements");
    }
    return absl::OkStatus();
  }

  // Returns the f32 values that the kernels multiply in place of x.
  Var Rounded(const std::vector<Var>& inputs) const {
    const Var x = cast(inputs[0], DType::kF32);
    // From 2^23 on, an f32 has no fraction.
    const auto nearest = [](Var steps) { return steps + 0x1.8p23 - 0x1.8p23; };
    if (inputs.size() > 4) {
      const Var zero = cast(inputs[5], DType::kF32);
      const Var steps = nearest(clip(x / inputs[4], -zero, 255 - zero));
      // An infinite x saturates, so it cannot be the term that carries the gradient.
      const Var finite = clip(x, -0x1p127, 0x1p127);
      return stop_grad(steps * inputs[4]) + (finite - stop_grad(finite));
    }
    if (!options.round_x) return x;
    const Shape shape = TypeOf(x).shape;
    std::vector<Dim> in_blocks(shape.begin(), shape.end() - 1);
    in_blocks.insert(in_blocks.end(), {shape.back() / kTileColumns, kTileColumns});
    const Var blocks = reshape(x, in_blocks);
    const Var largest = maximum(max(abs(blocks), {{-1}, true}), kLeastMagnitude);
    const Var rounded = nearest(blocks * (127 / largest)) * (largest * (1.0F / 127));
    return stop_grad(reshape(rounded, {shape.begin(), shape.end()})) + (x - stop_grad(x));
  }
};

// Returns the size of an axis of the matrix without its padding, if it has any.
std::optional<int64_t> UnpaddedSize(const Quantized<Var>& w, int axis) {
  if (!w.values || w.shape.size() != 2 || w.values.shape().size() != 5) return std::nullopt;
  const Dim padded = w.values.shape()[axis] * (axis == 0 ? kTileRows : kTileColumns);
  return padded == w.shape[axis] ? std::nullopt : std::optional(w.shape[axis]);
}

// Cuts the padding of the matrix's `axis` from axis `of_result` of y.
Var Unpadded(Arg y, const Quantized<Var>& w, int axis, int64_t of_result) {
  const std::optional<int64_t> size = UnpaddedSize(w, axis);
  return size ? slice(y, {.axis = of_result, .stop = *size}) : Var(y);
}

Arg PaddedFor(Arg x, const Quantized<Var>& w) {
  const std::optional<int64_t> depth = UnpaddedSize(w, 1);
  if (!depth || !x || x.shape().empty()) return x;
  std::vector<Dim> shape = x.shape();
  shape.back() = w.values.shape()[1] * kTileColumns - *depth;
  return {concat({x, expand(ScalarLike(x, 0), shape)}, -1, x.where), x.where};
}

}  // namespace

void RegisterQuantize(Builtins& builtins) {
  builtins.operators.Add(Dequantize());
  builtins.operators.Add(QuantizedMatMul());
  builtins.quantize = QuantizeProducts;
}

}  // namespace internal

Var quantized_matmul(Arg x, const Quantized<Var>& w, QuantizedMatMulOptions options) {
  const Var y = Apply(internal::With<internal::QuantizedMatMul>(options),
                      {internal::PaddedFor(x, w), w.values, w.scales, w.zero_points});
  return internal::Unpadded({y, x.where}, w, 0, -1);
}

Var quantized_matmul(Arg x, const Quantized<Var>& w, Arg x_scale, Arg x_zero_point) {
  const Var y = Apply(internal::QuantizedMatMul(), {internal::PaddedFor(x, w), w.values, w.scales,
                                                    w.zero_points, x_scale, x_zero_point});
  return internal::Unpadded({y, x.where}, w, 0, -1);
}

Var dequantize(const Quantized<Var>& w, DequantizeOptions options, SourceLocation where) {
  const Var matrix = Apply(internal::With<internal::Dequantize>(options),
                           {{w.values, where}, w.scales, w.zero_points});
  return internal::Unpadded({internal::Unpadded({matrix, where}, w, 0, 0), where}, w, 1, 1);
}

Var dequantize(const Quantized<Var>& w, Arg ids, DequantizeOptions options) {
  // An id may not reach the padding, and a negative one counts from the last real row.
  if (const std::optional<int64_t> rows = internal::UnpaddedSize(w, 0)) {
    ids = {gather({internal::ArangeBeside(w.values, *rows), ids.where}, ids), ids.where};
  }
  const Var rows = Apply(internal::With<internal::Dequantize>(options),
                         {{w.values, ids.where}, w.scales, w.zero_points, ids});
  return internal::Unpadded({rows, ids.where}, w, 1, -1);
}

}  // namespace plait
