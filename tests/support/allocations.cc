#include "plait/tests/support/allocations.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {
std::atomic<int64_t> allocations = 0;
thread_local int64_t until_refusal = -1;
}  // namespace

int64_t plait::test::AllocationCount() { return allocations; }
void plait::test::RefuseAllocationAfter(int64_t spared) { until_refusal = spared; }

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  if (until_refusal-- == 0) return nullptr;
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(size_t bytes) {
  if (void* block = operator new(bytes, std::nothrow)) return block;
  throw std::bad_alloc();
}

void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }
