// Brings any product into the form that cuBLASLt takes, or else gives it to Plait's own kernel.
#include "plait/runtime/cuda/gemm.h"

#include <array>
#include <utility>

#include "plait/runtime/cuda/convert.h"
#include "plait/runtime/cuda/cublas.h"

namespace plait::internal::cuda {
namespace {

std::vector<Layout> BatchesOf(std::vector<Layout> matrices) {
  for (Layout& layout : matrices) layout = layout.Leading(layout.rank() - 2);
  return MergeAxes(matrices);
}

// A call steps through one batch axis, so the others take a call for each of their indices.
int64_t CallsFor(std::vector<Layout> matrices) {
  const Layout batches = BatchesOf(std::move(matrices))[0];
  return batches.size() / batches.shape.back();
}

// Holds an input of the product, either in place or packed into the scratch.
class Factor {
 public:
  Factor(const Layout& given, DType dtype, bool merge_batches, int64_t& scratch_end)
      : layout_(given) {
    const bool unfold = merge_batches && CallsFor({given}) > 1;
    if (given.dtype == dtype && !unfold && MatrixStorage::Of(given)) return;
    const Layout distinct = unfold ? given : given.WithoutRepeats(given.rank() - 2);
    const Layout packed = Layout::Dense(dtype, distinct.shape);
    pack_ = Converting(distinct, packed);
    layout_ = packed.Broadcast(given.shape);
    scratch_offset_ =
        std::exchange(scratch_end, scratch_end + RoundUp(packed.bytes(), kGpuAlignment));
  }

  const Layout& layout() const { return layout_; }

  const std::byte* Ready(const Stream& stream, const std::byte* given) const {
    if (!pack_) return given;
    pack_(stream, given, stream.scratch(scratch_offset_));
    return stream.scratch(scratch_offset_);
  }

 private:
  Layout layout_;
  Conversion pack_;
  int64_t scratch_offset_ = 0;
};

// Returns the offset, in bytes, of the matrix with this index.
int64_t OffsetOf(const Layout& batches, int64_t index) {
  int64_t offset = 0;
  for (int axis = batches.rank() - 1; axis >= 0; index /= batches.shape[axis--]) {
    offset += index % batches.shape[axis] * batches.strides[axis];
  }
  return offset * SizeOf(batches.dtype);
}

// NVIDIA recommends the larger size from sm_90 on. It does not help a small product.
int64_t WorkspaceFor(const Product& product) {
  const bool small = product.c.size() < (1 << 24) / product.a.shape.back();
  return small ? 1 << 20 : 32 << 20;
}

// Multiplies the batches in as few calls as cuBLASLt allows, or is null if it has no algorithm.
// Some of its kernels give each matrix a row of their grid, so a call has fewer than 65,536.
Gemm CublasGemm(const Product& product, Setup& setup, int64_t workspace) {
  constexpr int64_t kMostMatrices = 65535;
  const std::vector<Layout> batches = BatchesOf({product.a, product.b, product.c});
  const int64_t matrices = batches[0].shape.back();
  const int64_t share = CeilDiv(matrices, CeilDiv(matrices, kMostMatrices));
  std::array<Gemm, 2> multiply;  // These are for a share, and the rest.
  for (int i = 0; const int64_t count : {share, matrices % share}) {
    if (count == 0) break;
    const absl::StatusOr<Gemm> made =
        PrepareCublasCall(product, batches, count, workspace, WorkspaceFor(product), setup.gpu);
    setup.status->Update(made.status());
    multiply[i] = made.value_or(Gemm());
    if (!multiply[i++]) return nullptr;
  }
  return [=, runs = batches[0].size() / matrices](const Stream& stream,
                                                  const ProductOperands& all) {
    for (int64_t run = 0; run < runs; ++run) {
      for (int64_t first = 0; first < matrices; first += share) {
        const auto offset = [&](int k) { return OffsetOf(batches[k], run * matrices + first); };
        multiply[matrices - first < share ? 1 : 0](
            stream, {all.a + offset(0), all.b + offset(1), all.c + offset(2),
                     product.has_addend ? all.addend + offset(2) : nullptr, all.bias, all.scales});
      }
    }
  };
}

}  // namespace

Gemm PrepareGemm(const Product& product, Setup& setup, int64_t first_scratch_byte) {
  constexpr int64_t kMostCalls = 8;
  const Layout& c = product.c;
  const bool empty = product.a.size() == 0 || c.size() == 0;
  const int64_t calls = empty ? 0 : CallsFor({product.a, product.b, c});
  const bool one_type = product.a.dtype == product.b.dtype;
  if (empty || !IsFloat(c.dtype) ||
      (one_type && (setup.reproducible || (calls > 1 && product.small())))) {
    return TiledGemm(product);
  }

  const DType dtype = one_type ? product.a.dtype : DType::kF32;
  const bool merge = calls > kMostCalls && CallsFor({c}) == 1;
  int64_t workspace = first_scratch_byte;
  const Factor a(product.a, dtype, merge, workspace);
  const Factor b(product.b, dtype, merge, workspace);
  const Factor bias(Layout::Dense(product.bias.value_or(c.dtype), {1, c.shape.back()}), c.dtype,
                    false, workspace);
  setup.NeedScratch(workspace + WorkspaceFor(product));
  if (setup.status == nullptr) return nullptr;

  Product packed = product;
  packed.a = a.layout();
  packed.b = b.layout();
  if (packed.bias) packed.bias = c.dtype;
  Gemm multiply = setup.reproducible ? Gemm() : CublasGemm(packed, setup, workspace);
  if (!multiply) multiply = TiledGemm(packed);
  return [a, b, bias, multiply](const Stream& stream, ProductOperands operands) {
    operands.a = a.Ready(stream, operands.a);
    operands.b = b.Ready(stream, operands.b);
    operands.bias = bias.Ready(stream, operands.bias);
    multiply(stream, operands);
  };
}

}  // namespace plait::internal::cuda
