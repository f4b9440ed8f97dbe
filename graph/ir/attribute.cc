#include "plait/graph/ir/attribute.h"

#include "plait/runtime/base/status.h"

namespace plait::internal {

std::vector<Dim*> DimsOf(const Attributes& attributes) {
  std::vector<Dim*> dims;
  for (const Attribute& attribute : attributes) {
    if (Dim* const* one = std::get_if<Dim*>(&attribute.field)) dims.push_back(*one);
    if (auto* const* maybe = std::get_if<std::optional<Dim>*>(&attribute.field)) {
      if (std::optional<Dim>& dim = **maybe) dims.push_back(&*dim);
    }
    if (auto* const* many = std::get_if<std::vector<Dim>*>(&attribute.field)) {
      for (Dim& dim : **many) dims.push_back(&dim);
    }
  }
  return dims;
}

absl::StatusOr<Tensor> LiteralAs(DType dtype, const Tensor& literal) {
  return IsFloat(dtype) && dtype != literal.dtype() ? Cast(literal, dtype) : literal.To(dtype);
}

}  // namespace plait::internal
