// What an operator's kernels.h needs to declare its kernels.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "plait/runtime/base/layout.h"

namespace plait::internal {

// What is known of a launch before it runs. A call's pointers already include the offsets.
struct Signature {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
  int team = 1;
};

// How a CPU kernel with one output may compute it in tiles, each from parts of its inputs, with
// the same result. A plan runs chains of such kernels a tile at a time, within the cache.
struct Tiling {
  static constexpr int kAll = -1;

  // For inputs of the output's shape, when any axis may be cut.
  static Tiling Pointwise(const Signature& signature);

  // For each axis of each input, the axis of the output that it is cut like, or kAll.
  std::vector<std::vector<int>> inputs;
  Shape units;       // For each axis of the output, what cuts are multiples of. 0 forbids them.
  int64_t work = 1;  // For each result, counted in elements that a streaming kernel moves.
  bool reshapes = false;       // Whether all operands may take another shape together.
  bool needs_columns = false;  // Whether tiles that span the last axis would be slow.
};

struct KernelContext;
struct Instruction;
struct KernelPair;

// A kernel made ready for one set of layouts on one comp node. Many runs may call it at once.
using KernelFn = std::function<void(const KernelContext&)>;

namespace cuda {

class Setup;
class Stream;

// The same for a GPU. It queues work on the stream, and does not wait for it.
using KernelFn = std::function<void(const Stream&)>;

}  // namespace cuda

// The two kernels that the layers below the operators need. Both take any strides.

// Writes its input to its output, converting as the `cast` operator does.
struct ConvertKernel {
  static std::string_view name() { return "convert"; }
  static KernelFn ForCpu(const Signature& signature);
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

// Writes the sum of its inputs, of which a CPU takes two. The types may differ, and the output may
// be an input.
struct AddKernel {
  static std::string_view name() { return "add"; }
  static KernelFn ForCpu(const Signature& signature);
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
