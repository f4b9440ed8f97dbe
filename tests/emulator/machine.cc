#include "plait/tests/emulator/machine.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "plait/tests/emulator/memory.h"

namespace plait::emulator {
namespace {

struct Machine {
  std::recursive_mutex mutex;
  Controls controls;
  Tally tally;
  std::array<cudaError_t, kGpus> lost_with{};
  std::mt19937 bits;
  std::vector<OperationPtr> ready;
  std::map<const void*, unsigned> speeds;  // Keyed by stream.
  std::array<int, kGpus> unfinished{};
  std::map<std::thread::id, std::vector<int>> contexts;
};

Machine& TheMachine() {
  static Machine& machine = *new Machine;
  return machine;
}

bool IsLost(const Operation& operation) {
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if ((operation.gpus >> gpu & 1) != 0 && LostWith(gpu) != cudaSuccess) return true;
  }
  return false;
}

bool IsStuck(const Operation& operation) {
  if (operation.cancelled) return false;
  if (operation.kind == Operation::kNccl && (controls().broken_link || IsLost(operation))) {
    return true;
  }
  const std::optional<int> stalled = controls().stalled_gpu;
  return operation.kind >= Operation::kKernel && stalled && (operation.gpus >> *stalled & 1) != 0;
}

void CountUnfinished(const Operation& operation, int change) {
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if ((operation.gpus >> gpu & 1) != 0) TheMachine().unfinished[gpu] += change;
  }
}

// The fastest stream runs as far as it can, so a slow one falls far behind. Speeds change at times.
bool RunOne() {
  Machine& machine = TheMachine();
  if (Random(32) == 0) machine.speeds.clear();
  const auto speed = [&](const OperationPtr& operation) {
    if (IsStuck(*operation)) return 0U;
    return machine.speeds.try_emplace(operation->stream, 1 + Random(1000)).first->second;
  };
  const auto fastest = std::ranges::max_element(machine.ready, {}, speed);
  if (fastest == machine.ready.end() || IsStuck(**fastest)) return false;
  const OperationPtr operation = std::move(*fastest);
  machine.ready.erase(fastest);

  if (operation->work && !operation->cancelled && !IsLost(*operation)) {
    OpenMemoryOf(operation->gpus);
    operation->work();
  }
  operation->done = true;
  operation->work = nullptr;
  CountUnfinished(*operation, -1);
  for (const OperationPtr& dependant : std::exchange(operation->dependants, {})) {
    if (--dependant->unmet == 0) machine.ready.push_back(dependant);
  }
  return true;
}

bool RunWhile(const std::function<bool()>& unfinished) {
  bool moves = true;
  while (moves && unfinished()) moves = RunOne();
  OpenMemoryOf(0);
  return moves;
}

}  // namespace

Controls& controls() { return TheMachine().controls; }
Tally& tally() { return TheMachine().tally; }
cudaError_t& LostWith(int gpu) { return TheMachine().lost_with.at(gpu); }
unsigned Random(unsigned below) { return TheMachine().bits() % below; }
std::unique_lock<std::recursive_mutex> Lock() { return std::unique_lock(TheMachine().mutex); }

bool FailsNow() {
  ++tally().calls_by_thread[std::this_thread::get_id()];
  return ++tally().calls == controls().failing_call;
}

std::vector<int>& Contexts() {
  // The machine owns this, since it is in use until the thread's very end.
  thread_local auto& contexts = TheMachine().contexts[std::this_thread::get_id()];
  return contexts;
}

int CurrentGpu() {
  Require(!Contexts().empty(), "with no current device, it would make a context on the first");
  return Contexts().back();
}

bool& ThreadIsCapturing() {
  thread_local bool capturing = false;
  return capturing;
}

void Reset(unsigned seed) {
  const auto lock = Lock();
  controls() = {};
  RunWhile([] { return true; });
  tally() = {};
  TheMachine().lost_with = {};
  TheMachine().speeds.clear();
  TheMachine().bits.seed(seed);
}

void Report(const std::string& violation) {
  if (controls().collect_violations) return tally().violations.push_back(violation);
  std::fprintf(stderr, "emulated GPU: %s\n", violation.c_str());
  std::abort();
}

void Submit(const OperationPtr& operation) {
  for (const OperationPtr& earlier : std::exchange(operation->after, {})) {
    if (earlier == nullptr || earlier->done) continue;
    earlier->dependants.push_back(operation);
    ++operation->unmet;
  }
  if (operation->unmet == 0) TheMachine().ready.push_back(operation);
  CountUnfinished(*operation, 1);
}

void Cancel(const OperationPtr& operation) {
  if (operation == nullptr) return;
  operation->cancelled = true;
  if (std::exchange(operation->unmet, 0) > 0) TheMachine().ready.push_back(operation);
}

OperationPtr Enqueue(cudaStream_t stream, Operation operation) {
  constexpr size_t kQueueDepth = 1024;
  Require(stream != nullptr, "the default stream is the host program's");
  Require(!stream->promised_to_nccl, "NCCL has not finished putting a group on this stream");
  operation.after.push_back(stream->last);
  operation.stream = stream;
  stream->last = std::make_shared<Operation>(std::move(operation));
  if (stream->capture != nullptr) return stream->capture->operations.emplace_back(stream->last);

  Submit(stream->queued.emplace_back(stream->last));
  if (stream->queued.size() > kQueueDepth) {
    Require(RunUntil(stream->queued.front()), "a full queue would block the host for ever");
    stream->queued.pop_front();
  }
  return stream->last;
}

bool RunUntil(const OperationPtr& goal) {
  return goal == nullptr || RunWhile([&] { return !goal->done; });
}

bool RunTowards(const OperationPtr& goal) {
  if (goal == nullptr || Random(4) != 0) return RunUntil(goal);
  RunWhile([&] { return !goal->done && Random(4) != 0; });
  return goal->done;
}

bool RunAllOf(int gpu) {
  return RunWhile([&] { return TheMachine().unfinished[gpu] > 0; });
}

}  // namespace plait::emulator
