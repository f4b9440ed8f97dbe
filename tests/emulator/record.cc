// Prints the work that each GPU benchmark gives to an H100, as a line of JSON, without running it:
// plait-record [FILTER]. tools/gpu/report reads it.
#include <cstdio>

#include <absl/status/status_macros.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "plait/tests/emulator/controls.h"
#include "plait/tests/emulator/memory.h"
#include "plait/tools/bench/cases.h"
#include "plait/tools/bench/gpu_cases.h"

namespace plait::emulator {
namespace {

using nlohmann::json;

std::string Hex(const std::byte* bytes, size_t count) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes), count});
}

json Describe(const KernelLaunch& launch) {
  // The program is loaded at a random address, so a kernel is known by its distance from a symbol.
  const auto anchor = reinterpret_cast<intptr_t>(&controls);
  return {{"kernel", reinterpret_cast<intptr_t>(launch.kernel) - anchor},
          {"blocks", launch.blocks},
          {"width", launch.width},
          {"height", launch.height},
          {"shared_bytes", launch.shared_bytes},
          {"arguments", Hex(launch.arguments.data(), launch.arguments.size())}};
}

json Describe(const ProductCall& call) {
  return {{"flops", call.flops}, {"bytes", call.bytes}, {"on_tensor_cores", call.on_tensor_cores}};
}

json Describe(const CopyCall& call) {
  return {{"bytes", call.bytes}, {"within_gpu", call.within_gpu}};
}

absl::StatusOr<json> Record(const bench::GpuCase& work) {
  json record = {{"name", work.name},         {"half", SizeOf(work.dtype) == 2},
                 {"elements", work.elements}, {"least_bytes", work.least_bytes},
                 {"flops", work.flops},       {"integers", json::array()}};
  json calls;
  controls().recorder = [&](const Work& call) {
    calls.push_back(std::visit([](const auto& one) { return Describe(one); }, call));
  };
  ABSL_ASSIGN_OR_RETURN(const Graph graph, work.build());
  SessionOptions options = bench::OptionsOf(work, "cuda:0");
  options.cuda.capture = Capture::kNever;
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, options));

  // Nothing reads the inputs' memory. Ids and masks steer kernels, so they go into the record.
  std::vector<std::shared_ptr<void>> blocks;
  TensorRefs inputs, outputs;
  for (const Declaration& input : graph.inputs()) {
    const Shape shape = bench::ShapeOf(work, input);
    const size_t bytes = bench::ElementsOf(shape) * SizeOf(input.dtype);
    void* block = AllocateOn(0, bytes);
    if (block == nullptr) return absl::ResourceExhaustedError("there is no room for " + input.name);
    blocks.emplace_back(block, Release);
    ABSL_ASSIGN_OR_RETURN(const Tensor tensor, Tensor::Borrow(block, input.dtype, shape));
    inputs[input.name] = {tensor, "cuda:0"};
    if (IsFloat(input.dtype) || input.dtype == DType::kU8) continue;
    ABSL_ASSIGN_OR_RETURN(const Tensor values, bench::RandomInput(work, input));
    record["integers"].push_back({reinterpret_cast<uintptr_t>(block), Hex(values.data(), bytes)});
  }
  for (const std::string& name : graph.outputs()) outputs[name] = {};

  // Only a warm run counts.
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session.Bind(inputs, outputs));
  ABSL_RETURN_IF_ERROR(run.Run());
  calls.clear();
  ABSL_RETURN_IF_ERROR(run.Run());
  record["calls"] = calls;
  return record;
}

int Main(const std::string& filter) {
  controls().multiprocessors = 132;
  controls().shared_bytes = 227 << 10;
  for (const bench::GpuCase& work : bench::GpuCases(bench::kFullBytes)) {
    if (!bench::Picks(filter, work.name)) continue;
    const absl::StatusOr<json> record = Record(work);
    controls().recorder = nullptr;
    if (!record.ok()) {
      std::fputs(absl::StrCat(work.name, ": ", record.status().message(), "\n").c_str(), stderr);
      return 1;
    }
    std::puts(record->dump().c_str());
  }
  return 0;
}

}  // namespace
}  // namespace plait::emulator

int main(int argc, char** argv) { return plait::emulator::Main(argc > 1 ? argv[1] : ""); }
