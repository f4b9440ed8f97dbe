#include "plait/tools/python/arrays.h"

#include <algorithm>
#include <bit>

#include <absl/status/status_macros.h>

#include "plait/dlpack.h"
#include "plait/tools/python/calls.h"

namespace plait::python {
namespace {

// NumPy is never unloaded.
nb::handle ndarray_type;
nb::handle asarray;

bool IsNumpyArray(nb::handle value) { return value.type().is(ndarray_type); }

absl::StatusOr<Array> Borrow(nb::handle source, Access access) {
  Array array;
  nb::ndarray<> writable;
  if (access == Access::kWrite ? !nb::try_cast(source, writable, /*convert=*/false)
                               : !nb::try_cast(source, array.owner, /*convert=*/false)) {
    return BadArgument("it is not ", access == Access::kWrite ? "a writable" : "an",
                       " array of numbers that DLPack can share");
  }
  if (access == Access::kWrite) array.owner = nb::ndarray<nb::ro>(writable);
  const nb::ndarray<nb::ro>& given = array.owner;
  const DLTensor tensor{
      .data = const_cast<void*>(given.data()),
      .device = {static_cast<DLDeviceType>(given.device_type()), given.device_id()},
      .ndim = static_cast<int32_t>(given.ndim()),
      .dtype = std::bit_cast<DLDataType>(given.dtype()),
      .shape = const_cast<int64_t*>(given.shape_ptr()),
      .strides = const_cast<int64_t*>(given.stride_ptr())};
  ABSL_ASSIGN_OR_RETURN(array.device, DeviceOf(tensor));
  ABSL_ASSIGN_OR_RETURN(array.tensor, BorrowDLPack(tensor));
  if (tensor.device.device_type == kDLCUDA) array.gpu = tensor.device.device_id;
  return array;
}

}  // namespace

void ImportNumpy() {
  const nb::module_ numpy = nb::module_::import_("numpy");
  ndarray_type = nb::object(numpy.attr("ndarray")).release();
  asarray = nb::object(numpy.attr("asarray")).release();
}

Array Import(nb::handle value, std::string_view name, Access access) {
  const auto through = [&](const char* function) {
    return Borrow(nb::module_::import_("plait._arrays").attr(function)(value, name), access);
  };
  absl::StatusOr<Array> array = IsNumpyArray(value) ? Borrow(value, access) : through("shared");
  if (!array.ok() && access == Access::kValues) array = through("converted");
  if (!array.ok()) Check(BadArgument(name, ": ", array.status().message()));
  return *std::move(array);
}

Tensor CopyOf(nb::handle value, std::string_view name) {
  const Array array = Import(value, name, Access::kValues);
  if (array.gpu >= 0) Check(BadArgument(name, ": it is on ", array.device, ", not on the host"));
  return Check(CopyOf(array.tensor));
}

absl::StatusOr<Tensor> CopyOf(const Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const Tensor dense, tensor.To(tensor.dtype()));
  ABSL_ASSIGN_OR_RETURN(Tensor copy, Tensor::Allocate(dense.dtype(), dense.shape()));
  std::copy_n(dense.data(), dense.size() * SizeOf(dense.dtype()), copy.data());
  return copy;
}

nb::object ToNumpy(Tensor tensor) {
  if (tensor.dtype() == DType::kBF16) tensor = Check(tensor.To(DType::kF32));
  const auto* held = new Tensor(std::move(tensor));
  const nb::capsule owner(held, [](void* done) noexcept { delete static_cast<Tensor*>(done); });
  const Shape& shape = held->shape();
  return asarray(nb::ndarray<nb::array_api>(
      held->data(), shape.size(), reinterpret_cast<const size_t*>(shape.data()), owner,
      held->strides().data(), std::bit_cast<nb::dlpack::dtype>(ToDLPack(held->dtype()))));
}

NamedArrays ToNumpy(const TensorMap& tensors) {
  nb::dict arrays;
  for (const auto& [name, tensor] : tensors) arrays[nb::cast(name)] = ToNumpy(tensor);
  return arrays;
}

}  // namespace plait::python
