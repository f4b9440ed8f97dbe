// The importer refuses a model by throwing, because statuses would bury the formulas in its rules.
#pragma once

#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal::onnx {

struct Refusal : std::exception {
  explicit Refusal(absl::Status why) : status(std::move(why)) {}
  absl::Status status;
};

template <class... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  throw Refusal(BadInput(parts...));
}

inline Refusal DependsOnValues(std::string_view input) {
  return Refusal(
      BadInput("its ", input, " depends on values, but must follow from shapes and constants"));
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw Refusal(status);
}

template <class T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace plait::internal::onnx
