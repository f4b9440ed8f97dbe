#include <bit>

#include "plait/ops/gather/lookups.cuh"

namespace plait::internal {
namespace cuda {
namespace {

struct GatherArguments {
  Lookups lookups;
  Pack<uint64_t, 2> missing;  // These bits fill a row that another piece has.
  int64_t threads;
  const std::byte* table;
  std::byte* result;
};

// Each thread has this many loads in flight.
constexpr int kUnitsAtOnce = 4;

template <class Unit>
__global__ void GatherRows(const __grid_constant__ GatherArguments a) {
  const Lookups& l = a.lookups;
  const int64_t count = l.outer * l.count * l.inner;
  ForEachItem(a.threads, [&](int64_t thread) {
    const int64_t first = thread / kWarp * kWarp * (kUnitsAtOnce - 1) + thread;
    const auto units = PackOf<kUnitsAtOnce>([&](int k) {
      const int64_t item = std::min<int64_t>(first + int64_t{k} * kWarp, count - 1);
      const int64_t target = item / l.by_inner;
      const int64_t matrix = target / l.by_count;
      const int64_t row = l.RowOf(target - matrix * l.count);
      const int64_t source = (matrix * l.rows + row - target) * l.inner + item;
      return row < l.rows ? reinterpret_cast<const Unit*>(a.table)[source]
                          : *reinterpret_cast<const Unit*>(&a.missing);
    });
    PLAIT_UNROLLED
    for (int k = 0; k < kUnitsAtOnce; ++k) {
      const int64_t item = first + int64_t{k} * kWarp;
      if (item < count) reinterpret_cast<Unit*>(a.result)[item] = units[k];
    }
  });
}

// The pieces that lack a row contribute -0, which keeps the sign of a zero in the sum.
uint64_t ZerosOf(DType dtype) {
  return IsHalf(dtype) ? 0x8000800080008000 : IsFloat(dtype) ? 0x8000000080000000 : 0;
}

}  // namespace
}  // namespace cuda

// Rows are only copied, in the largest units that their alignment allows.
cuda::KernelFn GatherKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const Layout& table = signature.inputs[0];
  const int64_t size = SizeOf(table.dtype);
  const uint64_t starts = (table.shape[2] | table.offset | signature.outputs[0].offset) * size;
  const int64_t unit = int64_t{1} << std::countr_zero(starts | cuda::kVectorBytes);
  setup.explain = [*this](int64_t id) { return ErrorMessage(id); };
  const uint64_t zeros = cuda::ZerosOf(table.dtype);
  const cuda::GatherArguments arguments{
      {*this, table, signature.inputs[1], unit / size},
      {{zeros, zeros}},
      RoundUp(CeilDiv(signature.outputs[0].bytes() / unit, cuda::kUnitsAtOnce), cuda::kWarp)};
  const auto kernel =
      unit == cuda::kVectorBytes
          ? cuda::GatherRows<uint4>
          : cuda::WithBits(unit, []<class Bits>(Bits) { return &cuda::GatherRows<Bits>; });
  return [=](const cuda::Stream& stream) {
    cuda::GatherArguments a = arguments;
    a.lookups.Bind(stream);
    a.table = stream.input(0);
    a.result = stream.output(0);
    stream.Launch(kernel, cuda::GridFor(a.threads), a);
  };
}

}  // namespace plait::internal
