#include "plait/runtime/cpu/map.h"

#include <algorithm>
#include <array>
#include <vector>

#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/runtime/cpu/map.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

void AddFloats(const float* const* in, float* out, int64_t count) {
  ForEachVector(0, count, [a = in[0], b = in[1], out](int64_t i, auto lanes) PLAIT_SIMD {
    Write(hn::Add(Read(a + i, lanes), Read(b + i, lanes)), out + i, lanes);
  });
}

BlockFunction<float> FloatAdder() { return AddFloats; }

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {
namespace cpu {
namespace {

HWY_EXPORT(FloatAdder);
BlockFunction<float> BestFloatAdder() { return HWY_DYNAMIC_DISPATCH(FloatAdder)(); }

void AddIntegers(const int64_t* const* in, int64_t* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) __builtin_add_overflow(in[0][i], in[1][i], &out[i]);
}

constexpr int64_t kBlock = 1024;
constexpr int kMaxInputs = 3;
using Inputs = std::array<const std::byte*, kMaxInputs>;

template <class T>
class MapFn {
 public:
  MapFn(std::span<const Layout> output_and_inputs, BlockFunction<T> function)
      : walk_(output_and_inputs),
        function_(function),
        store_(Storing(DTypeOf<T>(), output_and_inputs[0].dtype)),
        write_in_place_(output_and_inputs[0].dtype == DTypeOf<T>() &&
                        walk_.step()[0] == sizeof(T)) {
    for (size_t k = 1; k < output_and_inputs.size(); ++k) {
      readers_.emplace_back(output_and_inputs[k].dtype, walk_.step()[k]);
    }
  }

  void operator()(const KernelContext& context) const {
    Inputs inputs{};
    for (int k = 0; k < Count(readers_); ++k) inputs[k] = context.input(k);
    context.ParallelFor(walk_.size(), GrainFor(1), [&](int64_t begin, int64_t end, int /*lane*/) {
      MapRange(inputs, context.output(0), begin, end);
    });
  }

  void MapRange(const Inputs& inputs, std::byte* output, int64_t begin, int64_t end) const {
    walk_.ForEachRun(begin, end, kBlock, [&](const Walk::Offsets& at, int64_t count) {
      MapBlock(inputs, output + at[0], at, count);
    });
  }

 private:
  void MapBlock(const Inputs& inputs, std::byte* out, const Walk::Offsets& at,
                int64_t count) const {
    alignas(64) std::array<std::array<T, kBlock>, kMaxInputs> buffers;
    std::array<const T*, kMaxInputs> in{};
    for (int k = 0; k < Count(readers_); ++k) {
      in[k] = readers_[k](inputs[k] + at[k + 1], count, buffers[k].data());
    }
    if (write_in_place_) return function_(in.data(), reinterpret_cast<T*>(out), count);
    function_(in.data(), buffers[0].data(), count);
    store_(reinterpret_cast<std::byte*>(buffers[0].data()), sizeof(T), out, walk_.step()[0], count);
  }

  Walk walk_;
  BlockFunction<T> function_;
  std::vector<BlockReader<T>> readers_;
  Converter store_;
  bool write_in_place_;
};

// Prefetches the row that is a few steps on, if the rows are short and apart, as those of a tile
// are. The processor does not foresee such rows.
HWY_INLINE void PrefetchLaterRow(const std::byte* row, int64_t bytes, int64_t step) {
  constexpr int64_t kRowsAhead = 4;
  constexpr int64_t kLongestRow = 2048;
  if (bytes > kLongestRow || step <= bytes) return;
  for (int64_t i = 0; i < bytes; i += kAlignment) {
    HWY_STATIC_DISPATCH(PrefetchAt)(row, kRowsAhead * step + i);
  }
}

// Maps rows that `function` can read in place, such as the rows of a tile and a bias.
template <class T>
KernelFn MapRows(std::span<const Layout> operands, BlockFunction<T> function) {
  return [rows = Rows(operands), function,
          inputs = Count(operands) - 1](const KernelContext& context) {
    Inputs firsts{};
    for (int k = 0; k < inputs; ++k) firsts[k] = context.input(k);
    std::byte* output = context.output(0);
    const int64_t bytes = rows.length() * SizeOf(DTypeOf<T>());
    rows.ForEach(context, [&](int64_t /*row*/, const Walk::Offsets& at, int /*lane*/) {
      PrefetchLaterRow(output + at[0], bytes, rows.step(0));
      std::array<const T*, kMaxInputs> in{};
      for (int k = 0; k < inputs; ++k) {
        PrefetchLaterRow(firsts[k] + at[k + 1], bytes, rows.step(k + 1));
        in[k] = reinterpret_cast<const T*>(firsts[k] + at[k + 1]);
      }
      function(in.data(), reinterpret_cast<T*>(output + at[0]), rows.length());
    });
  };
}

}  // namespace

template <class T>
KernelFn Map(const Signature& signature, BlockFunction<T> function) {
  std::vector<Layout> operands = signature.outputs;
  operands.insert(operands.end(), signature.inputs.begin(), signature.inputs.end());
  operands = MergeAxes(operands);
  const auto in_place = [](const Layout& operand) {
    return operand.dtype == DTypeOf<T>() && operand.strides.back() == 1 &&
           operand.shape.back() <= GrainFor(1);
  };
  if (std::ranges::all_of(operands, in_place)) return MapRows<T>(operands, function);
  return MapFn<T>(operands, function);
}

template KernelFn Map(const Signature&, BlockFunction<float>);
template KernelFn Map(const Signature&, BlockFunction<int64_t>);

}  // namespace cpu

KernelFn AddKernel::ForCpu(const Signature& signature) {
  if (IsFloat(signature.outputs[0].dtype)) return cpu::Map(signature, cpu::BestFloatAdder());
  return cpu::Map(signature, cpu::AddIntegers);
}

}  // namespace plait::internal
#endif
