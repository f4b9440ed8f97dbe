// Implements the GPUs of one session.
#include "plait/runtime/exec/gpus.h"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <map>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cuda/copies.h"
#include "plait/runtime/cuda/streams.h"

namespace plait::internal {
namespace cuda {
namespace {

absl::StatusOr<Gpu> Measure(int ordinal, const CudaOptions& options) {
  Gpu gpu{.ordinal = ordinal, .options = options};
  int shared_bytes = 0;
  for (const auto& [value, attribute] :
       {std::pair{&gpu.generation, cudaDevAttrComputeCapabilityMajor},
        {&gpu.multiprocessors, cudaDevAttrMultiProcessorCount},
        {&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin}}) {
    ABSL_RETURN_IF_ERROR(Check(cudaDeviceGetAttribute(value, attribute, ordinal), "inspect it"));
  }
  gpu.shared_bytes = shared_bytes;
  for (const int margin : {options.forward_sm_margin, options.backward_sm_margin}) {
    if (margin >= 0 && margin < gpu.multiprocessors) continue;
    return BadInput("cannot keep ", margin, " of its ", gpu.multiprocessors,
                    " multiprocessors free (CudaOptions::*_sm_margin)");
  }
  return gpu;
}

// This only makes copies faster, so it may fail, as it does if the host program has done it.
void EnablePeerAccess(Device from, Device to) {
  if (from == to || !Gpus::ArePeers(std::array{from, to})) return;
  const DeviceGuard guard(from.gpu);
  Check(cudaDeviceEnablePeerAccess(to.gpu, 0), "reach a peer").IgnoreError();
}

class SessionGpus final : public Gpus {
 public:
  SessionGpus(Topology topology, const CudaOptions& options,
              std::shared_ptr<GpuTransport> transport)
      : topology_(std::move(topology)), options_(options), transport_(std::move(transport)) {}

  absl::Status Start() {
    const std::vector<Device> devices = topology_.Gpus();
    for (const Device& device : devices) {
      ABSL_RETURN_IF_ERROR(Annotate(device.name(), DeviceGuard(device.gpu).status()));
      ABSL_ASSIGN_OR_RETURN(gpus_[device], Annotate(device.name(), Measure(device.gpu, options_)));
      staging_.try_emplace(device, device.gpu);
      for (const Device& peer : devices) {
        if (transport_ == nullptr) EnablePeerAccess(device, peer);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Memory> Allocate(Device gpu, int64_t bytes) override {
    return AllocateOnGpu(gpu.gpu, bytes);
  }
  absl::Status Upload(Device gpu, const std::byte* from, std::byte* to, int64_t bytes) override {
    return staging_.at(gpu).Copy(cudaMemcpyHostToDevice, from, to, bytes);
  }
  absl::Status Download(Device gpu, const std::byte* from, std::byte* to, int64_t bytes) override {
    return staging_.at(gpu).Copy(cudaMemcpyDeviceToHost, from, to, bytes);
  }

  absl::StatusOr<internal::KernelFn> Prepare(const Plan& plan, const Instruction& first,
                                             std::span<const Instruction> batch,
                                             std::vector<DataCheck>& checks) override {
    ABSL_ASSIGN_OR_RETURN(internal::KernelFn fn, ByRoute(plan, first, batch, checks));
    return [fn = std::move(fn),
            label = plan.labels[first.label].c_str()](const KernelContext& context) {
      nvtxRangePushA(label);
      const absl::Cleanup pop = [] { nvtxRangePop(); };
      fn(context);
    };
  }

  absl::StatusOr<std::unique_ptr<Streams>> NewStreams(RunStatus& run_status) override {
    ABSL_ASSIGN_OR_RETURN(
        Queues queues, Queues::Create(topology_, options_.capture, transport_.get(), run_status));
    return std::make_unique<CudaStreams>(std::move(queues), topology_, options_.capture,
                                         transport_.get(), run_status);
  }

 private:
  absl::StatusOr<internal::KernelFn> ByRoute(const Plan& plan, const Instruction& first,
                                             std::span<const Instruction> batch,
                                             std::vector<DataCheck>& checks) {
    const Signature signature = plan.SignatureOf(first);
    const Device here = plan.topology.devices[first.comp_node];
    if (first.route == Route::kTransport) return CarriedCopies(*transport_, plan, first, batch);
    if (first.route != Route::kLocal) {
      const Device source = plan.topology.devices[plan.buffers[first.inputs[0].buffer].comp_node];
      const std::optional<PitchedRows> rows =
          PitchedRows::Of(signature.inputs[0], signature.outputs[0]);
      if (!rows) return absl::InternalError("a copy between devices was not packed");
      if (first.route == Route::kPeer) return PeerCopy(source.gpu, here.gpu, *rows);
      return here.is_gpu() ? HostCopy(staging_.at(here), cudaMemcpyHostToDevice, rows->bytes)
                           : HostCopy(staging_.at(source), cudaMemcpyDeviceToHost, rows->bytes);
    }

    const DeviceGuard guard(here.gpu);
    absl::Status status;
    Setup setup{.gpu = gpus_.at(here), .reproducible = signature.reproducible, .status = &status};
    KernelFn fn = first.kind == Instruction::Kind::kCopy ? ConvertKernel::ForCuda(signature, setup)
                                                         : first.kernel.ForCuda(signature, setup);
    ABSL_RETURN_IF_ERROR(status);
    if (!fn) {
      return absl::UnimplementedError(absl::StrCat(first.name(), " has no CUDA kernel"));
    }
    if (setup.scratch_bytes > first.scratch_bytes) {
      return absl::InternalError("a kernel needs more scratch than it asked for in planning");
    }
    if (!setup.explain) return OnGpu(here, std::move(fn), Stream::kNoCheck);
    checks.push_back({plan.labels[first.label], std::move(setup.explain)});
    return OnGpu(here, std::move(fn), Count(checks) - 1);
  }

  internal::KernelFn OnGpu(Device device, KernelFn fn, int check) const {
    return [&gpu = gpus_.at(device), fn = std::move(fn), check](const KernelContext& context) {
      const DeviceGuard guard(gpu.ordinal);
      fn(Stream(context, gpu, check));
    };
  }

  Topology topology_;
  CudaOptions options_;
  std::shared_ptr<GpuTransport> transport_;
  std::map<Device, Gpu> gpus_;
  std::map<Device, Staging> staging_;
};

}  // namespace
}  // namespace cuda

int64_t cuda::ScratchBytes(const Kernel& kernel, const Signature& signature) {
  cuda::Setup setup{.reproducible = signature.reproducible};
  kernel.ForCuda(signature, setup);
  return setup.scratch_bytes;
}

absl::StatusOr<std::shared_ptr<Gpus>> Gpus::Open(const Topology& topology,
                                                 const CudaOptions& options,
                                                 std::shared_ptr<GpuTransport> transport) {
  auto gpus = std::make_shared<cuda::SessionGpus>(topology, options, std::move(transport));
  ABSL_RETURN_IF_ERROR(gpus->Start());
  return gpus;
}

}  // namespace plait::internal
