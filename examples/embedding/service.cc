// Runs a threaded service, in which one session of scores.json answers requests of mixed shapes.
#include <atomic>
#include <chrono>
#include <cmath>
#include <iostream>
#include <thread>
#include <vector>

#include <absl/status/status_macros.h>

#include "plait/plait.h"

namespace {

// The answer goes straight to its vector, and the graph's other output is not kept.
absl::StatusOr<std::vector<float>> Answer(const plait::Session& session,
                                          std::vector<float> logits) {
  using plait::DType;
  using plait::Tensor;
  const int64_t batch = std::ssize(logits) / 3;
  std::vector<float> confidence(batch);
  ABSL_ASSIGN_OR_RETURN(const Tensor in, Tensor::Borrow(logits.data(), DType::kF32, {batch, 3}));
  ABSL_ASSIGN_OR_RETURN(const Tensor out, Tensor::Borrow(confidence.data(), DType::kF32, {batch}));
  ABSL_ASSIGN_OR_RETURN(plait::BoundRun run, session.Bind({{"logits", in}}, {{"confidence", out}}));
  ABSL_RETURN_IF_ERROR(run.Run({.timeout = std::chrono::seconds(60)}));
  return confidence;
}

absl::Status Serve(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const plait::Graph graph, plait::LoadGraph(path));
  ABSL_ASSIGN_OR_RETURN(const plait::Session session, Compile(graph, {.cache_bytes = 64 << 20}));
  ABSL_RETURN_IF_ERROR(session.WarmUp({{"batch", 16}}));

  std::atomic<int> answered = 0;
  {
    std::vector<std::jthread> clients(4);
    for (std::jthread& client : clients) {
      client = std::jthread([&] {
        for (size_t request = 0; request < 250; ++request) {
          const auto answer = Answer(session, std::vector<float>(3 * (1 + request % 16)));
          if (answer.ok() && std::abs(answer->back() - 1.0F / 3) < 1e-6) ++answered;
        }
      });
    }
  }
  std::cout << answered << " right answers\n";
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Serve(argc == 2 ? argv[1] : "scores.json");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
