#include "plait/tests/emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "plait/tests/emulator/machine.h"

namespace plait::emulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kAlignment = 256;  // cudaMalloc promises no more.
constexpr size_t kRegionBytes = size_t{32} << 30;

constexpr size_t Whole(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Protection changes whenever another GPU runs, and takes time for each page. So pages are large.
constexpr size_t kLargePage = 2 << 20;

std::byte* Reserve() {
  size_t room = kRegionBytes + kLargePage;
  void* first = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(std::align(kLargePage, kRegionBytes, first, room), kRegionBytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(first);
}

// Holds the memory of one place. Its blocks have gaps between them, which AddressSanitizer watches.
struct Region {
  size_t top() const {
    return blocks.empty() ? 0 : blocks.rbegin()->first + blocks.rbegin()->second;
  }

  void Protect(bool open) {
    const size_t wanted = open ? Whole(top() + kPage, kLargePage) : 0;
    if (wanted > opened) mprotect(base, wanted, PROT_READ | PROT_WRITE);
    if (wanted == 0 && opened > 0) mprotect(base, opened, PROT_NONE);
    opened = open ? std::max(opened, wanted) : 0;
  }

  std::byte* base = Reserve();
  std::map<size_t, size_t> blocks;  // It maps offsets to sizes.
  size_t used = 0;
  size_t opened = 0;
};

Region& RegionOf(int place) {
  static auto& regions = *new std::array<Region, kGpus + 1>;
  return regions[place - kPinned];
}

int RegionAround(const void* address) {
  for (int place = kPinned; place < kGpus; ++place) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(RegionOf(place).base);
    if (offset < kRegionBytes) return place;
  }
  return kElsewhere;
}

}  // namespace

void* AllocateOn(int place, size_t bytes) {
  constexpr size_t kMostPoisoned = 16 << 20;
  Region& region = RegionOf(place);
  if (place != kPinned && std::cmp_greater(region.used + bytes, controls().free_bytes)) {
    return nullptr;
  }
  size_t offset = kAlignment;
  for (const auto& [taken, size] : region.blocks) {
    if (offset + bytes + kAlignment <= taken) break;
    offset = Whole(taken + size, kAlignment) + kAlignment;
  }
  if (offset + bytes + kPage > kRegionBytes) return nullptr;
  region.blocks[offset] = bytes;
  region.used += bytes;

  std::byte* block = region.base + offset;
  ASAN_POISON_MEMORY_REGION(block - kAlignment, Whole(bytes, kAlignment) + 2 * kAlignment);
  ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  region.Protect(true);
  std::memset(block, 0xFF, std::min(bytes, kMostPoisoned));
  region.Protect(place == kPinned);
  return block;
}

void Release(void* block) {
  Region& region = RegionOf(RegionAround(block));
  const auto entry = region.blocks.find(static_cast<std::byte*>(block) - region.base);
  Require(entry != region.blocks.end(), "this is not the start of an allocation");
  const auto [offset, bytes] = *entry;
  ASAN_POISON_MEMORY_REGION(block, bytes);
  if (bytes > 8 * kLargePage) {
    madvise(region.base + Whole(offset, kLargePage), (bytes / kLargePage - 1) * kLargePage,
            MADV_DONTNEED);
  }
  region.used -= bytes;
  region.blocks.erase(entry);
}

std::span<const std::byte> AllocationAround(const void* address) {
  const int place = RegionAround(address);
  if (place == kElsewhere) return {};
  const Region& region = RegionOf(place);
  const size_t offset = static_cast<const std::byte*>(address) - region.base;
  auto block = region.blocks.upper_bound(offset);
  if (block == region.blocks.begin()) return {};
  --block;
  if (offset > block->first + block->second) return {};
  return {region.base + block->first, block->second};
}

int PlaceOf(const void* first, size_t bytes) {
  const std::span<const std::byte> block = AllocationAround(first);
  const bool within = block.data() != nullptr &&
                      static_cast<const std::byte*>(first) + bytes <= block.data() + block.size();
  return within ? RegionAround(first) : kElsewhere;
}

bool IsPageable(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto bits = reinterpret_cast<uintptr_t>(address);
  // The heap and the stacks have high addresses. A lower number is more likely a size.
  if (bits >> 46 != 1 || RegionAround(address) != kElsewhere) return false;
  // A sanitizer reserves terabytes there, so a number may well be mapped. Data is also resident.
  unsigned char resident = 0;
  return mincore(const_cast<std::byte*>(byte - bits % kPage), 1, &resident) == 0 &&
         resident % 2 == 1;
}

void OpenMemoryOf(unsigned gpus) {
  for (int gpu = 0; gpu < kGpus; ++gpu) RegionOf(gpu).Protect((gpus >> gpu & 1) != 0);
}

int LiveAllocations() {
  const auto lock = Lock();
  size_t count = 0;
  for (int place = kPinned; place < kGpus; ++place) count += RegionOf(place).blocks.size();
  return static_cast<int>(count);
}

}  // namespace plait::emulator
