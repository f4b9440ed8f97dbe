// Defines the types that an operator's kernels.h needs to declare its kernels.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "plait/runtime/base/layout.h"

namespace plait::internal {

// Holds what is known of a launch before it runs. KernelContext's pointers include the offsets.
struct Signature {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
  int team = 1;
  bool reproducible = false;  // No bit of a result may depend on the operands' shapes or alignment.
};

// Describes how a CPU kernel with one output may compute the same result in tiles, each from parts
// of its inputs. A plan runs chains of such kernels a tile at a time, within the cache.
struct Tiling {
  static constexpr int kAll = -1;

  // Returns the tiling for inputs of the output's shape, when any axis may be cut.
  static Tiling Pointwise(const Signature& signature);

  // Each axis of each input is cut like this axis of the output, or is not cut if this is kAll.
  std::vector<std::vector<int>> inputs;
  Shape units;       // Cuts along each output axis are multiples of its unit. 0 forbids them.
  int64_t work = 1;  // This is the cost of one result, in elements that a streaming kernel moves.
  bool reshapes = false;       // All operands may be reshaped together.
  bool needs_columns = false;  // Tiles that span the last axis would be slow.
};

struct KernelContext;
struct Instruction;
struct KernelPair;

// This is a kernel prepared for one set of layouts on one comp node. Many runs may call it at once.
using KernelFn = std::function<void(const KernelContext&)>;

namespace cuda {

class Setup;
class Stream;

// This is a kernel prepared for a GPU. It queues work on the stream, and does not wait for it.
using KernelFn = std::function<void(const Stream&)>;

}  // namespace cuda

// The layers below the operators need only these two kernels. Both accept any strides.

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
