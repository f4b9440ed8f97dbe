#pragma once

#include <array>
#include <optional>
#include <span>

#include "plait/ops/gather/kernels.h"
#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// A tile has `bits` lines. A line has a word of 4 bytes for each row, and so holds 32 / bits
// columns. With 4 bits, the low halves of a word's bytes come before the high halves.
inline constexpr int64_t kTileRows = 16;
inline constexpr int64_t kTileColumns = 32;
inline constexpr int64_t kWordBytes = 4;
inline constexpr int64_t kLineBytes = kTileRows * kWordBytes;

// Returns the lowest bit of a word's value number `index`.
constexpr int ShiftInWord(int64_t index) {
  return static_cast<int>(index % kWordBytes * 8 + index / kWordBytes * 4);
}

// The products of this many pairs of bytes, less their zero points, have a sum that fits an i32.
inline constexpr int64_t kLongestIntegerSum = 1 << 15;

// A kernel gets a quantised matrix as three dense operands: values [N, K * bits / 8], scales [N, B]
// and zero points [N, B] or []. Only cuts between bands of kTileRows rows follow those shapes. Each
// offset is a multiple of kTileRows.
struct QuantizedMatrix {
  static QuantizedMatrix Of(std::span<const Layout> parts, int bits) {
    return {.rows = parts[0].shape[0],
            .columns = parts[0].shape[1] * 8 / bits,
            .blocks = parts[1].shape[1],
            .bits = bits,
            .scale_type = parts[1].dtype,
            .one_zero_point = parts[2].rank() == 0};
  }

  // Returns the matrix whose parts are the inputs of `launch` from `first` on.
  template <class Launch>
  QuantizedMatrix At(const Launch& launch, int first) const {
    QuantizedMatrix bound = *this;
    bound.values = launch.template input<uint8_t>(first);
    bound.scales = launch.input(first + 1);
    bound.zero_points = launch.template input<uint8_t>(first + 2);
    return bound;
  }

  constexpr int64_t tiles() const { return columns / kTileColumns; }
  constexpr int64_t band_bytes() const { return tiles() * bits * kLineBytes; }
  // Returns the offset of the first word of a row.
  constexpr int64_t WordOf(int64_t row) const {
    return row / kTileRows * band_bytes() + row % kTileRows * kWordBytes;
  }
  // Returns the index of the first scale of a row. The others follow kTileRows apart.
  constexpr int64_t ScaleOf(int64_t row) const {
    return row / kTileRows * blocks * kTileRows + row % kTileRows;
  }

  int64_t rows, columns, blocks;
  int bits;
  DType scale_type;
  bool one_zero_point;
  const uint8_t* values = nullptr;
  const std::byte* scales = nullptr;
  const uint8_t* zero_points = nullptr;
};

enum class Rounding : uint8_t {
  kNone,
  // Each run of kTileColumns elements is scaled so that its largest magnitude is 127. A magnitude
  // below kLeastMagnitude counts as that, which keeps the factor finite.
  kByBlock,
  kGiven,  // The scale and the zero point of x are inputs.
};

inline constexpr float kLeastMagnitude = 0x1p-119F;

// x [M, K], the matrix, and maybe x's scale and zero point -> [M, N]. K is not 0. The rows of x and
// of the result are dense, and on a CPU they are f32.
struct QuantizedMatMulKernel {
  int bits;
  Rounding rounding;
  // On a CPU, up to two more inputs of the result's shape are added to it in turn.
  int addends = 0;

  std::string_view name() const {
    return std::array{"quantized_matmul", "quantized_matmul+add",
                      "quantized_matmul+add+add"}[addends];
  }
  static bool Join(const KernelPair& pair, Instruction& joined);
  int64_t ScratchBytes(const Signature& signature) const;
  std::optional<Tiling> TilingFor(const Signature& signature) const;
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// The matrix -> [N, K], or the matrix and ids [M] -> [M, K], where the rows of other pieces are
// zeros. The result is dense, and on a CPU it is f32.
struct DequantizeKernel {
  int bits;
  TablePiece piece;

  static std::string_view name() { return "dequantize"; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
