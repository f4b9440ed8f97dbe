// Makes the elementwise launches after a convolution on the CPU into its epilogue.
#include <algorithm>

#include "plait/ops/conv/kernels.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/runtime/passes/join_launches.h"

namespace plait::internal::sliding {
namespace {

std::vector<Epilogue::Step> StepsOf(Function function) {
  using enum Epilogue::Step;
  if (function == Function::kAdd) return {kAdd};
  if (function == Function::kMul) return {kMultiply};
  if (function == Function::kRelu) return {kRelu};
  if (function == Function::kClip) return {kAtLeast, kAtMost};
  return {};
}

template <class Sliding>
bool ExtendEpilogue(const KernelPair& pair, Instruction& joined) {
  const auto* producer = pair.producer.kernel.As<Sliding>();
  const auto* consumer = pair.consumer.kernel.As<ElementwiseKernel>();
  if (producer == nullptr || consumer == nullptr) return false;
  const Operand& y = pair.producer.outputs[0];
  const Operand& result = pair.consumer.outputs[0];
  const std::vector<Epilogue::Step> steps = StepsOf(consumer->function);
  std::vector<Operand> terms = pair.consumer.inputs;
  if (terms.size() == 2 && terms[1].buffer == y.buffer) std::swap(terms[0], terms[1]);
  if (steps.empty() || pair.needed(y) || !InSameOrder(y, terms[0]) || !result.layout.IsDense()) {
    return false;
  }
  joined.inputs = pair.producer.inputs;
  for (const Operand& term : std::span(terms).subspan(1)) {
    const std::optional<Layout> view = term.layout.Reshape(y.shape());
    if (term.buffer == y.buffer || term.buffer == result.buffer || !view || view->strides[1] > 1) {
      return false;
    }
    joined.inputs.push_back(term.With(*view));
  }
  Sliding kernel = *producer;
  kernel.epilogue.steps.insert(kernel.epilogue.steps.end(), steps.begin(), steps.end());
  kernel.epilogue.name = pair.name();
  joined.kernel = std::move(kernel);
  joined.outputs = {result.With({y.dtype(), y.shape(), y.layout.strides, result.layout.offset})};
  return true;
}

}  // namespace

bool ConvKernel::Join(const KernelPair& pair, Instruction& joined) {
  return !pair.on_gpu && (ExtendEpilogue<ConvKernel>(pair, joined) ||
                          ExtendEpilogue<WinogradKernel>(pair, joined) ||
                          ExtendEpilogue<DepthwiseKernel>(pair, joined));
}

}  // namespace plait::internal::sliding
