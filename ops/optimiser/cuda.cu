#include <array>

#include "plait/ops/optimiser/kernels.h"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

__device__ bool IsFiniteFloat(float value) { return fabsf(value) < kInfinity; }

struct BeginStepArguments {
  const int64_t* steps;
  const std::byte* loss;
  const float* norm;
  int64_t* step;
  DeviceError* device_error;
};

template <class T>
__global__ void CheckAndCountStep(const __grid_constant__ BeginStepArguments a) {
  ForEachItem(1, [&](int64_t /*item*/) {
    *a.step = *a.steps + 1;
    if (!IsFiniteFloat(Convert<float>(*reinterpret_cast<const T*>(a.loss)))) {
      a.device_error->Raise(static_cast<int64_t>(StepFault::kLoss));
    } else if (!IsFiniteFloat(*a.norm)) {
      a.device_error->Raise(static_cast<int64_t>(StepFault::kNorm));
    }
  });
}

// A state that the optimiser lacks has null pointers.
struct DescentArguments {
  struct State {
    const float* before;
    float* after;
  };

  DescentRule rule;
  int64_t packs;
  const int64_t* step;
  const float* norm;
  const std::byte* weight;
  const std::byte* gradient;
  std::byte* next_weight;
  DeviceError* device_error;
  State remainder, momentum, variance;
};

template <class T, int kWidth, class Gradient = T>
__global__ void Descend(const __grid_constant__ DescentArguments a) {
  using Floats = Pack<float, kWidth>;
  const DescentRule::Factors f = a.rule.FactorsAt(*a.step, *a.norm);
  StepFault fault = StepFault::kNone;
  ForEachItem(a.packs, [&](int64_t i) {
    const auto read = [&](const DescentArguments::State& state) {
      return state.before == nullptr ? Floats{} : PacksAt<float, kWidth>(state.before)[i];
    };
    const auto write = [&](const DescentArguments::State& state, const Floats& values) {
      if (state.after != nullptr) PacksAt<float, kWidth>(state.after)[i] = values;
    };
    const Floats old = PacksAt<T, kWidth>(a.weight)[i].template As<float>();
    Floats w = old;
    const Floats g = PacksAt<Gradient, kWidth>(a.gradient)[i].template As<float>();
    const Floats remainder = kIsHalf<T> ? read(a.remainder) : Floats{};
    Floats m = read(a.momentum);
    Floats v = read(a.variance);
    PLAIT_UNROLLED
    for (int k = 0; k < kWidth; ++k) {
      if constexpr (kIsHalf<T>) w[k] += remainder[k];
      const float gradient = g[k] * f.gradient;
      if (a.rule.adam) {
        m[k] = fmaf(m[k], f.beta1, gradient * f.rest1);
        v[k] = fmaf(v[k], f.beta2, gradient * f.rest2 * gradient);
        w[k] = fmaf(-m[k] / (sqrtf(v[k] * f.second) + f.eps), f.first, w[k] * f.decay);
      } else {
        m[k] = fmaf(m[k], f.beta1, fmaf(w[k], f.decay, gradient));
        w[k] = fmaf(-m[k], f.rate, w[k]);
      }
      if (IsFiniteFloat(w[k])) w[k] = fminf(fmaxf(w[k], f.low), f.high);
    }
    const Pack<T, kWidth> rounded = PacksAt<T, kWidth>(a.next_weight)[i] = w.template As<T>();
    const Floats kept = rounded.template As<float>();
    if constexpr (kIsHalf<T>) {
      write(a.remainder,
            PackOf<kWidth>([&](int k) { return IsFiniteFloat(kept[k]) ? w[k] - kept[k] : 0.0F; }));
    }
    write(a.momentum, m);
    write(a.variance, v);
    PLAIT_UNROLLED
    for (int k = 0; k < kWidth; ++k) {
      if ((IsFiniteFloat(kept[k]) || kept[k] == old[k]) && IsFiniteFloat(v[k])) continue;
      fault = IsFiniteFloat(g[k]) ? StepFault::kResult : StepFault::kGradient;
    }
  });
  if (fault != StepFault::kNone) a.device_error->Raise(static_cast<int64_t>(fault));
}

struct SquaresArguments {
  struct Input {
    const std::byte* first;
    int64_t count;
    int64_t chunks_end;  // This counts the chunks of this input and of all earlier ones.
    DType dtype;
    bool aligned;
  };

  int64_t chunks;
  float* sums;
  std::array<Input, SquaresKernel::kMaxInputs> inputs;
};

