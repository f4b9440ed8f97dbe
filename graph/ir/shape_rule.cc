#include "plait/graph/ir/shape_rule.h"

#include <algorithm>
#include <utility>

#include "plait/graph/ir/operator.h"

namespace plait::internal {
namespace {

// Returns whether `size` is `length` cut off at some positive number, as a slice of a table is.
// If two such sizes broadcast at all, they broadcast to `length`.
bool IsCutFrom(const DimExpr& size, const DimExpr& length) {
  const std::optional<DimExpr> excess = (length - size).Clamped();
  const int64_t limit = excess ? (length - *excess).number().value_or(0) : 0;
  return limit > 0 && size == Smaller(length, limit);
}

// Returns what two sizes broadcast to, assuming that they do. At least one is not a number.
DimExpr AssumeBroadcast(const DimExpr& a, const DimExpr& b) {
  if (a.number() || IsCutFrom(b, a)) return a;
  return b.number() || IsCutFrom(a, b) ? b : Broadcast(a, b);
}

}  // namespace

bool Assumption::HoldsAt(const DimSizes& sizes) const {
  const std::optional<int64_t> x = a.Substitute(sizes).number();
  const std::optional<int64_t> y = b.Substitute(sizes).number();
  return !x || !y || x == y || (broadcasts && (x == 1 || y == 1));
}

ShapeContext::ShapeContext(const Program& program, std::span<const VarId> inputs,
                           Assumptions* assumed)
    : program_(program), inputs_(inputs), assumed_(assumed) {
  types_.reserve(inputs.size());
  for (const VarId input : inputs) {
    const VarNode& var = program.vars[input];
    types_.push_back({var.dtype, program.specialised ? DimExprs(var.shape.begin(), var.shape.end())
                                                     : *var.symbolic_shape});
  }
}

bool ShapeContext::MayEqual(const DimExpr& a, const DimExpr& b) const {
  if (a == b) return true;
  if ((a.number() && b.number()) || (a - b - 1).NeverNegative() || (b - a - 1).NeverNegative()) {
    return false;
  }
  if (assumed_ != nullptr) assumed_->push_back({a, b});
  return true;
}

bool ShapeContext::MayEqual(std::span<const DimExpr> a, std::span<const DimExpr> b) const {
  return std::ranges::equal(a, b,
                            [&](const DimExpr& x, const DimExpr& y) { return MayEqual(x, y); });
}

bool ShapeContext::MayBeAtMost(const DimExpr& size, const DimExpr& most) const {
  return MayEqual(Assumption::AtMost(size, most).a, 0);
}

absl::StatusOr<DimExprs> ShapeContext::Broadcast(const DimExprs& a, const DimExprs& b) const {
  DimExprs result = a.size() >= b.size() ? a : b;
  const DimExprs& shorter = a.size() >= b.size() ? b : a;
  for (auto next = result.end() - Count(shorter); const DimExpr& other : shorter) {
    DimExpr& size = *next++;
    if (size == 1) size = other;
    if (other == 1 || other == size) continue;
    if (size.number() && other.number()) {
      return BadInput("shapes ", ToString(a), " and ", ToString(b), " do not broadcast");
    }
    if (assumed_ != nullptr) assumed_->push_back({size, other, /*broadcasts=*/true});
    size = AssumeBroadcast(size, other);
  }
  return result;
}

absl::Status ShapeContext::CheckShape(const DimExprs& shape) const {
  if (const std::optional<Shape> numbers = NumbersOf(shape)) return internal::CheckShape(*numbers);
  for (const DimExpr& size : shape) {
    if (size.NeverNegative() || MayBeAtMost(0, size)) continue;
    return BadInput("shape ", ToString(shape), " has a negative size");
  }
  return internal::CheckShape(Shape(shape.size()));
}

absl::Status RequireFloat(std::string_view role, const SymbolicType& type) {
  if (IsFloat(type.dtype)) return absl::OkStatus();
  return BadInput(role, " is ", type.dtype, " but must be f32, f16 or bf16; use cast");
}

absl::Status RequireIntegers(std::string_view role, const SymbolicType& type) {
  if (!IsFloat(type.dtype) && type.dtype != DType::kBool) return absl::OkStatus();
  return BadInput("the ", role, " are ", type.dtype, " but must be i64, i32 or u8");
}

absl::Status RequireSameType(const ShapeContext& in, int first, int second) {
  if (in[first].dtype == in[second].dtype) return absl::OkStatus();
  return BadInput(in.NameOf(first), " is ", in[first].dtype, " but ", in.NameOf(second), " is ",
                  in[second].dtype, "; there is no implicit promotion, so use cast");
}

absl::Status InferTypes(Program& program, const Node& node, Assumptions* assumed) {
  const ShapeContext in(program, node.inputs, assumed);
  ABSL_ASSIGN_OR_RETURN(Types types, node.op->Infer(in));
  if (types.size() != node.outputs.size()) {
    return BadInput("its shape rule gives ", types.size(), " types for ", node.outputs.size(),
                    " outputs");
  }
  for (const SymbolicType& type : types) {
    if (!IsGraphType(type.dtype)) return ParseDType(Name(type.dtype)).status();
    if (!program.specialised) ABSL_RETURN_IF_ERROR(in.CheckShape(type.shape));
  }
  for (int i = 0; i < Count(node.outputs); ++i) {
    VarNode& var = program.vars[node.outputs[i]];
    var.dtype = types[i].dtype;
    if (!program.specialised) {
      var.symbolic_shape = std::make_shared<const DimExprs>(std::move(types[i].shape));
    } else if (std::optional<Shape> numbers = NumbersOf(types[i].shape)) {
      var.shape = *std::move(numbers);
      ABSL_RETURN_IF_ERROR(CheckShape(var.shape));
    } else {
      return PastLimit("the sizes of its result overflow");
    }
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
