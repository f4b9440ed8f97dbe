// Kernels as a plan holds them: descriptions that need no device.
#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/runtime/call.h"
#include "plait/runtime/layout.h"

namespace plait::internal {

// What is known of a launch before it runs. A call's pointers already include the offsets.
struct Signature {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
  int team = 1;
};

// Holds any struct of parameters that has:
//
//   std::string_view name() const;
//   absl::StatusOr<Routine> ForCpu(const Signature&) const;    // or just Routine
//   int64_t ScratchBytes(const Signature&) const;              // for each lane; optional
class Kernel {
 public:
  Kernel() = default;

  template <class Parameters>
    requires requires(const Parameters& parameters) { parameters.name(); }
  Kernel(Parameters parameters)  // NOLINT(google-explicit-constructor)
      : held_(std::make_shared<const Holder<Parameters>>(std::move(parameters))) {}

  std::string_view name() const { return held_->name(); }
  int64_t ScratchBytes(const Signature& signature) const { return held_->ScratchBytes(signature); }
  absl::StatusOr<Routine> ForCpu(const Signature& signature) const {
    return held_->ForCpu(signature);
  }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual std::string_view name() const = 0;
    virtual int64_t ScratchBytes(const Signature& signature) const = 0;
    virtual absl::StatusOr<Routine> ForCpu(const Signature& signature) const = 0;
  };

  template <class Parameters>
  struct Holder final : Interface {
    explicit Holder(Parameters given) : parameters(std::move(given)) {}
    std::string_view name() const override { return parameters.name(); }
    int64_t ScratchBytes([[maybe_unused]] const Signature& signature) const override {
      if constexpr (requires { parameters.ScratchBytes(signature); }) {
        return parameters.ScratchBytes(signature);
      }
      return 0;
    }
    absl::StatusOr<Routine> ForCpu(const Signature& signature) const override {
      return parameters.ForCpu(signature);
    }
    Parameters parameters;
  };

  std::shared_ptr<const Interface> held_;
};

// The two kernels that the layers below the operators need. Both take any strides.

// Writes its input to its output, converting as the `cast` operator does.
struct ConvertKernel {
  static std::string_view name() { return "convert"; }
  static Routine ForCpu(const Signature& signature);
};

// Writes the sum of two inputs. The three types may differ, and the output may be an input.
struct AddKernel {
  static std::string_view name() { return "add"; }
  static Routine ForCpu(const Signature& signature);
};

}  // namespace plait::internal
