// Defines the options that observe and limit a run.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string_view>
#include <vector>

#include "plait/runtime/base/device.h"

namespace plait {
namespace internal {
struct LiveStep;
}

// Describes one kernel or copy of a plan.
struct Step {
  int index;  // It is below `count`, and the same in every run of the plan.
  int count;
  int comp_node;
  std::string_view kernel;  // For example, "softmax" or "copy".
  std::string_view node;    // For example, "probs (softmax)".

  // Internal.
  const internal::LiveStep* live = nullptr;
};

// An observer is notified of each step, on the thread that runs it. The steps of one comp node come
// in order; those of different comp nodes may come at the same time. An exception thrown here fails
// the run. An observed run waits for each step on a GPU, so steps do not overlap there.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void Before(const Step& /*step*/) {}
  virtual void After(const Step& /*step*/) {}
};

// Returns an observer that fails a run, with kAborted, at the first kernel that writes a NaN and
// has read none. It reads every operand, so the run is much slower.
std::unique_ptr<Observer> NewNanCheck();

struct RunOptions {
  // A run that takes longer stops, between kernels or inside a long one, with kDeadlineExceeded.
  std::optional<std::chrono::duration<double>> timeout;
  std::vector<Observer*> observers;
  // A request to stop ends the run in the same way, with kCancelled.
  std::stop_token stop;
  // A run on the caller's GPU tensors follows the work that is queued when it is called. On a GPU
  // that has streams here it follows only those, and on any other GPU it follows every stream.
  std::vector<GpuStream> streams;
  // The thread that calls `Run` or `Wait` calls this about ten times a second until that returns,
  // even inside a long kernel, so that it can attend to signals and request a stop. It must not
  // throw.
  std::function<void()> poll;
};

}  // namespace plait
