#include "plait/ops/onnx/packed.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include <absl/functional/function_ref.h>

namespace plait::internal::onnx {
namespace {

// A tensor that the model holds. One with no name stands for an input that is left out.
struct StoredInput {
  std::string name;
  Tensor tensor;
};

struct StoredMatrix {
  StoredInput values;
  StoredInput scales;
  StoredInput zero_points;
};

// Returns nothing if the input is computed, or if a run may feed it.
std::optional<StoredInput> StoredAt(const NodeContext& n, int input) {
  if (!n.has(input)) return StoredInput();
  const Scope& scope = n.scope;
  std::string name = n.node.inputs[input];
  for (auto maker = scope.makers.find(name); maker != scope.makers.end();
       maker = scope.makers.find(name)) {
    if (maker->second->op != "Identity" && maker->second->op != "Reshape") break;
    name = maker->second->inputs[0];
  }
  const std::optional<Tensor>& tensor = scope.Find(name).tensor();
  const std::optional<Shape> shape = NumbersOf(n[input].shape());
  if (!tensor || !shape || std::ranges::count(n.graph.optional_inputs(), name) > 0) {
    return std::nullopt;
  }
  return StoredInput{name, tensor->View(Layout::Dense(tensor->dtype(), *shape))};
}

std::optional<StoredMatrix> StoredMatrixOf(const std::optional<StoredInput>& values,
                                           const std::optional<StoredInput>& scales,
                                           const std::optional<StoredInput>& zero_points) {
  if (!values || !scales || !zero_points || values->tensor.size() == 0) return std::nullopt;
  return StoredMatrix{*values, *scales, *zero_points};
}

Tensor ByteScalar(int value) {
  return Must(Tensor::Of<uint8_t>({}, {static_cast<uint8_t>(value)}));
}

// Plait's integers are unsigned. Shifting values and zero points alike keeps their differences.
Tensor Unsigned(const Tensor& dense, int bits) {
  if (dense.dtype() == DType::kU8) return dense;
  Tensor shifted = Must(Tensor::Allocate(DType::kU8, dense.shape()));
  std::ranges::transform(std::span(dense.data<int8_t>(), dense.size()), shifted.data<uint8_t>(),
                         [&](int8_t value) { return value + (1 << (bits - 1)); });
  return shifted;
}

// Kernels are faster if there is only one zero point.
Tensor ScalarIfUniform(const Tensor& zero_points) {
  const std::vector<uint8_t> all = Must(zero_points.Values<uint8_t>());
  return std::ranges::count(all, all[0]) == std::ssize(all) ? ByteScalar(all[0]) : zero_points;
}

// Declares a matrix as params, unless another node has. `form` tells apart readings of it.
Quantized<Var> Declared(Scope& scope, const StoredMatrix& stored, const std::string& form,
                        absl::FunctionRef<absl::StatusOr<Quantized<Tensor>>()> pack) {
  const auto& [values, scales, zero_points] = stored;
  const std::string key =
      absl::StrCat(values.name, "\n", scales.name, "\n", zero_points.name, "\n", form);
  if (const auto found = scope.matrices.find(key); found != scope.matrices.end()) {
    return found->second;
  }
  const int earlier = scope.packings[values.name]++;
  ++scope.packings[scales.name];
  if (!zero_points.name.empty()) ++scope.packings[zero_points.name];
  const std::string name =
      absl::StrCat(values.name, ".packed", earlier > 0 ? absl::StrCat(earlier) : "");
  return scope.matrices[key] = QuantizedParam(scope.graph, name, Must(pack()));
}

// How ONNX's own operators store a matrix. Its rows run along `row_axis`.
struct LinearForm {
  int row_axis;
  int bits = 8;
  int64_t block = 0;  // It is 0 if there is a scale for each row, or only one.
};

std::optional<Quantized<Var>> PackLinear(Scope& scope, const StoredMatrix& stored,
                                         LinearForm form) {
  const Tensor& values = stored.values.tensor;
  if (values.shape().size() != 2 ||
      (values.dtype() != DType::kU8 && values.dtype() != DType::kI8)) {
    return std::nullopt;
  }
  const int64_t rows = values.shape()[form.row_axis];
  const int64_t columns = values.shape()[1 - form.row_axis];
  const int64_t block = form.block == 0 ? columns : form.block;
  const bool has_zero_points = !stored.zero_points.name.empty();
  const auto fits = [&](const Tensor& x) {
    return x.shape().empty() || x.shape() == Shape{1} || x.shape() == Shape{rows} ||
           (form.block > 0 && x.shape().size() == 2);
  };
  if ((block != 16 && block % 32 != 0 && block < columns) || !fits(stored.scales.tensor) ||
      (has_zero_points && !fits(stored.zero_points.tensor))) {
    return std::nullopt;
  }
  const auto by_row = [&](const Tensor& x) {
    if (x.shape().size() == 2) return form.row_axis == 0 ? x : x.View(x.layout().Transposed());
    return x.View(
        Layout::Dense(x.dtype(), {x.size(), 1}).Broadcast({rows, CeilDiv(columns, block)}));
  };
  return Declared(
      scope, stored, absl::StrCat(ToString(values.shape()), form.row_axis, " ", block), [&] {
        const Tensor zero_points =
            has_zero_points
                ? ScalarIfUniform(by_row(Unsigned(stored.zero_points.tensor, form.bits)))
                : ByteScalar(values.dtype() == DType::kI8 ? 1 << (form.bits - 1) : 0);
        return PackQuantized(by_row(Unsigned(values, form.bits)), by_row(stored.scales.tensor),
                             zero_points, form.bits, block);
      });
}

// Returns the matrix whose DequantizeLinear is this input, perhaps by way of a Transpose.
std::optional<Quantized<Var>> DequantizedMatrix(const NodeContext& n, int input, int row_axis) {
  std::optional<NodeContext> transpose = n.Maker(input, "Transpose");
  if (transpose && transpose->Find<Shape>("perm") != Shape{0, 1}) row_axis = 1 - row_axis;
  std::optional<NodeContext> maker =
      (transpose ? *transpose : n).Maker(transpose ? 0 : input, "DequantizeLinear");
  if (!maker || n[input].rank() != 2) return std::nullopt;
  const std::optional<StoredMatrix> stored =
      StoredMatrixOf(StoredAt(*maker, 0), StoredAt(*maker, 1), StoredAt(*maker, 2));
  if (!stored) return std::nullopt;
  const Value& values = (*maker)[0];
  const int64_t block = maker->Int("block_size", 0);
  const bool single = stored->scales.tensor.size() == 1 &&
                      (!maker->has(2) || stored->zero_points.tensor.size() == 1);
  // The scales must be one for each row, or for each block of a row.
  if (!single && (values.Axis(maker->Int("axis", 1)) == row_axis) != (block == 0)) {
    return std::nullopt;
  }
  return PackLinear(n.scope, *stored, {row_axis, values.four_bits() ? 4 : 8, single ? 0 : block});
}

bool TakesBytes(const Quantized<Var>& w) {
  constexpr int64_t kLongestRow = 1 << 15;
  const std::vector<Dim> tiles = w.values.shape();
  return tiles[2] == 8 && w.scales.shape()[1] == 1 && tiles[1].size * 32 <= kLongestRow;
}

Value IntegerProduct(const Value& x, const Value& scale, const Value& zero_point,
                     const Quantized<Var>& w) {
  return Value::Built({x, Reshaped(scale, {}), Reshaped(zero_point, {})},
                      [&](const auto& in) { return quantized_matmul(in[0], w, in[1], in[2]); });
}

// If x is the DequantizeLinear of bytes with one scale, rounding it again gives the same bytes, and
// the product can sum integers.
std::optional<Value> StaticProduct(const NodeContext& n, const Quantized<Var>& w) {
  const std::optional<NodeContext> maker = n.Maker(0, "DequantizeLinear");
  if (!maker || !TakesBytes(w) || n[0].dtype() != DType::kF32) return std::nullopt;
  const NodeContext& dequantize = *maker;
  const Value& bytes = dequantize[0];
  const auto is_single = [&](int input) {
    return !dequantize.has(input) || ElementCount(dequantize[input].shape()) == 1;
  };
  if (SizeOf(bytes.dtype()) != 1 || bytes.four_bits() || dequantize[1].dtype() != DType::kF32 ||
      !is_single(1) || !is_single(2)) {
    return std::nullopt;
  }
  const Value shift = Integer(n.graph, bytes.dtype() == DType::kI8 ? 128 : 0);
  const Value zero_point = dequantize.has(2) ? CastTo(DType::kI64, dequantize[2]) + shift : shift;
  // The product's own rounding replaces a QuantizeLinear that has the same scale and zero point.
  const std::optional<NodeContext> quantize = dequantize.Maker(0, "QuantizeLinear");
  const bool replaces = quantize && (*quantize)[0].dtype() == DType::kF32 &&
                        !quantize->node.attributes.contains("precision") &&
                        std::ranges::equal(std::span(quantize->node.inputs).subspan(1),
                                           std::span(dequantize.node.inputs).subspan(1));
  return IntegerProduct(replaces ? (*quantize)[0] : n[0], dequantize[1],
                        CastTo(DType::kU8, zero_point), w);
}

// Input `sums` of the Mul is the cast product, and the other is the product of the two scales.
std::optional<Value> DynamicProduct(const NodeContext& n, int sums) {
  const std::optional<NodeContext> cast = n.Maker(sums, "Cast");
  const std::optional<NodeContext> product = cast ? cast->Maker(0, "MatMulInteger") : std::nullopt;
  if (!product) return std::nullopt;
  const std::optional<NodeContext> quantize = product->Maker(0, "DynamicQuantizeLinear");
  const std::optional<NodeContext> scales = n.Maker(1 - sums, "Mul");
  if (!quantize || !scales || !product->has(2) || n[sums].dtype() != DType::kF32) {
    return std::nullopt;
  }
  const std::vector<std::string>& made = quantize->node.outputs;
  if (made.size() != 3 || product->node.inputs[0] != made[0] ||
      product->node.inputs[2] != made[2]) {
    return std::nullopt;
  }
  const int x_scale = scales->node.inputs[0] == made[1] ? 0 : 1;
  const std::optional<StoredMatrix> stored =
      StoredMatrixOf(StoredAt(*product, 1), StoredAt(*scales, 1 - x_scale), StoredAt(*product, 3));
  if (scales->node.inputs[x_scale] != made[1] || !stored || (*product)[1].four_bits() ||
      (product->has(3) && (*product)[3].dtype() != (*product)[1].dtype())) {
    return std::nullopt;
  }
  const std::optional<Quantized<Var>> w = PackLinear(n.scope, *stored, {.row_axis = 1});
  if (!w || !TakesBytes(*w)) return std::nullopt;
  return IntegerProduct((*quantize)[0], (*scales)[x_scale], (*product)[2], *w);
}

// How ONNX Runtime's operators store a matrix: each row is a run of bytes, and so are its zero
// points unless they are floats.
struct BlockForm {
  int64_t rows;
  int64_t columns;
  int bits;
  int64_t block;
};

Quantized<Var> PackBlocks(Scope& scope, const StoredMatrix& stored, const BlockForm& form,
                          int64_t row_bytes) {
  const auto& [rows, columns, bits, block] = form;
  const int64_t blocks = CeilDiv(columns, block);
  const auto as_rows = [&](std::string_view role, const Tensor& x, int64_t length, bool floats) {
    if (floats ? !IsFloat(x.dtype()) : x.dtype() != DType::kU8) {
      Refuse("the ", role, " cannot be ", x.dtype());
    }
    if (x.size() % form.rows != 0 || x.size() / form.rows != length) {
      Refuse("the ", role, " have shape ", ToString(x.shape()), " but need ", form.rows,
             " rows of ", length);
    }
    return x.View(Layout::Dense(x.dtype(), {form.rows, length}));
  };
  const auto zero_points = [&] {
    const Tensor& given = stored.zero_points.tensor;
    if (stored.zero_points.name.empty()) return ByteScalar(1 << (form.bits - 1));
    if (!IsFloat(given.dtype())) {
      return FieldsOf(as_rows("zero points", given, CeilDiv(blocks * form.bits, 8), false),
                      form.bits, blocks);
    }
    const absl::StatusOr<Tensor> whole = as_rows("zero points", given, blocks, true).To(DType::kU8);
    if (!whole.ok()) {
      Refuse("zero points that are not whole numbers from 0 to 255 are not supported");
    }
    return *whole;
  };
  return Declared(scope, stored, absl::StrCat(rows, " ", columns, " ", bits, " ", block), [&] {
    const Tensor values = as_rows("weights", stored.values.tensor, row_bytes, false);
    const Tensor scales = as_rows("scales", stored.scales.tensor, blocks, true);
    return PackQuantized(FieldsOf(values, form.bits, form.columns), scales,
                         ScalarIfUniform(zero_points()), std::max(form.bits, 4), form.block);
  });
}

// Both of ONNX Runtime's operators have their scales and zero points at inputs 2 and 3.
StoredMatrix RequiredMatrix(const NodeContext& n, int values) {
  const std::optional<StoredMatrix> stored =
      StoredMatrixOf(StoredAt(n, values), StoredAt(n, 2), StoredAt(n, 3));
  if (!stored || !n.has(2)) {
    Refuse(
        "its weights, scales and zero points must be initializers that are neither empty nor "
        "inputs");
  }
  return *stored;
}

int BitsOf(const NodeContext& n) { return static_cast<int>(n.Int("bits", 4)); }

int64_t BlockOf(const NodeContext& n, std::optional<int64_t> fallback) {
  const int64_t block = n.Int("block_size", fallback);
  if (block < 16 || block > 1 << 30 || !std::has_single_bit(static_cast<uint64_t>(block))) {
    Refuse("block_size is ", block, " but must be a power of 2 from 16 on");
  }
  return block;
}

Value RowsAt(const Value& ids, const Quantized<Var>& w, DType dtype) {
  return Value::Built({ids}, [&](const auto& in) { return dequantize(w, in[0], {dtype}); });
}

}  // namespace

std::optional<Value> PackedProduct(const NodeContext& n, bool transpose_b) {
  const std::optional<Quantized<Var>> w = DequantizedMatrix(n, 1, transpose_b ? 0 : 1);
  if (!w) return std::nullopt;
  if (std::optional<Value> integers = StaticProduct(n, *w)) return integers;
  return Value::Computed({n[0]}, [&](const auto& in) { return quantized_matmul(in[0], *w); });
}

std::optional<Value> PackedRows(const NodeContext& n) {
  const std::optional<Quantized<Var>> w = DequantizedMatrix(n, 0, 0);
  return w ? std::optional(RowsAt(n[1], *w, n[0].dtype())) : std::nullopt;
}

std::optional<Value> ScaledIntegerProduct(const NodeContext& n) {
  if (std::optional<Value> product = DynamicProduct(n, 0)) return product;
  return DynamicProduct(n, 1);
}

Value MatMulNBits(const NodeContext& n) {
  const BlockForm form{n.Int("N"), n.Int("K"), BitsOf(n), BlockOf(n, std::nullopt)};
  if (form.rows < 1 || form.columns < 1) Refuse("N and K must be positive");
  Must(CheckShape({form.rows, form.columns}));
  const int64_t row_bytes = RoundUp(form.columns, form.block) / 8 * form.bits;
  const Quantized<Var> w = PackBlocks(n.scope, RequiredMatrix(n, 1), form, row_bytes);
  DimExprs shape = n[0].shape();
  shape[n[0].Axis(-1)] = form.columns;
  // Level 4 allows int8 activations. The others ask for no more than f32 gives.
  const QuantizedMatMulOptions options{.round_x =
                                           n.Int("accuracy_level", 0) == 4 && form.block > 16};
  const Value y = Value::Computed({Required("A", n[0], shape)}, [&](const auto& in) {
    return quantized_matmul(in[0], w, options);
  });
  return n.has(5) ? y + Required("the bias", n[5], {form.rows}) : y;
}

Value GatherBlockQuantized(const NodeContext& n) {
  const Value& table = n[0];
  if (table.rank() != 2 || table.Axis(n.Int("gather_axis", 0)) != 0 ||
      table.Axis(n.Int("quantize_axis", 1)) != 1) {
    Refuse("only rows of a matrix that is quantised along its rows are supported");
  }
  const StoredMatrix stored = RequiredMatrix(n, 0);
  const int bits = BitsOf(n);
  const int64_t block = BlockOf(n, 128);
  const Shape& shape = stored.values.tensor.shape();
  if (!table.four_bits()) {
    const BlockForm form{shape[0], shape[1] * (8 / bits), bits, block};
    return RowsAt(n[1], PackBlocks(n.scope, stored, form, shape[1]), n[2].dtype());
  }
  const DimExprs blocks = {shape[0], CeilDiv(shape[1], block)};
  if (n[2].shape() != blocks ||
      (n.has(3) &&
       (n[3].shape() != blocks || n[3].dtype() != table.dtype() || !n[3].four_bits()))) {
    Refuse("its scales need shape ", ToString(blocks),
           ", and its zero points that shape and the data's type");
  }
  // NOLINTNEXTLINE(*-optional-access)
  return RowsAt(n[1], PackLinear(n.scope, stored, {0, 4, block}).value(), n[2].dtype());
}

}  // namespace plait::internal::onnx
