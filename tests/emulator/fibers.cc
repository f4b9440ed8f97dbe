// Runs each thread of a block as a fiber. A warp runs until all its threads are at a barrier before
// the next starts, so one order or the other shows a barrier that is missing.
#include "plait/tests/emulator/fibers.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <deque>
#include <string_view>
#include <utility>

#include "plait/tests/emulator/machine.h"
#include "plait/tests/emulator/shim.h"

alignas(1024) uint4 plait_shared_memory[plait::emulator::kSharedBytes / sizeof(uint4)];

namespace plait::emulator {
namespace {

namespace context = boost::context;

struct PendingCopy {
  void* to;
  const void* from;
  size_t bytes;
  size_t group;
};

struct Thread {
  enum State : uint8_t { kRunnable, kSharing, kAtBarrier, kFinished };

  int index;
  uint3 position;
  State state;
  int barrier;  // It is the barrier's line.
  bool vote;
  int shares;
  WarpInstruction instruction = nullptr;  // The thread waits for its warp to reach this.
  void* operands = nullptr;
  std::vector<PendingCopy> copies;
  size_t groups = 0;  // The thread has committed this many groups of copies.
  context::fiber fiber;
  context::fiber scheduler;
};

// The fibers are made once and never end, so no stack is ever unwound.
struct Block {
  std::deque<Thread> threads;
  Thread* current = nullptr;
  const std::function<void()>* body = nullptr;
  // A lane may be one exchange ahead of another, so the values of two exchanges are kept.
  std::array<std::array<float, kWarpSize>, 2> shared_by_lanes;
  size_t shared_bytes = 0;
  const char* fault = nullptr;
};

Block& TheBlock() {
  static Block& block = *new Block;
  return block;
}

void Pause(Thread::State state) {
  Thread& thread = *TheBlock().current;
  thread.state = state;
  thread.scheduler = std::move(thread.scheduler).resume();
}

void AddThread(Block& block) {
  constexpr size_t kStackBytes = 128 << 10;
  Thread& thread = block.threads.emplace_back(static_cast<int>(block.threads.size()));
  thread.fiber =
      context::fiber(std::allocator_arg, context::protected_fixedsize_stack(kStackBytes),
                     [&](context::fiber&& scheduler) -> context::fiber {
                       thread.scheduler = std::move(scheduler);
                       while (true) {
                         (*block.body)();
                         Expect(thread.copies.empty(), "a thread did not wait for its copies");
                         thread.copies.clear();
                         Pause(Thread::kFinished);
                       }
                     });
}

// Carries out the instruction that the lanes are waiting at, if they are waiting at one.
void RunWarpInstruction(std::span<Thread* const> warp) {
  const WarpInstruction instruction = warp[0]->instruction;
  std::array<void*, kWarpSize> operands;
  bool together = true;
  for (Thread* thread : warp) {
    together &= std::exchange(thread->instruction, nullptr) == instruction;
    operands[thread->index % kWarpSize] = thread->operands;
  }
  Expect(together, "only some lanes of a warp reached a matrix instruction");
  if (together && instruction != nullptr) instruction(operands);
}

void RunWarp(Block& block, std::span<Thread* const> warp) {
  for (int sharing = 1; sharing > 0;) {
    sharing = 0;
    for (Thread* thread : warp) {
      if (thread->state != Thread::kRunnable && thread->state != Thread::kSharing) continue;
      block.current = thread;
      threadIdx = thread->position;
      thread->fiber = std::move(thread->fiber).resume();
      sharing += thread->state == Thread::kSharing ? 1 : 0;
    }
    Expect(sharing == 0 || sharing == kWarpSize, "only some lanes of a warp reached a shuffle");
    RunWarpInstruction(warp);
  }
}

void RunBlock(Block& block, std::span<Thread* const> threads) {
  std::memset(plait_shared_memory, 0xFF, block.shared_bytes);
  for (Thread* thread : threads) {
    thread->state = Thread::kRunnable;
    thread->shares = 0;
  }
  for (bool waiting = true; waiting;) {
    for (size_t first = 0; first < threads.size(); first += kWarpSize) {
      RunWarp(block, threads.subspan(first, kWarpSize));
    }
    waiting = std::ranges::count(threads, Thread::kAtBarrier, &Thread::state) > 0;
    const bool any = std::ranges::any_of(threads, &Thread::vote);
    for (Thread* thread : threads) {
      thread->vote = any;
      Expect(!waiting ||
                 (thread->state == Thread::kAtBarrier && thread->barrier == threads[0]->barrier),
             "only some threads of a block reached a barrier");
      if (thread->state == Thread::kAtBarrier) thread->state = Thread::kRunnable;
    }
  }
}

// Tallies a barrier, and returns whether a test has disabled it.
bool Ignores(const char* file, int line) {
  if (TheBlock().current->index != 0 && controls().ignored_barrier.empty()) return false;
  const std::string_view path = file;
  const std::string site = std::string(path.substr(path.rfind('/', path.rfind('/') - 1) + 1)) +
                           ":" + std::to_string(line);
  tally().barriers.insert(site);
  return site == controls().ignored_barrier;
}

}  // namespace

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  Block& block = TheBlock();
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  block.body = &thread;
  block.shared_bytes = config.dynamicSmemBytes;
  ASAN_POISON_MEMORY_REGION(plait_shared_memory, kSharedBytes);
  ASAN_UNPOISON_MEMORY_REGION(plait_shared_memory, block.shared_bytes);

