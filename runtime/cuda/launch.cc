#include "plait/runtime/cuda/launch.h"

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/streams.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal::cuda {

void Setup::LimitAxes(const Signature& signature, int64_t longest) const {
  const auto fits = [&](int64_t length) { return length <= longest; };
  for (const Layout& input : signature.inputs) {
    if (status == nullptr || std::ranges::all_of(input.shape, fits)) continue;
    status->Update(BadInput("a GPU takes axes of up to ", longest, " here, but an input is ",
                            ToString(input.shape)));
  }
}

Stream::Stream(const KernelContext& context, const Gpu& gpu, int check)
    : context_(context), queues_(CudaStreams::Of(context).queues()), gpu_(gpu), check_(check) {}

const std::byte* Stream::Input(int index) const { return context_.input(index); }
std::byte* Stream::Output(int index) const { return context_.output(index); }
std::byte* Stream::Scratch() const { return context_.scratch(0); }
DeviceError* Stream::device_error() const { return CudaStreams::Of(context_).device_error(check_); }

void Stream::DescribeTensor(TmaDescriptor& descriptor, const std::byte* first,
                            const std::array<int64_t, 4>& shape,
                            const std::array<int64_t, 4>& strides) const {
  Report(EncodeTensorMap(descriptor, first, shape, strides), "describe a tensor");
}

cudaStream_t Stream::Next() const {
  cudaStream_t stream = queues_.Next(context_.queue);
  return context_.stopped() ? nullptr : stream;
}

bool Stream::stopped() const { return context_.stopped(); }

void Stream::Report(cudaError_t error, const char* action) const {
  if (error != cudaSuccess) Fail(Check(error, action));
}

void Stream::Fail(const absl::Status& status) const { context_.Fail(status); }

cudaLaunchConfig_t Stream::Configure(const void* kernel, const Grid& grid) const {
  // This is several times what fits at once, so the last wave is a small part of the work.
  constexpr int64_t kBlocksPerMultiprocessor = 64;
  if (grid.blocks == 0) return {};
  Report(AllowSharedMemory(kernel, grid.shared_bytes, gpu_.shared_bytes), "get shared memory");
  return {.gridDim = dim3(std::min(grid.blocks, kBlocksPerMultiprocessor * gpu_.multiprocessors)),
          .blockDim = dim3(grid.width, grid.height),
          .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
          .stream = Next()};
}

}  // namespace plait::internal::cuda
