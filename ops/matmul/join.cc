// The epilogues of a matrix product: the work that it absorbs as it writes its result.
#include "plait/ops/matmul/join.h"

#include <algorithm>

#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cuda/product.h"

namespace plait::internal {

std::optional<Operand> TermAddedToProduct(const KernelPair& pair) {
  const Operand& product = pair.producer.outputs[0];
  const Operand& sum = pair.consumer.outputs[0];
  const std::vector<int> addends = AddendsOf(pair.consumer);
  if (addends.size() != 2 || !IsFloat(product.dtype())) return std::nullopt;
  const bool first = pair.consumer.inputs[addends[0]].buffer == product.buffer;
  const Operand& term = pair.consumer.inputs[addends[first ? 1 : 0]];
  if (!InSameOrder(product, pair.consumer.inputs[addends[first ? 0 : 1]])) return std::nullopt;
  const std::optional<Layout> view = term.layout.Reshape(product.shape());
  if (term.buffer == product.buffer || !view || !sum.layout.IsDense() || sum.layout.offset != 0) {
    return std::nullopt;
  }
  // On a CPU the output holds unfinished sums, so it may not be a term.
  if (!pair.on_gpu && term.buffer == sum.buffer) return std::nullopt;
  return term.With(*view);
}

namespace {

// cuBLASLt is told that a bias, and an addend, are as aligned as the start of a buffer.
bool AddTerm(const KernelPair& pair, MatMulKernel& kernel, Instruction& joined) {
  const std::optional<Operand> term = TermAddedToProduct(pair);
  if (!term || term->layout.offset != 0) return false;
  const Layout& view = term->layout;
  const int rows = view.rank() - 1;
  const bool is_row =
      view.IsDense(rows) && (view.Leading(rows).size() == 1 ||
                             MergeAxes(std::array{view.Leading(rows)})[0].strides == Shape{0});
  if (is_row && !kernel.has_bias) {
    kernel.has_bias = true;
    joined.inputs.insert(joined.inputs.begin() + 2, *term);
  } else if (view.IsDense() && !kernel.has_addend) {
    kernel.has_addend = true;
    joined.inputs.push_back(*term);
  } else {
    return false;
  }
  joined.outputs = {pair.consumer.outputs[0].With(pair.producer.outputs[0].layout)};
  return true;
}

// Absorbs a copy that only reorders the rows, as when attention's heads are concatenated. With
// cuBLASLt that could take more calls, so this applies only to the products that Plait's own kernel
// computes.
bool ReorderRows(const KernelPair& pair, Instruction& joined) {
  const Layout& product = pair.producer.outputs[0].layout;
  const Layout& from = pair.consumer.inputs[0].layout;
  const Operand& to = pair.consumer.outputs[0];
  if (!cuda::Product{joined.inputs[0].layout, joined.inputs[1].layout, product}.small() ||
      !product.IsDense() || from.size() != product.size() || from.offset != product.offset) {
    return false;
  }
  Layout moved{product.dtype, product.shape, product.strides, to.layout.offset};
  for (int axis = 0; axis < product.rank(); ++axis) {
    if (product.shape[axis] == 1) continue;
    int match = 0;
    while (match < from.rank() && (from.shape[match] != product.shape[axis] ||
                                   from.strides[match] != product.strides[axis])) {
      ++match;
    }
    if (match == from.rank()) return false;
    moved.strides[axis] = to.layout.strides[match];
  }
  joined.outputs = {to.With(moved)};
  return to.layout.IsDense() && moved.IsDense(moved.rank() - 1);
}

// Makes a product read the half operand that a cast would widen for its input number `index`.
bool ReadUnwidened(const KernelPair& pair, int index, Instruction& joined) {
  const Operand& narrow = pair.producer.inputs[0];
  const Operand& wide = pair.producer.outputs[0];
  if (pair.consumer.inputs[index].buffer != wide.buffer ||
      std::ranges::count(pair.consumer.inputs, wide.buffer, &Operand::buffer) > 1 ||
      pair.needed(wide) || !IsHalf(narrow.dtype()) || wide.dtype() != DType::kF32 ||
      !narrow.layout.IsDense() || narrow.layout.offset != 0 || !wide.layout.IsDense() ||
      wide.layout.offset != 0) {
    return false;
  }
  joined.kernel = pair.consumer.kernel;
  joined.inputs = pair.consumer.inputs;
  joined.inputs[index].buffer = narrow.buffer;
  joined.inputs[index].layout.dtype = narrow.dtype();
  joined.outputs = pair.consumer.outputs;
  return true;
}

// A CPU widens the right side as it multiplies. To round only once, ONNX's Gemm widens a half bias,
// adds it to a product in f32, and narrows the sum. cuBLASLt does the same with half operands, so
// on a GPU this function and the next absorb those casts.
bool AbsorbWidening(const KernelPair& pair, Instruction& joined) {
  const auto* kernel = pair.consumer.kernel.As<MatMulKernel>();
  return kernel != nullptr && (!pair.on_gpu || kernel->has_bias) &&
         ReadUnwidened(pair, pair.on_gpu ? 2 : 1, joined);
}

bool NarrowResult(const KernelPair& pair, const MatMulKernel& kernel, Instruction& joined) {
  const Operand& to = pair.consumer.outputs[0];
  Layout narrow = pair.producer.outputs[0].layout;
  narrow.dtype = to.dtype();
  joined.outputs = {to.With(narrow)};
  const auto alike = [&](const Operand& input) { return input.dtype() == to.dtype(); };
  return IsHalf(to.dtype()) && !kernel.has_addend && std::ranges::all_of(joined.inputs, alike) &&
         InSameOrder(pair.producer.outputs[0], pair.consumer.inputs[0]) && to.layout.IsDense() &&
         to.layout.offset == narrow.offset;
}

// On a CPU, joining changes no bit. So each term is added in f32 and in its turn.
bool AddTermExactly(const KernelPair& pair, MatMulKernel& kernel, Instruction& joined) {
  return pair.producer.outputs[0].dtype() == DType::kF32 && !kernel.has_addend &&
         AddTerm(pair, kernel, joined);
}

bool IsCast(const Instruction& launch) { return launch.kernel.As<ConvertKernel>() != nullptr; }

}  // namespace

bool MatMulKernel::Join(const KernelPair& pair, Instruction& joined) {
  if (IsCast(pair.producer)) return AbsorbWidening(pair, joined);
  const auto* product = pair.producer.kernel.As<MatMulKernel>();
  if (product == nullptr || pair.needed(pair.producer.outputs[0])) return false;
  if (product->accumulates || product->resumes) return false;
  MatMulKernel kernel = *product;
  joined.inputs = pair.producer.inputs;
  const bool joins = !pair.on_gpu ? AddTermExactly(pair, kernel, joined)
                     : pair.consumer.kind == Instruction::Kind::kCopy
                         ? !kernel.has_addend && ReorderRows(pair, joined)
                     : IsCast(pair.consumer) ? NarrowResult(pair, kernel, joined)
                                             : AddTerm(pair, kernel, joined);
  joined.kernel = kernel;
  return joins;
}

}  // namespace plait::internal
