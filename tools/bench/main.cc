// Times Plait against the machine's limits and its peers. docs/performance.md explains the method.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <hwy/targets.h>

#include "plait/tools/bench/gpu_timing.h"
#include "plait/tools/bench/stopping.h"
#include "plait/tools/bench/table.h"

namespace plait::bench {
namespace {

constexpr const char* kUsage =
    R"(usage: plait-bench cpu|avx2 [FILTER [CHECKOUT SCRATCH [quantized]]]
       plait-bench cuda:N KIBIBYTES SECONDS [FILTER [SCRATCH PEERS_DEVICE PEER...]]
       plait-bench describe KIBIBYTES [FILTER]
       plait-bench stop
FILTER keeps the cases whose names have any of its parts between |. CHECKOUT brings in the peers.
A GPU's cases have tensors of KIBIBYTES, a power of two from 64 on, and none starts after SECONDS.)";

// A case that fails does not keep the later ones from running.
absl::Status MeasureAll(const std::vector<Case>& cases, const std::string& filter,
                        double seconds = HUGE_VAL) {
  PrintHeading();
  std::vector<std::string> failures, skipped;
  int picked = 0;
  for (const Case& work : cases) {
    if (!Picks(filter, work.name)) continue;
    ++picked;
    if (seconds <= 0) {
      skipped.push_back(work.name);
      continue;
    }
    absl::Status status;
    seconds -= SecondsOf([&] { status = Measure(work); });
    if (!status.ok()) failures.push_back(absl::StrCat(work.name, ": ", status.message()));
  }
  if (!skipped.empty()) {
    absl::PrintF("\nSkipped for lack of time: %s.\n", absl::StrJoin(skipped, "; "));
  }
  if (picked == 0) return absl::InvalidArgumentError("no case has " + filter);
  return failures.empty() ? absl::OkStatus() : absl::InternalError(absl::StrJoin(failures, "\n"));
}

absl::Status OnCpu(const std::vector<std::string>& args) {
  // Better targets have lower bits. After DisableTargets, a query would bring them back into use.
  if (args[0] == "avx2") hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & -HWY_AVX2);
  absl::PrintF("%d threads in use; cpu: %s\n\n", kThreads, AvailableDevices()[0].description);
  if (args[2].empty()) return MeasureAll(OperatorCases(nullptr), args[1]);
  Peers peers(args[2], args[3]);
  if (args[4] == "quantized") return MeasureAll(QuantizedCases(peers), args[1]);
  std::vector<Case> cases = OperatorCases(&peers);
  std::ranges::move(ModelCases(peers), std::back_inserter(cases));
  return MeasureAll(cases, args[1]);
}

absl::Status OnGpu(const std::vector<std::string>& args, int64_t bytes) {
  const std::vector<DeviceInfo> devices = AvailableDevices();
  const auto gpu = std::ranges::find(devices, args[0], &DeviceInfo::name);
  double seconds = 0;
  if (gpu == devices.end() || !absl::SimpleAtod(args[2], &seconds)) {
    return absl::InvalidArgumentError(kUsage);
  }
  absl::PrintF("%s: %s. Tensors have %s.\n\n", gpu->name, gpu->description, FormatBytes(bytes));
  if (args[4].empty()) return MeasureAll(GpuLimitCases(gpu->name, bytes), args[3], seconds);
  Peers peers(".", args[4], args[5]);
  const std::vector<std::string> names(args.begin() + 6, args.end());
  return MeasureAll(GpuPeerCases(gpu->name, bytes, peers, names), args[3], seconds);
}

// Prints a line for each GPU case, from which a peer can compile it ahead of time.
absl::Status DescribeAll(int64_t bytes, const std::string& filter) {
  for (const GpuCase& work : GpuCases(bytes)) {
    if (!Picks(filter, work.name)) continue;
    ABSL_ASSIGN_OR_RETURN(const std::string description, Describe(work));
    std::puts(description.c_str());
  }
  return absl::OkStatus();
}

absl::Status Main(std::vector<std::string> args) {
  args.resize(std::max<size_t>(args.size(), 6));
  if (args[0] == "stop") return MeasureStopping();
  if (args[0] == "cpu" || args[0] == "avx2") return OnCpu(args);
  uint32_t kibibytes = 0;
  if (!absl::SimpleAtoi(args[1], &kibibytes) || kibibytes < 64 || !std::has_single_bit(kibibytes)) {
    return absl::InvalidArgumentError(kUsage);
  }
  const int64_t bytes = int64_t{kibibytes} << 10;
  return args[0] == "describe" ? DescribeAll(bytes, args[2]) : OnGpu(args, bytes);
}

}  // namespace
}  // namespace plait::bench

int main(int argc, char** argv) {
  const absl::Status status = plait::bench::Main({argv + 1, argv + argc});
  std::fflush(stdout);
  if (!status.ok()) std::fprintf(stderr, "%s\n", std::string(status.message()).c_str());
  return status.ok() ? 0 : 1;
}