template <class T>
__device__ float SumOfSquares(const T* first, int count, bool aligned) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  const int packs = aligned ? count / kWidth : 0;
  float sum = 0;
  ForEachInTeam(packs, [&](int64_t i) {
    const Pack<float, kWidth> values = PacksAt<T, kWidth>(first)[i].template As<float>();
    sum += Dot(values, values);
  });
  ForEachInTeam(count - packs * kWidth, [&](int64_t i) {
    const auto value = Convert<float>(first[int64_t{packs} * kWidth + i]);
    sum = fmaf(value, value, sum);
  });
  return sum;
}

__global__ void SumSquares(const __grid_constant__ SquaresArguments a) {
  int index = 0;
  ForEachTask(a.chunks, [&](int64_t chunk, bool /*active*/) {
    while (chunk >= a.inputs[index].chunks_end) ++index;
    const SquaresArguments::Input& input = a.inputs[index];
    const int64_t begin =
        (chunk - (index == 0 ? 0 : a.inputs[index - 1].chunks_end)) * SquaresKernel::kChunk;
    const auto count = static_cast<int>(std::min(input.count - begin, +SquaresKernel::kChunk));
    float sum = 0;
    WithType(input.dtype, [&]<class T>(T) {
      if constexpr (kIsHalf<T> || std::is_same_v<T, float>) {
        sum = SumOfSquares(reinterpret_cast<const T*>(input.first) + begin, count, input.aligned);
      }
    });
    sum = FoldTeam(sum, Plus());
    if (threadIdx.x == 0) a.sums[chunk] = sum;
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn BeginStepKernel::ForCuda(const Signature& signature, cuda::Setup& setup) {
  setup.explain = [](int64_t fault) { return StepFaultMessage(static_cast<StepFault>(fault)); };
  const auto kernel = cuda::WithFloatType(signature.inputs[1].dtype,
                                          []<class T>(T) { return &cuda::CheckAndCountStep<T>; });
  return [kernel](const cuda::Stream& stream) {
    stream.Launch(kernel, cuda::GridFor(1),
                  {stream.input<int64_t>(0), stream.input(1), stream.input<float>(2),
                   stream.output<int64_t>(0), stream.device_error()});
  };
}

cuda::KernelFn DescentKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  setup.explain = [param = param](int64_t fault) {
    return StepFaultMessage(static_cast<StepFault>(fault), param);
  };
  // The f32 state is most of the traffic, so the pack width makes its loads 16 bytes.
  constexpr int kWidth = cuda::kVectorBytes / sizeof(float);
  const Layout& weight = signature.outputs[0];
  const auto aligned = [](const Layout& x) { return x.rank() == 0 || x.offset % kWidth == 0; };
  const bool packed = weight.size() % kWidth == 0 && std::ranges::all_of(signature.inputs, aligned);
  const auto kernel = cuda::WithFloatType(weight.dtype, [&]<class T>(T) {
    if (signature.inputs[3].dtype != weight.dtype) {
      return packed ? &cuda::Descend<__half, kWidth, float> : &cuda::Descend<__half, 1, float>;
    }
    return packed ? &cuda::Descend<T, kWidth> : &cuda::Descend<T, 1>;
  });
  return [rule = rule, kernel, packs = weight.size() / (packed ? kWidth : 1),
          half = IsHalf(weight.dtype),
          outputs = Count(signature.outputs)](const cuda::Stream& stream) {
    cuda::DescentArguments a{rule,
                             packs,
                             stream.input<int64_t>(0),
                             stream.input<float>(1),
                             stream.input(2),
                             stream.input(3),
                             stream.output(0),
                             stream.device_error()};
    const std::array states = {&a.remainder, &a.momentum, &a.variance};
    for (int k = 1; k < outputs; ++k) {
      *states[half ? k - 1 : k] = {stream.input<float>(3 + k), stream.output<float>(k)};
    }
    // Each thread works out the factors, so it is given several packs if there are plenty.
    const int64_t each = std::clamp<int64_t>(packs >> 17, 1, 8);
    stream.Launch(kernel, cuda::GridFor(CeilDiv(packs, each)), a);
  };
}

cuda::KernelFn SquaresKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  cuda::SquaresArguments arguments{};
  for (int k = 0; const Layout& x : signature.inputs) {
    arguments.chunks += CeilDiv(x.size(), kChunk);
    arguments.inputs[k++] = {
        nullptr, x.size(), arguments.chunks, x.dtype,
        !signature.reproducible && x.offset * SizeOf(x.dtype) % cuda::kVectorBytes == 0};
  }
  return [arguments, inputs = Count(signature.inputs)](const cuda::Stream& stream) {
    cuda::SquaresArguments a = arguments;
    for (int k = 0; k < inputs; ++k) a.inputs[k].first = stream.input(k);
    a.sums = stream.output<float>(0);
    stream.Launch(cuda::SumSquares, {.blocks = a.chunks, .shared_bytes = cuda::kTeamBytes}, a);
  };
}

}  // namespace plait::internal
