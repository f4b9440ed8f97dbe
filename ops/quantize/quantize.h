// Matrices of 8-bit or 4-bit integers, and the operators that read them.
#pragma once

#include <optional>
#include <string>

#include "plait/graph/ir/graph.h"

namespace plait {

// Stands for the [N, K] matrix whose elements are (value - zero point) * scale. Each row is cut
// into B blocks, which have a scale and a zero point each. A block is the whole row, 16 elements,
// or a multiple of 32.
//
// The values lie in tiles of 16 rows and 32 columns, in the order in which kernels read them, so no
// second copy is ever made. docs/quantisation.md gives that order.
template <class Part>
struct Quantized {
  Part values;       // u8 [N / 16, K / 32, bits, 16, 4], where bits is 8 or 4.
  Part scales;       // [N / 16, B, 16], of any float type.
  Part zero_points;  // u8, with the shape of the scales or a scalar.
  Shape shape;       // If the matrix was padded to whole tiles, this is its own [N, K].
};

// Rounds a float matrix [N, K] to 8 bits with one block for each row, or to 4 bits in blocks of 32.
absl::StatusOr<Quantized<Tensor>> QuantizeMatrix(const Tensor& matrix, int bits);

// Arranges u8 values [N, K] of any strides in tiles, and pads them. The scales are
// [N, ceil(K / block)], and the zero points have that shape or are a scalar.
absl::StatusOr<Quantized<Tensor>> PackQuantized(const Tensor& values, const Tensor& scales,
                                                const Tensor& zero_points, int bits, int64_t block);

// Declares the params NAME, NAME.scales and NAME.zero_points. A scalar zero point is a constant.
// The placement may shard axis 0, which has the rows, and axis 1, which has the columns.
Quantized<Var> QuantizedParam(Graph& graph, const std::string& name,
                              const Quantized<Tensor>& matrix, const Placement& placement = {});

struct QuantizedMatMulOptions {
  // Rounds x to int8 first, with a scale for each 32 elements of a row, which is faster on a CPU.
  // The blocks of the matrix must then have at least 32 elements.
  bool round_x = false;
};

// Multiplies x [..., K] by the transpose of w. The result is [..., N], in the dtype of x. Gradients
// pass straight through any rounding of x.
Var quantized_matmul(Arg x, const Quantized<Var>& w, QuantizedMatMulOptions options = {});

// The same, with x first rounded to u8 as ONNX's QuantizeLinear does. `x_scale` is an f32 scalar
// and `x_zero_point` a u8 scalar. w must have 8 bits, one block, and a K of at most 32,768.
Var quantized_matmul(Arg x, const Quantized<Var>& w, Arg x_scale, Arg x_zero_point);

struct DequantizeOptions {
  DType dtype = DType::kF32;
};

// Returns the matrix [N, K].
Var dequantize(const Quantized<Var>& w, DequantizeOptions options = {},
               SourceLocation where = std::source_location::current());
// Returns only the rows at `ids`, as `gather` would.
Var dequantize(const Quantized<Var>& w, Arg ids, DequantizeOptions options = {});

}  // namespace plait
