#include "plait/runtime/cuda/convert.h"
#include "plait/runtime/cuda/map.cuh"
#include "plait/runtime/cuda/math.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// The runtime's own formulas have only casts and sums.
struct OnlyAdd {
  template <class Values, class... Others>
  static __device__ void Apply(uint8_t /*function*/, Values& x, const Others&... others) {
    if constexpr (sizeof...(others) == 1) {
      for (int k = 0; k < x.kSize; ++k) x[k] = WrappingSum(x[k], others[k]...);
    }
  }
};

}  // namespace

Conversion Converting(const Layout& from, const Layout& to) {
  if (from.dtype == to.dtype && from.IsDense() && to.IsDense()) {
    return
        [bytes = from.bytes()](const Stream& stream, const std::byte* source, std::byte* target) {
          if (cudaStream_t handle = stream.Next()) {
            stream.Report(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, handle),
                          "copy within the GPU");
          }
        };
  }
  if (Conversion transpose = Transposing(from, to)) return transpose;
  // A copy has no step, so every bit of a NaN survives it.
  const Signature signature{{from}, {to}};
  const Formula formula = from.dtype == to.dtype ? Formula{.results = {{Formula::Value::kInput, 0}}}
                                                 : Formula::Of(Formula::kCast, signature);
  return [map = Map(MapTiles<OnlyAdd>, formula, signature)](
             const Stream& stream, const std::byte* source, std::byte* target) {
    map.Run(stream, {&source, 1}, {&target, 1});
  };
}

}  // namespace cuda

cuda::KernelFn ConvertKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  return [convert = cuda::Converting(signature.inputs[0], signature.outputs[0])](
             const cuda::Stream& stream) { convert(stream, stream.input(0), stream.output(0)); };
}

cuda::KernelFn AddKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  return cuda::Map(cuda::MapTiles<cuda::OnlyAdd>, Formula::Sum(signature), signature);
}

}  // namespace plait::internal
