// Makes the parts of a quantised matrix, and declares them in a graph.
#include "plait/ops/quantize/pack.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "plait/ops/quantize/choose.h"
#include "plait/ops/quantize/kernels.h"
#include "plait/ops/source/source.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/gemm.h"
#include "plait/runtime/tensor/weight_memory.h"

namespace plait {
namespace internal {
namespace {

absl::StatusOr<Tensor> ZeroTensor(DType dtype, Shape shape) {
  ABSL_ASSIGN_OR_RETURN(Tensor zeros, AllocateWeights(dtype, std::move(shape)));
  std::memset(zeros.data(), 0, zeros.layout().bytes());
  return zeros;
}

// Returns [N, B] as [N / 16, blocks, 16], with zeros for the padding.
absl::StatusOr<Tensor> InBands(const Tensor& table, int64_t blocks) {
  const int64_t rows = table.shape()[0];
  ABSL_ASSIGN_OR_RETURN(Tensor bands,
                        ZeroTensor(table.dtype(), {CeilDiv(rows, kTileRows), blocks, kTileRows}));
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const Layout from = table.layout().Slice(0, row, std::min(kTileRows, rows - row));
    const Layout to{table.dtype(), from.shape, {1, kTileRows}, row * blocks};
    CopyElements(table.View(from), bands.View(to));
  }
  return bands;
}

absl::StatusOr<Tensor> InTiles(const Tensor& values, int bits, int64_t columns) {
  const Shape& shape = values.shape();
  const QuantizedMatrix w{.columns = columns, .bits = bits};
  ABSL_ASSIGN_OR_RETURN(Tensor tiles,
                        ZeroTensor(DType::kU8, {CeilDiv(shape[0], kTileRows), w.tiles(), bits,
                                                kTileRows, kWordBytes}));
  const int64_t step = values.strides()[1];
  const int halves = bits == 4 ? 1 : 0;
  int all_bits = 0;
  for (int64_t row = 0; row < shape[0]; ++row) {
    const uint8_t* from = values.data<uint8_t>() + row * values.strides()[0];
    uint8_t* to = tiles.data<uint8_t>() + w.WordOf(row);
    for (int64_t k = 0, end = shape[1]; k < end; ++k) {
      const int64_t quad = k / kWordBytes;
      all_bits |= from[k * step];
      to[(quad >> halves) * kLineBytes + k % kWordBytes] |= from[k * step] << (quad & halves) * 4;
    }
  }
  if (all_bits >> bits != 0) return BadInput("a value does not fit in ", bits, " bits");
  return tiles;
}

// Copies a band of a matrix's rows to a packed panel, which is left as it is past the last column.
void ReadBand(const Tensor& matrix, int64_t row, std::vector<float>& panel) {
  cpu::FloatMatrix whole = cpu::MatrixOf(matrix.layout());
  whole.first = matrix.data();
  const int64_t height = std::min(kTileRows, whole.rows - row);
  cpu::PackPanels(whole.Block(row, 0, height, whole.columns).Transposed(), panel.data());
}

}  // namespace

absl::StatusOr<Quantized<Tensor>> AllocateQuantized(const Shape& shape, int bits) {
  const int64_t bands = CeilDiv(shape[0], kTileRows);
  const int64_t tiles = CeilDiv(shape[1], kTileColumns);
  const Shape table = {bands, bits == 8 ? 1 : tiles, kTileRows};
  Quantized<Tensor> w{.shape = shape};
  ABSL_ASSIGN_OR_RETURN(w.values,
                        AllocateWeights(DType::kU8, {bands, tiles, bits, kTileRows, kWordBytes}));
  ABSL_ASSIGN_OR_RETURN(w.scales, AllocateWeights(bits == 8 ? DType::kF32 : DType::kBF16, table));
  ABSL_ASSIGN_OR_RETURN(w.zero_points, bits == 8 ? Tensor::Of<uint8_t>({}, {128})
                                                 : AllocateWeights(DType::kU8, table));
  return w;
}

bool AreEqualMatrices(const Tensor& a, const Tensor& b) {
  std::vector<float> of_a(a.shape()[1] * kTileRows);
  std::vector<float> of_b(of_a.size());
  for (int64_t row = 0; row < a.shape()[0]; row += kTileRows) {
    ReadBand(a, row, of_a);
    ReadBand(b, row, of_b);
    if (std::memcmp(of_a.data(), of_b.data(), of_a.size() * sizeof(float)) != 0) return false;
  }
  return true;
}

}  // namespace internal

