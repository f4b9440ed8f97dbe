#include <algorithm>
#include <cmath>
#include <mutex>
#include <set>
#include <stdexcept>

#include "plait/runtime/base/status.h"
#include "plait/runtime/exec/executable.h"

namespace plait {
namespace internal {
namespace {

// Returns the operand's elements in host memory, without the repeats of a broadcast.
absl::StatusOr<Tensor> Peek(const LiveStep& step, const Operand& operand) {
  Layout layout = operand.layout.WithoutRepeats(operand.layout.rank());
  int64_t span = 1;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    span += (layout.shape[axis] - 1) * layout.strides[axis];
  }
  layout.offset = 0;
  const Address address = step.plan.AddressOf(operand);
  std::byte* first = step.slots[address.slot] + address.offset;
  const Device device = step.plan.topology.devices[step.instruction.comp_node];
  if (!device.is_gpu()) return Tensor::Borrow(first, layout.dtype, layout.shape, layout.strides);
  ABSL_ASSIGN_OR_RETURN(const Tensor copy, Tensor::Allocate(layout.dtype, {span}));
  ABSL_RETURN_IF_ERROR(step.gpus->Download(device, first, copy.data(), copy.layout().bytes()));
  return copy.View(std::move(layout));
}

bool AnyHasNan(const LiveStep& step, std::span<const Operand> operands) {
  return std::ranges::any_of(operands, [&](const Operand& operand) {
    if (!IsFloat(operand.dtype()) || operand.layout.size() == 0) return false;
    absl::StatusOr<Tensor> values = Peek(step, operand);
    if (values.ok()) values = values->To(DType::kF32);
    if (!values.ok()) throw std::runtime_error(std::string(values.status().message()));
    return std::ranges::any_of(std::span(values->data<float>(), values->size()),
                               [](float value) { return std::isnan(value); });
  });
}

class NanCheck final : public Observer {
 public:
  // The inputs are read now, since a kernel may overwrite them. A copy cannot make a NaN.
  void Before(const Step& step) override {
    const LiveStep& live = *step.live;
    const bool suspect = live.instruction.kind == Instruction::Kind::kLaunch &&
                         !AnyHasNan(live, live.instruction.inputs);
    const std::scoped_lock lock(mutex_);
    suspects_.erase(&live);
    if (suspect) suspects_.insert(&live);
  }

  void After(const Step& step) override {
    const LiveStep& live = *step.live;
    if (const std::scoped_lock lock(mutex_); suspects_.erase(&live) == 0) return;
    // Scratch memory has the type u8, so it is not checked.
    if (!AnyHasNan(live, live.instruction.outputs)) return;
    throw std::runtime_error(absl::StrCat("its kernel ", step.kernel, " on comp node ",
                                          step.comp_node, " made a NaN from inputs that had none"));
  }

 private:
  std::mutex mutex_;
  std::set<const LiveStep*> suspects_;  // These running kernels had no NaN in their inputs.
};

}  // namespace
}  // namespace internal

std::unique_ptr<Observer> NewNanCheck() { return std::make_unique<internal::NanCheck>(); }

}  // namespace plait