  std::vector<Thread*> threads;
  for (unsigned i = 0; i < blockDim.x * blockDim.y; ++i) {
    if (i == block.threads.size()) AddThread(block);
    threads.push_back(&block.threads[i]);
    threads.back()->position = {i % blockDim.x, i / blockDim.x, 0};
  }
  const bool falling = controls().threads == Controls::Order::kRandom
                           ? Random(2) == 0
                           : controls().threads == Controls::Order::kFalling;
  if (falling) std::ranges::reverse(threads);
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx = {falling ? gridDim.x - 1 - i : i, 0, 0};
    RunBlock(block, threads);
  }
  if (const char* fault = std::exchange(block.fault, nullptr)) Report(fault);
}

void Expect(bool rule, const char* if_broken) {
  if (!rule) TheBlock().fault = if_broken;
}

bool IsShared(const void* address, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(plait_shared_memory);
  return offset < TheBlock().shared_bytes && bytes <= TheBlock().shared_bytes - offset;
}

uint32_t SharedAddress(const void* shared) {
  return reinterpret_cast<uintptr_t>(shared) - reinterpret_cast<uintptr_t>(plait_shared_memory);
}

std::byte* SwizzledAt(uint32_t address) {
  return reinterpret_cast<std::byte*>(plait_shared_memory) + (address ^ (address >> 7 & 7) << 4);
}

void ExecuteAsWarp(WarpInstruction instruction, void* operands) {
  TheBlock().current->instruction = instruction;
  TheBlock().current->operands = operands;
  Pause(Thread::kSharing);
}

bool Barrier(const char* file, int line, bool vote) {
  if (Ignores(file, line)) return vote;
  Thread& thread = *TheBlock().current;
  thread.barrier = line;
  thread.vote = vote;
  Pause(Thread::kAtBarrier);
  return thread.vote;
}

void WarpBarrier(const char* file, int line) {
  if (!Ignores(file, line)) Pause(Thread::kSharing);
}

int Lane() { return TheBlock().current->index % kWarpSize; }

const float* Share(unsigned lanes, float value) {
  Expect(lanes == ~0U, "only whole warps are emulated");
  auto& values = TheBlock().shared_by_lanes[TheBlock().current->shares++ % 2];
  values[Lane()] = value;
  Pause(Thread::kSharing);
  return values.data();
}

void CopyLater(void* shared, const void* global, size_t bytes) {
  const auto to = reinterpret_cast<uintptr_t>(shared);
  Expect(bytes == 4 || bytes == 8 || bytes == 16, "an asynchronous copy has 4, 8 or 16 bytes");
  Expect((to | reinterpret_cast<uintptr_t>(global)) % bytes == 0,
         "an asynchronous copy is misaligned");
  Expect(IsShared(shared, bytes), "an asynchronous copy is not to shared memory");
  // The bytes may arrive at any time before the wait, so neither the old nor the new can be read.
  std::memset(shared, 0xFF, bytes);
  TheBlock().current->copies.push_back({shared, global, bytes, TheBlock().current->groups});
}

void CommitCopies() { ++TheBlock().current->groups; }

void FinishCopies(size_t groups_left) {
  Thread& thread = *TheBlock().current;
  std::erase_if(thread.copies, [&](const PendingCopy& copy) {
    const bool due = copy.group + groups_left < thread.groups;
    if (due) std::memcpy(copy.to, copy.from, copy.bytes);
    return due;
  });
}

}  // namespace plait::emulator
