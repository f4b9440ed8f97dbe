// Emulates the matrix instructions. The formulas and their names are those of the PTX manual's
// sections "Matrix Fragments for mma.m16n8k16 with floating point type", "ldmatrix" and
// "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
#include "plait/tests/emulator/fibers.h"
#include "plait/tests/emulator/shim.h"

namespace plait::emulator {
namespace {

struct LoadOperands {
  const void* row;
  std::array<uint16_t, 8> elements;
};

template <bool kTransposed>
void Ldmatrix(const std::array<void*, kWarpSize>& lanes) {
  uint16_t rows[kWarpSize][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const void* row = static_cast<LoadOperands*>(lanes[lane])->row;
    const bool valid = IsShared(row, 16) && reinterpret_cast<uintptr_t>(row) % 16 == 0;
    Expect(valid, "a row of a matrix is not 16 aligned bytes of shared memory");
    if (!valid) return;
    std::memcpy(rows[lane], row, 16);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    uint16_t* elements = static_cast<LoadOperands*>(lanes[lane])->elements.data();
    for (int i = 0; i < 8; ++i) {
      const int top = i / 2 * 8, row = lane / 4, column = lane % 4 * 2 + i % 2;
      elements[i] = kTransposed ? rows[top + column][row] : rows[top + row][column];
    }
  }
}

// One of these holds 8 columns of a product, so that the host's compiler vectorises the sums.
using Row = float __attribute__((vector_size(8 * sizeof(float)), aligned(alignof(float))));

struct MmaOperands {
  std::array<uint16_t, 8> a;
  std::array<uint16_t, 4> b;
  std::array<float, 4> c;
};

template <bool kBfloat>
float Widen(uint16_t bits) {
  if (kBfloat) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t moved = (bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13;
  return (bits & 0x7C00) == 0x7C00 ? std::bit_cast<float>(moved | 0x7F800000)
                                   : std::bit_cast<float>(moved) * 0x1p112F;
}

// The manual leaves the order and the rounding of the sums open, and promises only f32's precision.
template <bool kBfloat>
void Mma(const std::array<void*, kWarpSize>& lanes) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = *static_cast<MmaOperands*>(lanes[lane]);
    const int group = lane >> 2, thread_in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][thread_in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = Widen<kBfloat>(own.a[i]);
    }
    for (int i = 0; i < 4; ++i) {
      b[thread_in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = Widen<kBfloat>(own.b[i]);
    }
  }
  Row product[16];
  for (int row = 0; row < 16; ++row) {
    Row sum{};
    for (int k = 0; k < 16; ++k) sum += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
    product[row] = sum;
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    auto& own = *static_cast<MmaOperands*>(lanes[lane]);
    const int group = lane >> 2, thread_in_group = lane % 4;
    for (int i = 0; i < 4; ++i) {
      own.c[i] += product[i < 2 ? group : group + 8][thread_in_group * 2 + (i & 1)];
    }
  }
}

struct GroupOperands {
  GroupProduct product;
  int warp;
  std::array<float*, 2> rows;
};

// Returns 8 adjacent elements of a matrix in shared memory. `line` counts along its strided axis,
// and `along` along the other.
template <bool kBfloat>
std::array<float, 8> ReadPiece(uint64_t descriptor, int line, int along) {
  const auto field = [&](int bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) << 4;
  };
  const std::byte* at = SwizzledAt(field(0) + line / 8 * field(32) + line % 8 * 128 +
                                   along / 64 * field(16) + along % 64 * 2);
  const bool valid = descriptor >> 46 == 1 << 16 && IsShared(at, 16);
  Expect(valid, "a descriptor is not of swizzled shared memory");
  std::array<uint16_t, 8> bits{};
  if (valid) std::memcpy(bits.data(), at, 16);
  std::array<float, 8> values;
  std::ranges::transform(bits, values.begin(), Widen<kBfloat>);
  return values;
}

// Each warp computes its own rows at once, so this shows no missing wait. ptxas reports those.
template <bool kBfloat>
void Wgmma(const std::array<void*, kWarpSize>& lanes) {
  const auto of = [&](int lane) -> GroupOperands& {
    return *static_cast<GroupOperands*>(lanes[lane]);
  };
  const GroupProduct& p = of(0).product;
  std::array<std::array<float, 8>, 2> a[16];
  for (int i = 0; i < kWarpSize; ++i) {
    Expect(of(i).product.a == p.a && of(i).product.b == p.b, "the lanes' descriptors differ");
    if (p.registers == nullptr) {
      a[i / 2][i % 2] = ReadPiece<kBfloat>(p.a, 16 * of(0).warp + i / 2, i % 2 * 8);
      continue;
    }
    const auto own = std::bit_cast<std::array<uint16_t, 8>>(*of(i).product.registers);
    for (int n = 0; n < 8; ++n) {
      a[i / 4 + n / 2 % 2 * 8][n / 4][i % 4 * 2 + n % 2] = Widen<kBfloat>(own[n]);
    }
  }
  for (int left = 0; left < p.columns; left += 8) {
    Row b[16];
    for (int i = 0; i < 16; ++i) {
      const auto piece = p.transposes_b ? ReadPiece<kBfloat>(p.b, i, left)
                                        : ReadPiece<kBfloat>(p.b, left + i / 2, i % 2 * 8);
      for (int n = 0; n < 8; ++n) {
        b[p.transposes_b ? i : i % 2 * 8 + n][p.transposes_b ? n : i / 2] = piece[n];
      }
    }
    for (int row = 0; row < 16; ++row) {
      Row sum{};
      for (int k = 0; k < 16; ++k) sum += a[row][k / 8][k % 8] * b[k];
      for (int n = 0; n < 8; ++n) {
        float& own = of(row % 8 * 4 + n / 2).rows[row / 8][left / 4 + n % 2];
        own = (p.adds ? own : 0) + sum[n];
      }
    }
  }
}

}  // namespace

void MultiplyAsGroup(const GroupProduct& product, bool bfloat, float* top, float* bottom) {
  Expect(blockDim.x == 4 * kWarpSize, "only a block of one warpgroup is emulated");
  GroupOperands operands{product, static_cast<int>(threadIdx.x / kWarpSize), {top, bottom}};
  ExecuteAsWarp(bfloat ? Wgmma<true> : Wgmma<false>, &operands);
}

std::array<uint32_t, 4> LoadMatrices(const void* row, bool transposed) {
  LoadOperands operands{row};
  ExecuteAsWarp(transposed ? Ldmatrix<true> : Ldmatrix<false>, &operands);
  return std::bit_cast<std::array<uint32_t, 4>>(operands.elements);
}

std::array<float, 4> MultiplyMatrices(const std::array<uint32_t, 4>& a,
                                      const std::array<uint32_t, 2>& b,
                                      const std::array<float, 4>& c, bool bfloat) {
  MmaOperands operands{std::bit_cast<std::array<uint16_t, 8>>(a),
                       std::bit_cast<std::array<uint16_t, 4>>(b), c};
  ExecuteAsWarp(bfloat ? Mma<true> : Mma<false>, &operands);
  return operands.c;
}

}  // namespace plait::emulator
