#include "plait/runtime/cpu/copy.h"

#include "plait/runtime/cpu/machine.h"
#include "plait/runtime/kernel/kernel.h"

namespace plait::internal {
namespace cpu {

StridedCopy::StridedCopy(const Layout& from, const Layout& to)
    : walk_({from, to}),
      convert_(Casting(from.dtype, to.dtype)),
      stream_(from.dtype == to.dtype && to.bytes() >= kStreamingBytes &&
              walk_.step()[0] == SizeOf(to.dtype) && walk_.step()[1] == SizeOf(to.dtype)) {}

void StridedCopy::operator()(const std::byte* from, std::byte* to, int64_t begin,
                             int64_t end) const {
  constexpr int64_t kShortestStream = 4096;
  const Walk::Offsets& step = walk_.step();
  walk_.ForEachRun(begin, end, end, [&](const Walk::Offsets& at, int64_t count) {
    if (stream_ && count * step[1] >= kShortestStream) {
      StreamBytes(from + at[0], to + at[1], count * step[1]);
    } else {
      convert_(from + at[0], step[0], to + at[1], step[1], count);
    }
  });
}

}  // namespace cpu

KernelFn ConvertKernel::ForCpu(const Signature& signature) {
  return [copy = cpu::StridedCopy(signature.inputs[0], signature.outputs[0])](
             const KernelContext& context) {
    context.ParallelFor(copy.size(), 2 * GrainFor(1),
                        [&](int64_t begin, int64_t end, int /*lane*/) {
                          copy(context.input(0), context.output(0), begin, end);
                        });
  };
}

}  // namespace plait::internal
