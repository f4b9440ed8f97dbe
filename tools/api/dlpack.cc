#include "plait/dlpack.h"

#include <array>

#include "plait/runtime/base/status.h"

namespace plait {

using internal::BadInput;
using internal::Count;
using internal::kMaxRank;

DLDataType ToDLPack(DType dtype) {
  // These are in the order of DType.
  constexpr std::array<uint8_t, 13> kCodes = {kDLFloat, kDLFloat, kDLBfloat, kDLInt, kDLInt,
                                              kDLUInt,  kDLBool,  kDLFloat,  kDLInt, kDLInt,
                                              kDLUInt,  kDLUInt,  kDLUInt};
  return {kCodes[static_cast<size_t>(dtype)], static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

DLManagedTensorVersioned* ToDLPack(const Tensor& tensor) {
  auto* held = new Tensor(tensor);
  return new DLManagedTensorVersioned{
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = held,
      .deleter =
          [](DLManagedTensorVersioned* self) {
            delete static_cast<Tensor*>(self->manager_ctx);
            delete self;
          },
      .dl_tensor = {.data = tensor.data(),
                    .device = {kDLCPU, 0},
                    .ndim = Count(tensor.shape()),
                    .dtype = ToDLPack(tensor.dtype()),
                    .shape = const_cast<int64_t*>(held->shape().data()),
                    .strides = const_cast<int64_t*>(held->strides().data())}};
}

absl::StatusOr<Tensor> BorrowDLPack(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxRank || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    return BadInput("its DLTensor has rank ", tensor.ndim, " or no shape (valid ranks: 0 to ",
                    kMaxRank, ")");
  }
  for (auto index = 0; index <= static_cast<int>(DType::kU64); ++index) {
    const DLDataType known = ToDLPack(static_cast<DType>(index));
    if (known.code != tensor.dtype.code || known.bits != tensor.dtype.bits ||
        tensor.dtype.lanes != 1) {
      continue;
    }
    return Tensor::Borrow(
        tensor.data == nullptr ? nullptr
                               : static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
        static_cast<DType>(index), {tensor.shape, tensor.shape + tensor.ndim},
        tensor.strides == nullptr ? Shape() : Shape(tensor.strides, tensor.strides + tensor.ndim));
  }
  return BadInput("Plait has no type for DLPack's code ", tensor.dtype.code, " with ",
                  tensor.dtype.bits, " bits and ", tensor.dtype.lanes, " lanes");
}

absl::StatusOr<std::string> DeviceOf(const DLTensor& tensor) {
  const DLDeviceType type = tensor.device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return "cpu";
  if (type == kDLCUDA) return absl::StrCat("cuda:", tensor.device.device_id);
  return BadInput("it is on a device of DLPack's type ", static_cast<int>(type),
                  ", not on the CPU or a CUDA GPU");
}

}  // namespace plait
