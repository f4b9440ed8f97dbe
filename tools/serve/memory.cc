#include "plait/tools/serve/memory.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include <absl/strings/str_cat.h>

namespace plait::serve {
namespace {

int64_t LimitOf(const Options& options) {
  const int64_t machine = AvailableDevices().front().memory_bytes;
  return options.max_memory > 0 ? std::min(options.max_memory, machine) : machine;
}

int64_t ResidentBytes() {
  int64_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGE_SIZE);
}

// This allows for the code, the stacks, the connections' buffers and the work of planning.
int64_t ProgramBytes(int64_t limit) { return std::min<int64_t>(limit / 8, 64 << 20); }

// A batcher's own plans take up to an eighth more than its session's cache.
int64_t WithBatchersPlans(int64_t cache_bytes) { return cache_bytes / 8 * 9; }

// Returns what a run holds on the host, less what goes when the run ends.
SessionMemory WeightsIn(PlanReport report, int64_t max_memory) {
  int64_t bytes = report.device_bytes["cpu"];
  int64_t params = 0;
  for (const PlanReport::Position& position : report.positions) {
    if (position.device != "cpu") continue;
    bytes -= position.workspace_bytes;
    params += position.param_bytes;
  }
  for (const auto* ports : {&report.inputs, &report.outputs}) {
    for (const PlanReport::Port& port : *ports) {
      bytes -= ElementCount(port.shape) * SizeOf(port.dtype);
    }
  }
  bytes = std::max<int64_t>(bytes, 0);
  // A session makes no packed copies if they would pass its limit.
  const bool packs = max_memory <= 0 || bytes <= max_memory;
  return {std::max(bytes, 2 * params), packs ? bytes : std::min(bytes, params)};
}

SessionMemory WeightsOf(const Session& session, const Graph& graph,
                        const SessionOptions& settings) {
  // The weights are the same at any sizes, but a graph need not accept all sizes.
  for (const int64_t size : {1, 64}) {
    DimSizes dims = settings.dims;
    for (const std::string& name : session.dim_names()) dims.try_emplace(name, size);
    absl::StatusOr<PlanReport> report = session.Explain(dims);
    if (report.ok()) return WeightsIn(*std::move(report), settings.max_memory);
  }
  const int64_t most = MostWeightBytes(graph, settings);
  return {most, most};
}

}  // namespace

MemoryLimit::MemoryLimit(const Options& options)
    : given_(options.max_memory > 0),
      given_cache_(options.cache_bytes),
      bytes_(LimitOf(options)),
      cache_bytes_(CacheBytesAt(bytes_)) {
  // By default each thread's heap would learn to keep freed blocks of up to 32 MiB. Blocks from
  // this size on go back to the system at once.
  const auto large = static_cast<int>(std::clamp<int64_t>(bytes_ / 256, 128 << 10, 32 << 20));
  mallopt(M_MMAP_THRESHOLD, large);      // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 2 * large);  // NOLINT(concurrency-mt-unsafe)
}

int64_t MemoryLimit::CacheBytesAt(int64_t limit) const {
  return std::min(given_cache_.value_or(limit / 12), limit / 2);
}

int64_t MemoryLimit::EnoughFor(int64_t weight_bytes) const {
  constexpr int64_t kMebibyte = 1 << 20;
  int64_t limit = kMebibyte;
  while (limit < (int64_t{1} << 60) &&
         limit / 8 * 7 - ProgramBytes(limit) - WithBatchersPlans(CacheBytesAt(limit)) <
             weight_bytes) {
    limit += std::max<int64_t>(limit / 64 / kMebibyte, 1) * kMebibyte;
  }
  return limit;
}

absl::StatusOr<MemoryBudget> MemoryLimit::BudgetBeside(int64_t session_bytes) const {
  const int64_t left = bytes_ - ProgramBytes(bytes_) - session_bytes;
  // Other programs need some of a machine, unless the user has said how much is ours.
  if (left > 0) return MemoryBudget(given_ ? left : left / 4 * 3);
  return absl::ResourceExhaustedError(
      absl::StrCat("the weights and caches need ", FormatBytes(session_bytes),
                   ", which leaves requests nothing of the memory limit of ", FormatBytes(bytes_),
                   " (--max-memory)"));
}

void MemoryLimit::Trim() const {
  if (ResidentBytes() > bytes_ / 4 * 3) malloc_trim(0);
}

SessionMemory SessionMemory::Of(const Session& session, const Graph& graph,
                                const SessionOptions& settings) {
  SessionMemory memory = WeightsOf(session, graph, settings);
  memory.kept += WithBatchersPlans(settings.cache_bytes.value_or(0));
  return memory;
}

int64_t MostWeightBytes(const Graph& graph, const SessionOptions& settings) {
  int64_t params = 0;
  for (const Declaration& param : graph.params()) {
    int64_t bytes = SizeOf(param.dtype);
    for (const Dim& dim : param.shape) bytes *= dim.size;
    params += bytes;
  }
  return std::ranges::count(settings.devices, "cpu") > 0 ? 2 * params : 0;
}

}  // namespace plait::serve
