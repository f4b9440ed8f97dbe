#include "plait/tools/bench/limits.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <limits>
#include <thread>

#include <absl/status/status_macros.h>
#include <oneapi/dnnl/dnnl_threadpool.h>

#include "plait/plait.h"

namespace plait::bench {
namespace {

double SecondsOnAllThreads(const std::function<void(int64_t)>& work) {
  return SecondsOf([&] {
    std::array<std::jthread, kThreads - 1> others;
    for (int i = 1; i < kThreads; ++i) others[i - 1] = std::jthread(work, i);
    work(0);
  });
}

// The limits get the same kind of memory as Plait does, with every page touched.
absl::StatusOr<Tensor> Ones(int64_t count) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(DType::kF32, {count}));
  std::fill_n(tensor.data<float>(), count, 1.0F);
  return tensor;
}

}  // namespace

absl::StatusOr<Timer> MemcpyLimit(int64_t traffic) {
  const int64_t share = traffic / 2 / kThreads;
  ABSL_ASSIGN_OR_RETURN(const Tensor from, Ones(share * kThreads / SizeOf(DType::kF32)));
  ABSL_ASSIGN_OR_RETURN(const Tensor to, Ones(from.size()));
  return Repeating([=] {
    SecondsOnAllThreads(
        [&](int64_t i) { std::memcpy(to.data() + i * share, from.data() + i * share, share); });
    return absl::OkStatus();
  });
}

absl::StatusOr<Timer> ReadLimit(int64_t bytes) {
  constexpr int64_t kPage = 4096;
  const int64_t half = bytes / kThreads / 2 / kPage * kPage;
  ABSL_ASSIGN_OR_RETURN(const Tensor ones, Ones(2 * half * kThreads / SizeOf(DType::kF32)));
  const auto timing = [=](bool (*reads_all)(const std::byte*, int64_t)) {
    return Repeating([=] {
      std::atomic<bool> whole = true;
      SecondsOnAllThreads([&](int64_t i) {
        if (!reads_all(ones.data() + 2 * half * i, half)) whole = false;
      });
      return whole ? absl::OkStatus() : absl::InternalError("a read stopped early");
    });
  };
  const Timer one = timing(
      [](const std::byte* at, int64_t size) { return std::memchr(at, 1, 2 * size) == nullptr; });
  const Timer two = timing(
      [](const std::byte* at, int64_t size) { return std::memcmp(at, at + size, size) == 0; });
  return [=]() -> absl::StatusOr<double> {
    ABSL_ASSIGN_OR_RETURN(const double first, one());
    ABSL_ASSIGN_OR_RETURN(const double second, two());
    return std::min(first, second);
  };
}

absl::StatusOr<Timer> MatMulLimit(double flops) {
  static constexpr int64_t kSize = 2048;
  static constexpr int64_t kRows = kSize / kThreads;
  ABSL_ASSIGN_OR_RETURN(const Tensor a, Ones(kSize * kSize));
  ABSL_ASSIGN_OR_RETURN(const Tensor b, Ones(kSize * kSize));
  ABSL_ASSIGN_OR_RETURN(const Tensor c, Ones(kSize * kSize));
  return [=]() -> absl::StatusOr<double> {
    double best = std::numeric_limits<double>::infinity();
    std::atomic<bool> failed = false;
    for (const char* transposes : {"NN", "NT", "TN"}) {
      const double seconds = SecondsOnAllThreads([&](int64_t i) {
        const float* rows = a.data<float>() + i * kRows * (transposes[0] == 'N' ? kSize : 1);
        if (dnnl_threadpool_interop_sgemm(
                transposes[0], transposes[1], kRows, kSize, kSize, 1, rows, kSize, b.data<float>(),
                kSize, 0, c.data<float>() + i * kRows * kSize, kSize, nullptr) != dnnl_success) {
          failed = true;
        }
      });
      best = std::min(best, seconds);
    }
    if (failed) return absl::InternalError("oneDNN's sgemm failed");
    return best * flops / (2.0 * kSize * kSize * kSize);
  };
}

}  // namespace plait::bench
