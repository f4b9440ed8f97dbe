#include "plait/runtime/tensor/tensor.h"

#include <algorithm>

#include "plait/runtime/base/memory.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/copy.h"

namespace plait {
namespace internal {
namespace {

// As i64 a large integer keeps every bit; as f64 a fraction does, and a u64 keeps its size.
template <class T>
absl::Status CheckEqualAs(const Tensor& original, const Tensor& converted) {
  ABSL_ASSIGN_OR_RETURN(const Tensor before, Cast(original, DTypeOf<T>()));
  ABSL_ASSIGN_OR_RETURN(const Tensor after, Cast(converted, DTypeOf<T>()));
  const std::span<const T> values(before.data<T>(), before.size());
  // The largest i64 is 2^63 as an f64 too, which would hide that 2^63 was saturated.
  const auto same = [&](T a, T b) {
    return a == b && (converted.dtype() != DType::kI64 || static_cast<double>(a) < 0x1p63);
  };
  const auto changed = std::mismatch(values.begin(), values.end(), after.data<T>(), same).first;
  if (changed == values.end()) return absl::OkStatus();
  return BadInput("the ", original.dtype(), " value ", *changed, " does not fit in ",
                  converted.dtype());
}

}  // namespace

void CopyElements(const Tensor& from, const Tensor& to) {
  cpu::StridedCopy(from.layout(), to.layout())(from.data(), to.data());
}

absl::StatusOr<Tensor> Cast(const Tensor& tensor, DType dtype) {
  if (dtype != tensor.dtype() && dtype != DType::kF64 && !IsGraphType(dtype)) {
    return BadInput("Plait reads ", dtype, " but does not convert to it");
  }
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, tensor.shape()));
  CopyElements(tensor, result);
  return result;
}

}  // namespace internal

using internal::BadInput;
using internal::Layout;

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, Shape shape) {
  ABSL_RETURN_IF_ERROR(internal::CheckShape(shape));
  Layout layout = Layout::Dense(dtype, std::move(shape));
  ABSL_ASSIGN_OR_RETURN(internal::Memory memory, internal::AllocateHost(layout.bytes()));
  return Tensor(std::move(memory), std::move(layout));
}

absl::StatusOr<Tensor> Tensor::Borrow(void* data, DType dtype, Shape shape, Shape strides) {
  ABSL_RETURN_IF_ERROR(internal::CheckShape(shape));
  Layout layout = Layout::Dense(dtype, std::move(shape));
  if (!strides.empty()) {
    if (strides.size() != layout.shape.size() || std::ranges::min(strides) < 0) {
      return BadInput("strides ", ToString(strides), " do not suit shape ", ToString(layout.shape),
                      ": each axis needs one, and none may be negative");
    }
    double span = 0;
    for (int axis = 0; axis < layout.rank() && layout.size() > 0; ++axis) {
      if (layout.shape[axis] == 1) continue;  // Its stride means nothing, and may be anything.
      layout.strides[axis] = strides[axis];
      span += static_cast<double>(layout.shape[axis] - 1) * static_cast<double>(strides[axis]);
    }
    if (span > 0x1p48) return BadInput("strides ", ToString(strides), " reach past any memory");
  }
  if (data == nullptr && layout.size() > 0) return BadInput("a tensor's data is null");
  if (reinterpret_cast<uintptr_t>(data) % SizeOf(dtype) != 0) {
    return BadInput("data of type ", dtype, " must be aligned to ", SizeOf(dtype), " bytes");
  }
  return Tensor({std::shared_ptr<void>(), data}, std::move(layout));
}

absl::StatusOr<Tensor> Tensor::Adopt(std::shared_ptr<void> base, int64_t count, DType dtype,
                                     Shape shape) {
  ABSL_RETURN_IF_ERROR(internal::CheckShape(shape));
  if (ElementCount(shape) != count) {
    return BadInput("shape ", ToString(shape), " needs ", ElementCount(shape), " values, not ",
                    count);
  }
  return Tensor(std::move(base), Layout::Dense(dtype, std::move(shape)));
}

absl::StatusOr<Tensor> Tensor::Slice(int axis, int64_t begin, int64_t end) const {
  ABSL_ASSIGN_OR_RETURN(axis, internal::ResolveAxis(axis, layout_.rank()));
  if (begin < 0 || end < begin || end > shape()[axis]) {
    return BadInput("cannot take indices ", begin, " to ", end, " from an axis of ", shape()[axis]);
  }
  return View(layout_.Slice(axis, begin, end - begin));
}

absl::StatusOr<Tensor> Tensor::To(DType dtype) const {
  if (dtype == this->dtype() && dense()) return *this;
  ABSL_ASSIGN_OR_RETURN(Tensor result, internal::Cast(*this, dtype));
  if (dtype != this->dtype() && !(IsFloat(dtype) && IsFloat(this->dtype()))) {
    if (!IsFloat(this->dtype())) {
      ABSL_RETURN_IF_ERROR(internal::CheckEqualAs<int64_t>(*this, result));
    }
    ABSL_RETURN_IF_ERROR(internal::CheckEqualAs<double>(*this, result));
  }
  return result;
}

}  // namespace plait
