#include "plait/tools/python/arrays.h"

#include <algorithm>
#include <array>

#include <absl/status/status_macros.h>

#include "plait/dlpack.h"
#include "plait/tools/python/calls.h"

namespace plait::python {
namespace {

bool IsNumpyArray(nb::handle value) {
  static nb::handle type;  // The GIL guards it, and NumPy is never unloaded.
  if (!type) type = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  return value.type().is(type);
}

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
  const Tensor dense = Check(array.tensor.To(array.tensor.dtype()));
  Tensor copy = Check(Tensor::Allocate(dense.dtype(), dense.shape()));
  std::copy_n(dense.data(), dense.size() * SizeOf(dense.dtype()), copy.data());
  return copy;
}

nb::object ToNumpy(const Tensor& tensor) {
  if (tensor.dtype() == DType::kBF16) return ToNumpy(Check(tensor.To(DType::kF32)));
  const nb::capsule owner(new Tensor(tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return nb::ndarray<nb::numpy>(tensor.data(), shape.size(), shape.data(), owner,
                                tensor.strides().data(),
                                std::bit_cast<nb::dlpack::dtype>(ToDLPack(tensor.dtype())))
      .cast();
}

}  // namespace plait::python
