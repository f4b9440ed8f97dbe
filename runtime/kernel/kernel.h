// Defines a kernel as a plan holds it: a description that needs no device.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <absl/status/statusor.h>

#include "plait/config.h"
#include "plait/runtime/kernel/kernel_context.h"
#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

inline constexpr bool kBuiltWithCuda = PLAIT_CUDA != 0;

// Holds any struct of parameters that has these members:
//
//   std::string_view name() const;
//   absl::StatusOr<KernelFn> ForCpu(const Signature&) const;       // or just KernelFn
//   int64_t ScratchBytes(const Signature&) const;                  // optional; for each CPU thread
//   Tiling TilingFor(const Signature&) const;                      // optional; lets a CPU chain it
//   bool Join(const KernelPair&, Instruction& joined) const;       // optional; see join_launches.h
//   cuda::KernelFn ForCuda(const Signature&, cuda::Setup&) const;  // optional; for CUDA builds
class Kernel {
 public:
  Kernel() = default;

  template <class Parameters>
    requires requires(const Parameters& parameters) { parameters.name(); }
  Kernel(Parameters parameters)  // NOLINT(google-explicit-constructor)
      : held_(std::make_shared<const Holder<Parameters>>(std::move(parameters))) {}

  std::string_view name() const { return held_->name(); }
  int64_t ScratchBytes(const Signature& signature) const { return held_->ScratchBytes(signature); }
  std::optional<Tiling> TilingFor(const Signature& signature) const {
    return held_->TilingFor(signature);
  }
  bool Join(const KernelPair& pair, Instruction& joined) const {
    return held_ != nullptr && held_->Join(pair, joined);
  }
  absl::StatusOr<KernelFn> ForCpu(const Signature& signature) const {
    return held_->ForCpu(signature);
  }
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const {
    return held_->ForCuda(signature, setup);
  }

  // Returns the parameters, or null if they are of another type.
  template <class Parameters>
  const Parameters* As() const {
    const auto* holder = dynamic_cast<const Holder<Parameters>*>(held_.get());
    return holder == nullptr ? nullptr : &holder->parameters;
  }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual std::string_view name() const = 0;
    virtual int64_t ScratchBytes(const Signature& signature) const = 0;
    virtual std::optional<Tiling> TilingFor(const Signature& signature) const = 0;
    virtual bool Join(const KernelPair& pair, Instruction& joined) const = 0;
    virtual absl::StatusOr<KernelFn> ForCpu(const Signature& signature) const = 0;
    virtual cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const = 0;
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
    std::optional<Tiling> TilingFor([[maybe_unused]] const Signature& signature) const override {
      if constexpr (requires { parameters.TilingFor(signature); }) {
        return parameters.TilingFor(signature);
      }
      return std::nullopt;
    }
    bool Join([[maybe_unused]] const KernelPair& pair,
              [[maybe_unused]] Instruction& joined) const override {
      if constexpr (requires { parameters.Join(pair, joined); }) {
        return parameters.Join(pair, joined);
      }
      return false;
    }
    absl::StatusOr<KernelFn> ForCpu([[maybe_unused]] const Signature& signature) const override {
      if constexpr (requires { parameters.ForCpu(signature); }) return parameters.ForCpu(signature);
      return absl::UnimplementedError(std::string(name()) + " has no CPU kernel");
    }
    cuda::KernelFn ForCuda([[maybe_unused]] const Signature& signature,
                           [[maybe_unused]] cuda::Setup& setup) const override {
      if constexpr (kBuiltWithCuda && requires { parameters.ForCuda(signature, setup); }) {
        return parameters.ForCuda(signature, setup);
      }
      return nullptr;
    }
    Parameters parameters;
  };

  std::shared_ptr<const Interface> held_;
};

namespace cuda {
// Returns the scratch memory that the kernel needs on a GPU. It needs a CUDA build, but no GPU.
int64_t ScratchBytes(const Kernel& kernel, const Signature& signature);
}  // namespace cuda

}  // namespace plait::internal
