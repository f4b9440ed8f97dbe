#include "plait/ops/cross_entropy/linear.h"

#include <algorithm>
#include <array>
#include <utility>

#include "plait/ops/cross_entropy/class_loss.h"
#include "plait/ops/cross_entropy/kernels.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/matmul/contraction.h"
#include "plait/ops/reduce/emit.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {
namespace {

// Emits one position's work on a linear layer, whose rows it flattens. Each chunk of classes takes
// the ordinary kernels of products and of cross_entropy, so no back end needs a kernel of its own.
class ClassChunks {
 public:
  enum Input : uint8_t { kX, kLabels, kWeight };

  struct Chunk {
    int64_t first;  // This counts from the position's first class.
    int64_t count;
  };

  // The node has a bias if it has an input with the index `bias`.
  ClassChunks(const Piece& piece, LinearOptions options, int bias)
      : piece_(piece),
        plan_(piece.plan()),
        options_(options),
        rows_(piece.input(kLabels).layout.size()),
        x_(plan_.Reshape(piece.input(kX), {rows_, piece.input(kX).shape().back()})),
        labels_(plan_.Reshape(LabelsAt(piece), {rows_})),
        bias_(bias < piece.input_count() ? &piece.input(bias) : nullptr) {}

  // Returns the labels of x, the labels, the weight and the bias.
  static std::array<Labels, 4> LabelsOf(const ShardingContext& node, LinearOptions options) {
    const int row_axes = node.in[kLabels].rank();
    Labels weight = {kWhole, kWhole};
    weight[options.class_axis()] = row_axes;
    return {RowVectors(row_axes), Consecutive(row_axes), weight, {row_axes}};
  }

  static double MultiplyAdds(std::span<const Shape> in) {
    return StepsFor(in[kLabels], ElementCount(in[kWeight]));
  }

  int64_t rows() const { return rows_; }
  const Operand& labels() const { return labels_; }

  // A position without classes has one empty chunk.
  std::vector<Chunk> List() const {
    constexpr int64_t kInstructionsEach = 8;
    const int64_t classes = piece_.input(kWeight).shape()[options_.class_axis()];
    std::vector<Chunk> chunks = {{0, std::min(classes, kClassLeaf)}};
    if (!plan_.Admits(classes / kClassLeaf * kInstructionsEach)) return chunks;
    for (int64_t first = kClassLeaf; first < classes; first += kClassLeaf) {
      chunks.push_back({first, std::min(classes - first, kClassLeaf)});
    }
    return chunks;
  }

  ClassPiece ClassesOf(Chunk chunk) const {
    const int axis = options_.class_axis();
    return {piece_.input_box(kWeight).begin[axis] + chunk.first, piece_.whole_input(kWeight)[axis]};
  }

  Operand Logits(Chunk chunk) const {
    Operand product = piece_.Temporary(options_.dtype, {rows_, chunk.count});
    EmitContraction(plan_, {{kRow, kDepth}, WeightAxes(), {kRow, kClass}}, x_,
                    PartOf(piece_.input(kWeight), chunk), product);
    if (bias_ == nullptr) return product;
    // cuBLASLt can add only a bias that starts a buffer.
    const Operand bias = piece_.Temporary(options_.dtype, {chunk.count});
    plan_.Copy(bias_->Slice(0, chunk.first, chunk.count), bias);
    return Added(product, bias.Broadcast(product.shape()));
  }

  // Returns the chunk's term of dx, in f32, added to `earlier` unless the chunk is the first.
  Operand InputGradient(Chunk chunk, const Operand& dlogits, const Operand& earlier) const {
    const Operand term = piece_.Temporary(DType::kF32, x_.shape());
    EmitContraction(plan_, {{kRow, kClass}, WeightAxes(), {kRow, kDepth}}, dlogits,
                    PartOf(piece_.input(kWeight), chunk), term);
    return chunk.first == 0 ? term : Added(term, earlier);
  }

  void WriteWeightGradient(Chunk chunk, const Operand& dlogits, const Operand& dweight,
                           Relay& relay) const {
    EmitContraction(plan_, {{kRow, kDepth}, {kRow, kClass}, WeightAxes()},
                    std::array{ContractionPiece{x_, dlogits, PartOf(dweight, chunk), &relay}});
  }

 private:
  enum Axis : uint8_t { kRow, kDepth, kClass };

  Labels WeightAxes() const {
    return options_.transposed ? Labels{kClass, kDepth} : Labels{kDepth, kClass};
  }

  Operand PartOf(const Operand& weight, Chunk chunk) const {
    return weight.Slice(options_.class_axis(), chunk.first, chunk.count);
  }

  Operand Added(const Operand& a, const Operand& b) const {
    Operand sum = piece_.Temporary(a.dtype(), a.shape());
    plan_.Launch(ElementwiseKernel{Function::kAdd}, {a, b}, {sum});
    return sum;
  }

  const Piece& piece_;
  PlanBuilder& plan_;
  LinearOptions options_;
  int64_t rows_;
  Operand x_;
  Operand labels_;
  const Operand* bias_;
};

class LinearLossGrad final : public Cloneable<LinearLossGrad> {
 public:
  explicit LinearLossGrad(LinearOptions linear) : linear_(linear) {}

