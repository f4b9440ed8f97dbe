#include "plait/runtime/base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "plait/runtime/base/device.h"
#include "plait/runtime/base/shape.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Memory> AllocateHost(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = bytes >= 2 * kHugePage;
  const int64_t alignment = huge ? kHugePage : kAlignment;
  void* block = std::aligned_alloc(alignment, RoundUp(std::max<int64_t>(bytes, 1), alignment));
  if (block == nullptr) return PastLimit("out of memory: cannot allocate ", FormatBytes(bytes));
  if (huge) madvise(block, bytes, MADV_HUGEPAGE);
  return Memory(static_cast<std::byte*>(block), std::free);
}

}  // namespace plait::internal

namespace plait {

// This reads the message, since only that and the code reach other processes and callers in C.
bool IsOutOfMemory(const absl::Status& status) {
  return absl::IsResourceExhausted(status) &&
         status.message().find("out of memory") != std::string_view::npos;
}

std::string FormatBytes(int64_t bytes) {
  auto value = static_cast<double>(bytes);
  for (const char* unit : {" B", " KiB", " MiB", " GiB", " TiB"}) {
    if (value < 1024) return absl::StrCat(std::round(value * 10) / 10, unit);
    value /= 1024;
  }
  return absl::StrCat(std::round(value), " PiB");
}

}  // namespace plait
