// Converts arguments and results where they cross between C and C++.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>

#include "plait/c_api.h"
#include "plait/config.h"
#include "plait/plait.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

// This is any pointer that a function cannot do without.
struct Needed {
  template <class Pointee>
  Needed(Pointee* pointer) : null(pointer == nullptr) {}  // NOLINT(google-explicit-constructor)

  bool null;
};

// Runs `body` unless one of the pointers that it needs is null.
plait_status* Boundary(const char* function, std::initializer_list<Needed> needed,
                       absl::FunctionRef<absl::Status()> body) noexcept;

// The same, for a body that makes `*result`. That is null if it fails.
template <class Result, class Body>
plait_status* Making(const char* function, std::initializer_list<Needed> needed, Result** result,
                     const Body& body) noexcept {
  if (result == nullptr) return Boundary(function, {result}, [] { return absl::OkStatus(); });
  *result = nullptr;
  return Boundary(function, needed, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(*result, absl::StatusOr<Result*>(body()));
    return absl::OkStatus();
  });
}

// Fields that the caller's version lacks become zero, and those that only it has must be zero.
template <class Options>
absl::StatusOr<Options> ReadOptions(const Options* given) {
  Options options{};
  if (given == nullptr) return options;
  const std::span bytes(reinterpret_cast<const char*>(given), given->struct_size);
  const size_t known = std::min(bytes.size(), sizeof(options));
  if (known < sizeof(options.struct_size)) return BadInput("the options' struct_size is not set");
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    return BadInput("the options have a field that Plait " PLAIT_VERSION " does not know");
  }
  std::memcpy(&options, given, known);
  return options;
}

template <class Item>
absl::StatusOr<std::span<const Item>> NamedItems(const Item* items, size_t count,
                                                 const char* Item::* name = &Item::name) {
  if (items == nullptr && count > 0) return BadInput("a list of ", count, " is null");
  const std::span all(items, count);
  if (std::ranges::count(all, nullptr, name) > 0) return BadInput("a name is null");
  return all;
}

absl::StatusOr<DimSizes> SizesOf(const plait_dim* dims, size_t count);
// Zero seconds mean no timeout.
absl::StatusOr<std::optional<std::chrono::duration<double>>> TimeoutOf(double seconds);

// The caller frees these results.
char* NewString(const std::string& text);
const plait_tensors* NewTensors(std::vector<std::pair<std::string, Tensor>> tensors);

const char* NameAt(const std::vector<std::string>& names, size_t index);

// Holds declarations, and the descriptions that point into them.
class Descriptions {
 public:
  explicit Descriptions(std::vector<Declaration> declared);
  Descriptions(const Descriptions&) = delete;
  Descriptions& operator=(const Descriptions&) = delete;

  const plait_input* At(size_t index) const {
    return index < described_.size() ? &described_[index] : nullptr;
  }

 private:
  std::vector<Declaration> declared_;
  std::vector<std::vector<plait_dim>> shapes_;
  std::vector<plait_input> described_;
};

}  // namespace plait::internal
