#include "plait/tools/api/c/boundary.h"

#include <memory>

#include "plait/dlpack.h"

struct plait_status {  // NOLINT(readability-identifier-naming)
  int code;
  std::string message;
  bool out_of_memory;
};

namespace plait::internal {
namespace {

// Returns the status that replaces any other that there was no memory for.
plait_status* NoRoomForStatus() {
  static plait_status status{PLAIT_RESOURCE_EXHAUSTED, "out of memory", true};
  return &status;
}

struct OwnedTensors : plait_tensors {
  std::vector<std::pair<std::string, Tensor>> owned;
  std::vector<const char*> name_list;
  std::vector<DLTensor> tensor_list;
};

}  // namespace

plait_status* Boundary(const char* function, std::initializer_list<Needed> needed,
                       absl::FunctionRef<absl::Status()> body) noexcept {
  try {
    const absl::Status status = std::ranges::any_of(needed, &Needed::null)
                                    ? BadInput(function, " was given a null pointer")
                                    : CatchExceptions(body);
    if (status.ok()) return nullptr;
    return new plait_status{status.raw_code(), std::string(status.message()),
                            IsOutOfMemory(status)};
  } catch (...) {
    return NoRoomForStatus();
  }
}

absl::StatusOr<DimSizes> SizesOf(const plait_dim* dims, size_t count) {
  ABSL_ASSIGN_OR_RETURN(const std::span given, NamedItems(dims, count));
  DimSizes sizes;
  for (const plait_dim& dim : given) sizes[dim.name] = dim.size;
  return sizes;
}

absl::StatusOr<std::optional<std::chrono::duration<double>>> TimeoutOf(double seconds) {
  if (!(seconds >= 0)) return BadInput("timeout_seconds cannot be ", seconds);
  return seconds > 0 ? std::optional(std::chrono::duration<double>(seconds)) : std::nullopt;
}

char* NewString(const std::string& text) {
  char* copy = new char[text.size() + 1];
  std::copy_n(text.c_str(), text.size() + 1, copy);
  return copy;
}

const plait_tensors* NewTensors(std::vector<std::pair<std::string, Tensor>> tensors) {
  auto list = std::make_unique<OwnedTensors>();
  list->owned = std::move(tensors);
  for (const auto& [name, tensor] : list->owned) {
    list->name_list.push_back(name.c_str());
    // This points into the tensor, whose place in the list is final.
    list->tensor_list.push_back({.data = tensor.data(),
                                 .device = {kDLCPU, 0},
                                 .ndim = Count(tensor.shape()),
                                 .dtype = ToDLPack(tensor.dtype()),
                                 .shape = const_cast<int64_t*>(tensor.shape().data()),
                                 .strides = const_cast<int64_t*>(tensor.strides().data())});
  }
  list->count = list->owned.size();
  list->names = list->name_list.data();
  list->tensors = list->tensor_list.data();
  return list.release();
}

const char* NameAt(const std::vector<std::string>& names, size_t index) {
  return index < names.size() ? names[index].c_str() : nullptr;
}

Descriptions::Descriptions(std::vector<Declaration> declared) : declared_(std::move(declared)) {
  for (const Declaration& var : declared_) {
    std::vector<plait_dim>& shape = shapes_.emplace_back();
    for (const Dim& dim : var.shape) {
      shape.push_back(dim.named() ? plait_dim{dim.name.c_str(), -1} : plait_dim{nullptr, dim.size});
    }
    described_.push_back({var.name.c_str(), ToDLPack(var.dtype), Count(shape), shape.data()});
  }
}

extern "C" {

int plait_status_code(const plait_status* status) {
  return status == nullptr ? PLAIT_OK : status->code;
}
const char* plait_status_message(const plait_status* status) {
  return status == nullptr ? "" : status->message.c_str();
}

int plait_status_is_out_of_memory(const plait_status* status) {
  return static_cast<int>(status != nullptr && status->out_of_memory);
}

void plait_status_free(plait_status* status) {
  if (status != NoRoomForStatus()) delete status;
}

void plait_string_free(char* string) { delete[] string; }

void plait_tensors_free(const plait_tensors* tensors) {
  delete static_cast<const OwnedTensors*>(tensors);
}

}  // extern "C"
}  // namespace plait::internal
