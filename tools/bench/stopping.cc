#include "plait/tools/bench/stopping.h"

#include <chrono>
#include <cstdio>
#include <thread>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/bench/cases.h"

namespace plait::bench {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Seconds kLatestStop(2);
constexpr int kStops = 20;
constexpr double kTargetDelay = 0.1;

Graph LongLoss(int64_t pairs, int comp_nodes) {
  Graph graph({{"dp", comp_nodes}});
  const Var image = graph.Input("image", DType::kF32, {pairs, 512}, {{"dp", Shard{0}}});
  const Var text = graph.Input("text", DType::kF32, {pairs, 512}, {{"dp", Shard{0}}});
  OutputAll(graph, grad(clip_loss(image, text, constant(graph, 0.1)), {image, text}));
  return graph;
}

Graph LongProduct(int64_t side, int64_t depth) {
  Graph graph;
  OutputAll(graph, {matmul(graph.Input("a", DType::kF32, {side, depth}),
                           graph.Input("b", DType::kF32, {depth, side}))});
  return graph;
}

// Returns the seconds from `moment` until the run returns, or nothing if it finishes first.
absl::StatusOr<std::optional<double>> DelayAt(BoundRun& run, Seconds moment, bool cancel) {
  using Clock = std::chrono::steady_clock;
  std::stop_source stop;
  RunOptions options{.stop = stop.get_token()};
  auto stopped = Clock::now() + moment;
  std::thread canceller;
  if (cancel) {
    canceller = std::thread([&] {
      std::this_thread::sleep_for(moment);
      stopped = Clock::now();
      stop.request_stop();
    });
  } else {
    options.timeout = moment;
  }
  absl::Status status = run.Run(options);
  const Clock::time_point returned = Clock::now();
  if (cancel) canceller.join();
  if (returned < stopped && status.ok()) return std::nullopt;
  if (status.ok() || absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) {
    return Seconds(returned - stopped).count();
  }
  return status;
}

absl::Status MeasureStops(const char* name, const Graph& graph) {
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, {.threads = kThreads}));
  ABSL_ASSIGN_OR_RETURN(const TensorMap inputs, WithRandom({}, graph));
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session.Bind(inputs));
  const Seconds span(SecondsOf([&] { run.Run({kLatestStop}).IgnoreError(); }));
  std::vector<double> delays[2];
  for (int i = 0; i < kStops; ++i) {
    const bool cancel = i % 2 == 1;
    ABSL_ASSIGN_OR_RETURN(const std::optional<double> delay,
                          DelayAt(run, span * (i + 0.5) / kStops, cancel));
    if (delay) delays[i % 2].push_back(*delay);
  }
  for (const int cancel : {0, 1}) {
    if (delays[cancel].empty()) return absl::InternalError(absl::StrCat(name, " is too short"));
    const double worst = Quantile(delays[cancel], 1);
    std::printf("%-42s %-9s %5zu %9.1f %9.1f%s\n", name, cancel == 1 ? "cancel" : "deadline",
                delays[cancel].size(), 1e3 * Quantile(delays[cancel], 0.5), 1e3 * worst,
                worst > kTargetDelay ? "  SHORT" : "");
  }
  std::fflush(stdout);
  return absl::OkStatus();
}

}  // namespace

absl::Status MeasureStopping() {
  std::printf("f32 on %d threads; %s\n\n", kThreads, AvailableDevices()[0].description.c_str());
  std::printf("%-42s %-9s %5s %9s %9s\n", "work", "ended by", "stops", "median ms", "worst ms");
  ABSL_RETURN_IF_ERROR(MeasureStops("clip_loss [6144, 512] with backward", LongLoss(6144, 2)));
  ABSL_RETURN_IF_ERROR(MeasureStops("clip_loss [65536, 512] with backward", LongLoss(65536, 1)));
  ABSL_RETURN_IF_ERROR(MeasureStops("matmul [8192, 8192] [8192, 8192]", LongProduct(8192, 8192)));
  return MeasureStops("matmul [1024, 131072] [131072, 1024]", LongProduct(1024, 131072));
}

}  // namespace plait::bench
