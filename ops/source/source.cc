#include "plait/ops/source/source.h"

#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/source/kernels.h"

namespace plait {
namespace internal {
namespace {

class Constant final : public Cloneable<Constant> {
 public:
  explicit Constant(Tensor value = {}, DType dtype = DType::kF32)
      : value_(std::move(value)), dtype_(dtype) {}

  OperatorInfo info() const override {
    return {"constant", "", "A value written out in the graph.", Kind::kLiteral};
  }
  Attributes attributes() override {
    return {{"value", &value_, Attribute::kRequired}, {"dtype", &dtype_}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& /*in*/) const override {
    ABSL_RETURN_IF_ERROR(LiteralAs(dtype_, value_).status());
    return Types{{dtype_, DimExprs(value_.shape().begin(), value_.shape().end())}};
  }

  void Lower(Lowering& node) const override {
    const Tensor value = LiteralAs(dtype_, value_).value();
    for (Piece& piece : node.pieces()) piece.SetOutput(node.plan.Constant(piece.position(), value));
  }

 private:
  Tensor value_;
  DType dtype_;
};

class Arange final : public Cloneable<Arange> {
 public:
  explicit Arange(Dim stop = {}, DType dtype = DType::kI64)
      : stop_(std::move(stop)), dtype_(dtype) {}

  OperatorInfo info() const override { return {"arange", "", "0, 1, ..., stop - 1.", Kind::kIota}; }
  Attributes attributes() override {
    return {{"stop", &stop_, Attribute::kRequired}, {"dtype", &dtype_}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& /*in*/) const override {
    if (dtype_ == DType::kBool) return BadInput("it cannot count in bool");
    return Types{{dtype_, {Larger(DimExpr::Of(stop_), 0)}}};
  }

  void LowerPiece(Piece& piece) const override {
    piece.plan().Launch(ArangeKernel{}, {}, {piece.NewOutput()});
  }

 private:
  Dim stop_;
  DType dtype_;
};

class DimSize final : public Cloneable<DimSize> {
 public:
  explicit DimSize(Dim dim = {}) : dim_(std::move(dim)) {}

  OperatorInfo info() const override {
    return {"size", "", "The size of a dim, as an i64 scalar.", Kind::kSize};
  }
  Attributes attributes() override { return {{"dim", &dim_, Attribute::kRequired}}; }

  absl::StatusOr<Types> Infer(const ShapeContext& /*in*/) const override {
    return Types{{DType::kI64, {}}};
  }

  void LowerPiece(Piece& piece) const override {
    piece.SetOutput(piece.plan().Constant(piece.position(), *Tensor::Of<int64_t>({}, {dim_.size})));
  }

 private:
  Dim dim_;
};

Tensor Scalar(double value) { return *Tensor::Of<double>({}, {value}); }

}  // namespace

Var ScalarLike(Var like, double value) { return ScalarBeside(like, value, like.dtype()); }

Var ScalarBeside(Var other, double value, DType dtype) {
  return ConstantBeside(other, Scalar(value), dtype, {});
}

Var ConstantBeside(Var other, const Tensor& value, DType dtype, SourceLocation where) {
  return AddNode(std::make_shared<Constant>(value, dtype), {}, where, other.program())[0];
}

Var ArangeBeside(Var other, int64_t stop) {
  return AddNode(std::make_shared<Arange>(stop), {}, {}, other.program())[0];
}

void RegisterSource(Builtins& builtins) {
  builtins.operators.Add(Constant());
  builtins.operators.Add(Arange());
  builtins.operators.Add(DimSize());
}

}  // namespace internal

Var constant(Graph& graph, const Tensor& value, std::optional<DType> dtype, SourceLocation where) {
  DType own = value.dtype();
  if (!IsGraphType(own)) own = IsFloat(own) ? DType::kF32 : DType::kI64;
  return internal::AddNode(std::make_shared<internal::Constant>(value, dtype.value_or(own)), {},
                           where, &graph.program())[0];
}

Var constant(Graph& graph, double value, DType dtype, SourceLocation where) {
  return constant(graph, internal::Scalar(value), dtype, where);
}

Var size(Graph& graph, Dim dim, SourceLocation where) {
  return internal::AddNode(std::make_shared<internal::DimSize>(std::move(dim)), {}, where,
                           &graph.program())[0];
}

Var arange(Graph& graph, Dim stop, DType dtype, SourceLocation where) {
  return internal::AddNode(std::make_shared<internal::Arange>(std::move(stop), dtype), {}, where,
                           &graph.program())[0];
}

}  // namespace plait