absl::StatusOr<Quantized<Tensor>> QuantizeMatrix(const Tensor& matrix, int bits) {
  using internal::kTileRows;
  if (bits != 8 && bits != 4) return internal::BadInput("values must have 8 or 4 bits, not ", bits);
  if (!IsFloat(matrix.dtype()) || !IsGraphType(matrix.dtype()) || matrix.shape().size() != 2) {
    return internal::BadInput("the weights must be a matrix of f32, f16 or bf16, not ",
                              matrix.dtype(), " ", ToString(matrix.shape()));
  }
  ABSL_ASSIGN_OR_RETURN(Quantized<Tensor> w, internal::AllocateQuantized(matrix.shape(), bits));
  const int64_t tiles = w.values.shape()[1];
  std::vector<float> panel(tiles * internal::kTileColumns * kTileRows);
  for (int64_t band = 0; band < w.values.shape()[0]; ++band) {
    internal::ReadBand(matrix, band * kTileRows, panel);
    uint8_t* values = w.values.data<uint8_t>() + band * w.values.strides()[0];
    const int64_t block = band * w.scales.strides()[0];
    if (bits == 8) {
      internal::cpu::ChooseInt8(panel.data(), tiles, values, w.scales.data<float>() + block);
    } else {
      internal::cpu::ChooseInt4(panel.data(), tiles, values, w.scales.data<uint16_t>() + block,
                                w.zero_points.data<uint8_t>() + block);
    }
  }
  return w;
}

absl::StatusOr<Quantized<Tensor>> PackQuantized(const Tensor& values, const Tensor& scales,
                                                const Tensor& zero_points, int bits,
                                                int64_t block) {
  using internal::BadInput;
  using internal::kTileColumns;
  if (bits != 8 && bits != 4) return BadInput("values must have 8 or 4 bits, not ", bits);
  if (values.dtype() != DType::kU8 || values.shape().size() != 2) {
    return BadInput("the values must be a matrix of u8, not ", values.dtype(), " ",
                    ToString(values.shape()));
  }
  const Shape& shape = values.shape();
  const bool by_row = block >= shape[1];
  if (!by_row && block != kTileColumns / 2 && (block <= 0 || block % kTileColumns != 0)) {
    return BadInput("a block must be a whole row, 16 elements or a multiple of 32, not ", block);
  }
  const Shape table = {shape[0], by_row ? 1 : internal::CeilDiv(shape[1], block)};
  if (!IsFloat(scales.dtype()) || scales.shape() != table) {
    return BadInput("the scales must be floats of shape ", ToString(table), ", not ",
                    scales.dtype(), " ", ToString(scales.shape()));
  }
  const bool scalar = zero_points.shape().empty();
  if (zero_points.dtype() != DType::kU8 || (!scalar && zero_points.shape() != table)) {
    return BadInput("the zero points must be u8, of shape ", ToString(table), " or [], not ",
                    zero_points.dtype(), " ", ToString(zero_points.shape()));
  }
  const int64_t columns = internal::RoundUp(shape[1], std::max(by_row ? 0 : block, kTileColumns));
  const int64_t blocks = by_row ? 1 : columns / block;
  Quantized<Tensor> packed{.zero_points = zero_points, .shape = shape};
  ABSL_ASSIGN_OR_RETURN(packed.values, internal::InTiles(values, bits, columns));
  ABSL_ASSIGN_OR_RETURN(packed.scales, internal::InBands(scales, blocks));
  if (!scalar) {
    ABSL_ASSIGN_OR_RETURN(packed.zero_points, internal::InBands(zero_points, blocks));
  }
  return packed;
}

Quantized<Var> QuantizedParam(Graph& graph, const std::string& name,
                              const Quantized<Tensor>& matrix, const Placement& placement) {
  // A scale that covers a whole row goes to every position that has some of the row.
  Placement of_scales = placement;
  if (matrix.scales.shape().size() > 1 && matrix.scales.shape()[1] == 1) {
    std::erase_if(of_scales.axes, [](const auto& entry) {
      const Shard* shard = std::get_if<Shard>(&entry.second);
      return shard != nullptr && shard->axis == 1;
    });
  }
  const auto declare = [&](const char* suffix, const Tensor& part, const Placement& where) {
    if (part.shape().empty()) return constant(graph, part);
    return graph.Param(name + suffix, part.dtype(), part.shape(), {where, "", part});
  };
  return {declare("", matrix.values, placement), declare(".scales", matrix.scales, of_scales),
          declare(".zero_points", matrix.zero_points, of_scales), matrix.shape};
}

}  // namespace plait
