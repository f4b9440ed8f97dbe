#include "plait/tools/python/arguments.h"

#include <algorithm>
#include <ranges>
#include <set>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/python/calls.h"

namespace plait::python {
namespace {

std::string NameOf(nb::handle key) {
  std::string name;
  if (!nb::try_cast(key, name)) throw nb::type_error("the name of an array must be a str");
  return name;
}

// An extent runs from a tensor's first byte to its last.
struct Extent {
  uintptr_t begin;
  uintptr_t end;
  bool written;
  std::string_view name;

  auto operator<=>(const Extent&) const = default;
};

Extent ExtentOf(const Tensor& tensor, bool written, std::string_view name) {
  int64_t last = 0;
  for (size_t axis = 0; axis < tensor.shape().size(); ++axis) {
    last += (tensor.shape()[axis] - 1) * tensor.strides()[axis];
  }
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data());
  return {begin, begin + (last + 1) * SizeOf(tensor.dtype()), written, name};
}

}  // namespace

Arguments::Arguments(const InputTypes& declared, const NamedArrays& inputs, Access access)
    : declared_(declared), access_(access) {
  inputs_.reserve(inputs.size());
  for (const auto [key, value] : inputs) {
    std::string name = NameOf(key);
    if (!declared.contains(name)) {
      const auto names = std::views::keys(declared);
      Check(BadArgument("there is no input \"", name, "\"; the inputs are [",
                        absl::StrJoin(names.begin(), names.end(), ", "), "]"));
    }
    Array array = Import(value, name, access);
    inputs_.emplace_back(std::move(name), std::move(array));
  }
}

void Arguments::Want(const std::vector<std::string>& names, const NamedArrays* out) {
  for (const std::string& name : names) wanted_[name] = {};
  if (out == nullptr) return;
  for (const auto [key, value] : *out) {
    const std::string name = NameOf(key);
    wanted_[name] = out_.emplace_back(name, Import(value, name, Access::kWrite)).second.ref();
  }
}

absl::Status Arguments::Convert() {
  for (auto& [name, array] : inputs_) {
    const DType dtype = declared_.find(name)->second;
    Tensor& tensor = array.tensor;
    // A session refuses floats for an integer input, even whole ones.
    if (array.gpu >= 0 || (IsFloat(tensor.dtype()) && !IsFloat(dtype))) continue;
    absl::StatusOr<Tensor> converted = tensor.To(dtype);
    if (!converted.ok()) {
      return {converted.status().code(),
              absl::StrCat(name, " (input): ", converted.status().message())};
    }
    tensor = *std::move(converted);
  }
  return absl::OkStatus();
}

absl::Status Arguments::CheckOverlaps() const {
  std::vector<Extent> extents;
  for (const Named* arrays : {&inputs_, &out_}) {
    for (const auto& [name, array] : *arrays) {
      if (array.tensor.size() > 0) extents.push_back(ExtentOf(array.tensor, arrays == &out_, name));
    }
  }
  std::ranges::sort(extents);
  Extent furthest{};
  for (const Extent& extent : extents) {
    if (extent.begin < furthest.end && (extent.written || furthest.written)) {
      return BadArgument("the memory of ", furthest.name, " overlaps that of ", extent.name,
                         "; an output needs memory of its own");
    }
    if (extent.end > furthest.end) furthest = extent;
  }
  return absl::OkStatus();
}

absl::StatusOr<BoundRun> Arguments::Bind(const Session& session, const DimSizes& dims,
                                         const State* state) {
  const auto on_gpu = [](const auto& input) { return input.second.gpu >= 0; };
  if (wanted_.empty() && dims.empty() && state == nullptr &&
      std::ranges::none_of(inputs_, on_gpu)) {
    TensorMap tensors;
    for (auto& [name, array] : inputs_) tensors.emplace(name, std::move(array.tensor));
    return session.Bind(tensors);
  }
  if (wanted_.empty()) Want(session.outputs(), nullptr);
  if (access_ == Access::kValues) ABSL_RETURN_IF_ERROR(Convert());
  ABSL_RETURN_IF_ERROR(CheckOverlaps());
  TensorRefs refs;
  for (const auto& [name, array] : inputs_) refs.emplace(name, array.ref());
  return session.Bind(refs, wanted_, dims, state != nullptr ? *state : State());
}

std::vector<GpuStream> Arguments::Streams() const {
  constexpr uintptr_t kLegacyDefault = 1;
  std::map<int, uintptr_t> handles;
  for (const Named* arrays : {&inputs_, &out_}) {
    for (const auto& [name, array] : *arrays) {
      if (array.gpu >= 0) handles[array.gpu] = kLegacyDefault;
    }
  }
  return StreamsOf(handles);
}

}  // namespace plait::python
