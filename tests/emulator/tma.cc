// Emulates the tensor memory accelerator, for the one kind of tensor map that Plait makes. The
// rules are those of cuTensorMapEncodeTiled in cuda.h, and of the PTX manual's "Tensors".
#include <cuda.h>

#include <map>
#include <vector>

#include "plait/tests/emulator/fibers.h"
#include "plait/tests/emulator/machine.h"
#include "plait/tests/emulator/shim.h"

namespace plait::emulator {
namespace {

constexpr int kBox = 64;
constexpr uint64_t kInitialised = 0xBA221E2;

struct Map {
  const std::byte* first;
  std::array<uint64_t, 4> sizes, strides;
};

struct PendingBox {
  std::byte* to;
  Map map;
  std::array<int, 4> corner;
};

auto& PendingBoxes() {
  static auto& boxes = *new std::map<const uint64_t*, std::vector<PendingBox>>;
  return boxes;
}

void Deliver(const PendingBox& box) {
  const auto& [first, sizes, strides] = box.map;
  const auto& [left, top, head, batch] = box.corner;
  const auto inside = [&](int axis, int index) {
    return static_cast<uint64_t>(index) < sizes[axis];
  };
  std::memset(box.to, 0, sizeof(uint16_t) * kBox * kBox);
  if (!inside(2, head) || !inside(3, batch)) return;
  for (int row = 0; row < kBox && inside(1, top + row); ++row) {
    const std::byte* from =
        first + batch * strides[3] + head * strides[2] + (top + row) * strides[1];
    for (int column = 0; column < kBox && inside(0, left + column); ++column) {
      const uint32_t address = SharedAddress(box.to) + 2 * (row * kBox + column);
      std::memcpy(SwizzledAt(address), from + (left + column) * strides[0], 2);
    }
  }
}

}  // namespace

void InitBarrier(uint64_t* barrier) {
  Expect(PendingBoxes()[barrier].empty(), "a block did not wait for its boxes");
  *barrier = kInitialised;
}

void CopyBox(void* to, const void* map, const std::array<int, 4>& corner, const uint64_t* barrier) {
  constexpr size_t kBytes = sizeof(uint16_t) * kBox * kBox;
  const bool valid = IsShared(to, kBytes) && SharedAddress(to) % 1024 == 0;
  Expect(valid, "a box is not in aligned shared memory");
  Expect(*barrier == kInitialised, "an mbarrier is not initialised");
  if (!valid) return;
  // The bytes may arrive at any time before the wait, so neither the old nor the new can be read.
  std::memset(to, 0xFF, kBytes);
  PendingBoxes()[barrier].push_back(
      {static_cast<std::byte*>(to), *static_cast<const Map*>(map), corner});
}

void AwaitBoxes(const uint64_t* barrier) {
  Expect(*barrier == kInitialised, "an mbarrier is not initialised");
  std::ranges::for_each(PendingBoxes()[barrier], Deliver);
  PendingBoxes()[barrier].clear();
}

}  // namespace plait::emulator

using namespace plait::emulator;  // NOLINT(google-build-using-namespace): this must be global.

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): CUDA spells them otherwise.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* first, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill fill) {
  return Enter("cuTensorMapEncodeTiled", CUDA_ERROR_INVALID_VALUE, [&] {
    CurrentGpu();
    Require(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 4 &&
                interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                swizzle == CU_TENSOR_MAP_SWIZZLE_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            "this is not emulated");
    Require(
        reinterpret_cast<uintptr_t>(first) % 16 == 0 && reinterpret_cast<uintptr_t>(map) % 64 == 0,
        "an address is misaligned");
    Map made{static_cast<const std::byte*>(first)};
    for (int axis = 0; axis < 4; ++axis) {
      Require(box[axis] == (axis < 2 ? kBox : 1) && steps[axis] == 1, "this is not emulated");
      Require(sizes[axis] > 0 && sizes[axis] <= 1ULL << 32, "a size is out of range");
      Require(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ULL << 40),
              "a stride is invalid");
      made.sizes[axis] = sizes[axis];
      made.strides[axis] = axis == 0 ? 2 : strides[axis - 1];
    }
    std::memcpy(map, &made, sizeof(made));
    return CUDA_SUCCESS;
  });
}
