// Passes tensors to and from Python by DLPack.
#pragma once

#include <nanobind/ndarray.h>

#include <string_view>

#include "plait/tools/python/casters.h"

namespace plait::python {

using NamedArrays = nb::typed<nb::dict, nb::str, nb::any>;

// This is an array of the caller's, which it keeps alive.
struct Array {
  TensorRef ref() const { return {tensor, device}; }

  nb::ndarray<nb::ro> owner;
  Tensor tensor;
  std::string device;
  int gpu = -1;  // It is negative on the host.
};

enum class Access : uint8_t {
  kValues,  // The argument may be anything that NumPy can convert, and may be copied.
  kRead,
  kWrite,
};

// This must come before the other functions.
void ImportNumpy();

// A GPU's array is ready once the work on that GPU's legacy default stream is done.
Array Import(nb::handle value, std::string_view name, Access access);

// Returns the values of an array on the host, in memory of their own.
Tensor CopyOf(nb::handle value, std::string_view name);
absl::StatusOr<Tensor> CopyOf(const Tensor& tensor);

// The result shares the tensor's memory, unless it is bf16. NumPy lacks that type, and gets f32.
nb::object ToNumpy(Tensor tensor);
NamedArrays ToNumpy(const TensorMap& tensors);

}  // namespace plait::python