  OperatorInfo info() const override {
    return {.name = "linear_cross_entropy_grad",
            .inputs = "x, labels, weight, folds, row_weights, bias?",
            .outputs = 3};
  }
  Attributes attributes() override {
    return {{"transposed", &linear_.transposed}, {"dtype", &linear_.dtype}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const SymbolicType& weight = in[ClassChunks::kWeight];
    const DType bias = in.size() > kBias ? in[kBias].dtype : weight.dtype;
    return Types{in[ClassChunks::kX], weight, {bias, {weight.shape[linear_.class_axis()]}}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const auto [x, labels, weight, bias] = ClassChunks::LabelsOf(node, linear_);
    return node.Follow(
        {.inputs = {x, labels, weight, x, Consecutive(node.in[kRowWeights].rank()), bias},
         .outputs = {x, weight, bias},
         .running = true});
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& /*out*/) const override {
    return 3 * ClassChunks::MultiplyAdds(in);
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    const ClassChunks chunks(piece, linear_, kBias);
    const Operand folds = plan.Dense(piece.input(kFolds));
    const Operand row_weights = RowWeightsAt(piece, kRowWeights);
    const Operand dweight = piece.NewOutputIfNeeded(kDweight);
    const Operand dbias = piece.NewOutputIfNeeded(kDbias);
    Relay relay = piece.relay();
    Operand dx;
    for (const ClassChunks::Chunk chunk : chunks.List()) {
      Operand dlogits = chunks.Logits(chunk);
      plan.Launch(CrossEntropyGradKernel{chunks.ClassesOf(chunk)},
                  {dlogits, chunks.labels(), folds, row_weights}, {dlogits});
      if (piece.needed(kDbias)) {
        EmitSum(plan, dlogits, AxisSet().set(0), dbias.Slice(0, chunk.first, chunk.count), relay);
      }
      dlogits = plan.As(piece.input(ClassChunks::kX).dtype(), dlogits);
      if (piece.needed(kDweight)) chunks.WriteWeightGradient(chunk, dlogits, dweight, relay);
      if (piece.needed(kDx)) dx = chunks.InputGradient(chunk, dlogits, dx);
    }
    if (piece.needed(kDx)) piece.ConvertToOutput(plan.Reshape(dx, piece.output_box(kDx).shape));
  }

 private:
  enum Input : uint8_t { kFolds = ClassChunks::kWeight + 1, kRowWeights, kBias };
  enum Output : uint8_t { kDx, kDweight, kDbias };

  LinearOptions linear_;
};

// The features stay whole, since a logit must be complete before it is exponentiated.
class LinearLoss final : public Cloneable<LinearLoss, ClassLoss> {
 public:
  explicit LinearLoss(LinearOptions linear) : linear_(linear) {}

  OperatorInfo info() const override {
    return {.name = "linear_cross_entropy",
            .inputs = "x, labels, weight, bias?",
            .saved_outputs = 2,
            .half_inputs = 3};
  }
  Attributes attributes() override {
    Attributes all = ClassLoss::attributes();
    all.insert(all.end(), {{"transposed", &linear_.transposed}, {"dtype", &linear_.dtype}});
    return all;
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return ResultTypes(in[ClassChunks::kLabels].shape);
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const std::array labels = ClassChunks::LabelsOf(node, linear_);
    return PlaceRows(node, {labels.begin(), labels.end()});
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& /*out*/) const override {
    return ClassChunks::MultiplyAdds(in);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    std::vector<Var> inputs = node.inputs;
    inputs.insert(inputs.begin() + kBias, {node.outputs[kFolds], RowWeights(node)});
    Gradients gradients = AddNode(LinearLossGrad(linear_).Clone(), inputs, {});
    gradients.insert(gradients.begin() + ClassChunks::kLabels, Var());
    gradients.resize(node.inputs.size());
    return gradients;
  }

 private:
  static constexpr int kBias = ClassChunks::kWeight + 1;

  MeshAxes ClassAxes(const Lowering& node) const override {
    return node.inputs[ClassChunks::kWeight]->distribution.sharded();
  }

  // The chunks' folds are merged here, so a position still sends only one for each row.
  void FoldPiece(const Piece& piece, const Operand& folds) const override {
    PlanBuilder& plan = piece.plan();
    const ClassChunks chunks(piece, linear_, kBias);
    const std::vector<ClassChunks::Chunk> list = chunks.List();
    const Operand parts =
        piece.Temporary(DType::kF32, {Count(list), chunks.rows(), RowFold::kValues});
    for (int i = 0; i < Count(list); ++i) {
      plan.Launch(CrossEntropyFoldKernel{chunks.ClassesOf(list[i])},
                  {chunks.Logits(list[i]), chunks.labels()}, {parts.Slice(0, i, 1)});
    }
    const Operand by_row = plan.Dense(parts.With(parts.layout.Permute(std::array{1, 0, 2})));
    const auto unused = [&] { return piece.Temporary(DType::kF32, {chunks.rows()}); };
    plan.Launch(
        CrossEntropyFinishKernel{},
        {plan.Reshape(by_row, {chunks.rows(), Count(list) * RowFold::kValues}), chunks.labels()},
        {unused(), folds, unused()});
  }

  LinearOptions linear_;
};

}  // namespace

Var LinearCrossEntropy(const LinearLayer& layer, Var labels, CrossEntropyOptions options) {
  std::vector<Var> inputs = {layer.x, labels, layer.weight};
  if (layer.bias) inputs.push_back(layer.bias);
  return AddNode(With(options, LinearLoss(layer.options)).Clone(), inputs, {})[0];
}

}  // namespace plait::internal
