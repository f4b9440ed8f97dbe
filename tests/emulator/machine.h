// Defines the emulated machine's streams, and the order in which their work runs.
#pragma once

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "plait/tests/emulator/controls.h"

namespace plait::emulator {

struct Operation;
using OperationPtr = std::shared_ptr<Operation>;

struct Operation {
  enum Kind : uint8_t { kOrdering, kCopy, kKernel, kNccl };

  Kind kind = kOrdering;
  unsigned gpus = 0;  // It has a bit for each GPU whose memory it may touch.
  std::function<void()> work;
  std::vector<OperationPtr> after;

  const void* stream = nullptr;  // The operations of one stream tend to be slow, or fast, together.
  bool cancelled = false;
  bool done = false;
  int unmet = 0;
  std::vector<OperationPtr> dependants;
};

}  // namespace plait::emulator

struct CUgraph_st {
  std::vector<plait::emulator::OperationPtr> operations;
  std::vector<cudaStream_t> streams;  // These are being captured. The origin is first.
  bool invalidated = false;
};

struct CUstream_st {
  int gpu;
  plait::emulator::OperationPtr last;
  std::deque<plait::emulator::OperationPtr> queued;
  std::shared_ptr<CUgraph_st> capture;
  plait::emulator::OperationPtr last_before_capture;
  bool promised_to_nccl = false;  // A group has yet to be put on it.
};

namespace plait::emulator {

struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

inline void Require(bool rule, const char* if_broken) {
  if (!rule) throw Violation(if_broken);
}
void Report(const std::string& violation);

// The caller of any function below must hold this lock.
std::unique_lock<std::recursive_mutex> Lock();

// Runs the body of an entry point under the lock. A violation gives `refusal`.
template <class Result, class Body>
Result Enter(const char* name, Result refusal, const Body& body) {
  const auto lock = Lock();
  try {
    return body();
  } catch (const Violation& violation) {
    Report(std::string(name) + ": " + violation.what());
    return refusal;
  }
}

// Counts a call that may fail, and returns whether this one must.
bool FailsNow();

// Returns this thread's stack of contexts, as their GPUs. The last is the current one.
std::vector<int>& Contexts();
int CurrentGpu();
bool& ThreadIsCapturing();
cudaError_t& LostWith(int gpu);
unsigned Random(unsigned below);

// Puts an operation at the end of a stream, or of the graph that captures it.
OperationPtr Enqueue(cudaStream_t stream, Operation operation);
void Submit(const OperationPtr& operation);
// Makes the operation, if there is one, wait for nothing and do nothing.
void Cancel(const OperationPtr& operation);

// Returns the current GPU's stream for cudaStreamLegacy or cudaStreamPerThread, or else `stream`.
cudaStream_t Resolve(cudaStream_t stream);

// Runs work until `goal` is done. Returns false if it cannot be.
bool RunUntil(const OperationPtr& goal);
// Usually does the same as `RunUntil`, but sometimes gives up early.
bool RunTowards(const OperationPtr& goal);
bool RunAllOf(int gpu);

}  // namespace plait::emulator
