#include "plait/runtime/cuda/cublas.h"

#include <cublasLt.h>

#include <array>
#include <map>
#include <mutex>
#include <numeric>

#include "plait/runtime/base/library.h"
#include "plait/runtime/base/status.h"

namespace plait::internal::cuda {
namespace {

#define PLAIT_QUOTED(text) #text
#define PLAIT_CUBLAS_SONAME(major) "libcublasLt.so." PLAIT_QUOTED(major)

struct CublasLibrary {
  Library library{PLAIT_CUBLAS_SONAME(CUBLAS_VER_MAJOR), "cublasLtCreate"};
  PLAIT_LIBRARY_FUNCTION(cublasLtCreate);
  PLAIT_LIBRARY_FUNCTION(cublasLtGetStatusString);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmul);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulDescCreate);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulDescDestroy);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulDescSetAttribute);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulPreferenceCreate);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulPreferenceDestroy);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatrixLayoutCreate);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatrixLayoutDestroy);
  PLAIT_LIBRARY_FUNCTION(cublasLtMatrixLayoutSetAttribute);
};

const CublasLibrary& Lt() {
  static const CublasLibrary& library = *new CublasLibrary;
  return library;
}

absl::Status CheckLt(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return {status == CUBLAS_STATUS_ALLOC_FAILED ? absl::StatusCode::kResourceExhausted
                                               : absl::StatusCode::kUnavailable,
          absl::StrCat("cuBLASLt cannot multiply: ", Lt().cublasLtGetStatusString(status))};
}

// Threads may share a handle. Destroying one would wait for the GPU, so none is destroyed.
absl::StatusOr<cublasLtHandle_t> HandleOf(int gpu) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, cublasLtHandle_t>;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t handle = handles[gpu];
  if (handle == nullptr) ABSL_RETURN_IF_ERROR(CheckLt(Lt().cublasLtCreate(&handle)));
  return handles[gpu] = handle;
}

template <class Setter, class Object, class Attribute, class Value>
absl::Status SetLt(Setter setter, Object object, Attribute attribute, Value value) {
  return CheckLt(setter(object, attribute, static_cast<const void*>(&value), sizeof(value)));
}

cudaDataType_t CudaTypeOf(DType dtype) {
  return dtype == DType::kF32 ? CUDA_R_32F : dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

// Returns the alignment, in bytes, that every line of every matrix has.
uint32_t AlignmentOf(const MatrixStorage& storage, const Layout& batches) {
  int64_t elements = std::gcd(batches.offset, storage.spacing);
  for (int axis = 0; axis < batches.rank(); ++axis) {
    if (batches.shape[axis] > 1) elements = std::gcd(elements, batches.strides[axis]);
  }
  return std::gcd(elements * SizeOf(batches.dtype), kGpuAlignment);
}

// cuBLAS takes a line for a column, so it sees each matrix transposed and computes c' = b' a'.
struct CublasCall {
  ~CublasCall() {
    if (preference != nullptr) Lt().cublasLtMatmulPreferenceDestroy(preference);
    if (operation != nullptr) Lt().cublasLtMatmulDescDestroy(operation);
    for (cublasLtMatrixLayout_t layout : {first, second, result}) {
      if (layout != nullptr) Lt().cublasLtMatrixLayoutDestroy(layout);
    }
  }

  // Describes the matrices in `layout`, and returns whether cuBLAS must transpose them.
  absl::StatusOr<cublasOperation_t> Describe(
      const Layout& matrices, const Layout& batches, cublasLtMatrixLayout_t& layout,
      std::initializer_list<cublasLtMatmulPreferenceAttributes_t> alignments) const {
    const std::optional<MatrixStorage> storage = MatrixStorage::Of(matrices);
    if (!storage) return absl::InternalError("a matrix was not packed for cuBLASLt");
    ABSL_RETURN_IF_ERROR(CheckLt(Lt().cublasLtMatrixLayoutCreate(
        &layout, CudaTypeOf(matrices.dtype), storage->length, storage->lines, storage->spacing)));
    if (count > 1) {
      const auto set = Lt().cublasLtMatrixLayoutSetAttribute;
      ABSL_RETURN_IF_ERROR(SetLt(set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count));
      ABSL_RETURN_IF_ERROR(
          SetLt(set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batches.strides.back()));
    }
    for (const auto attribute : alignments) {
      ABSL_RETURN_IF_ERROR(Prefer(attribute, AlignmentOf(*storage, batches)));
    }
    return storage->by_columns ? CUBLAS_OP_T : CUBLAS_OP_N;
  }

  template <class Value>
  absl::Status Prefer(cublasLtMatmulPreferenceAttributes_t attribute, Value value) const {
    return SetLt(Lt().cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  }

  template <class Value>
  absl::Status Configure(cublasLtMatmulDescAttributes_t attribute, Value value) const {
    return SetLt(Lt().cublasLtMatmulDescSetAttribute, operation, attribute, value);
  }

  void Run(const Stream& stream, const ProductOperands& operands, std::byte* workspace) {
    const auto& [a, b, c, addend, bias, given_scales, start] = operands;
    const std::array<float, 2> plain_scales = {1, addend == nullptr ? 0.0F : 1};
    const float* scales = given_scales == nullptr ? plain_scales.data() : given_scales;
    cudaStream_t queue = stream.Next();
    if (queue == nullptr) return;
    std::unique_lock lock(bias_mutex, std::defer_lock);
    if (bias != nullptr) {
      lock.lock();
      const absl::Status status = Configure(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
      if (!status.ok()) return stream.Fail(status);
    }
    const cublasStatus_t status = Lt().cublasLtMatmul(
        handle, operation, scales, b, first, a, second, scales + 1, addend == nullptr ? c : addend,
        result, c, result, &choice.algo, workspace, choice.workspaceSize, queue);
    if (status != CUBLAS_STATUS_SUCCESS) stream.Fail(CheckLt(status));
  }

  int32_t count = 1;
  std::mutex bias_mutex;  // The operation holds the bias's address, which each run has to set.
  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatrixLayout_t first = nullptr;
  cublasLtMatrixLayout_t second = nullptr;
  cublasLtMatrixLayout_t result = nullptr;
  cublasLtMatmulHeuristicResult_t choice{};
};

}  // namespace

std::optional<MatrixStorage> MatrixStorage::Of(const Layout& matrices) {
  for (const bool by_columns : {false, true}) {
    const Layout view = by_columns ? matrices.Transposed() : matrices;
    const int64_t lines = view.shape.end()[-2];
    const int64_t length = view.shape.back();
    const int64_t spacing = lines == 1 ? length : view.strides.end()[-2];
    if (view.IsDense(view.rank() - 1) && spacing >= length) {
      return MatrixStorage{by_columns, lines, length, spacing};
    }
  }
  return std::nullopt;
}

absl::StatusOr<Gemm> PrepareCublasCall(const Product& product, std::span<const Layout> batches,
                                       int64_t matrices, int64_t workspace, int64_t workspace_bytes,
                                       const Gpu& gpu) {
  ABSL_RETURN_IF_ERROR(Lt().library.status());
  const auto owner = std::make_shared<CublasCall>();
  CublasCall& d = *owner;
  d.count = static_cast<int32_t>(matrices);
  ABSL_ASSIGN_OR_RETURN(d.handle, HandleOf(gpu.ordinal));

  ABSL_RETURN_IF_ERROR(CheckLt(Lt().cublasLtMatmulPreferenceCreate(&d.preference)));
  ABSL_RETURN_IF_ERROR(
      d.Prefer<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
  // The other schemes add the parts of a split product in the type of the result.
  ABSL_RETURN_IF_ERROR(d.Prefer<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                          CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));

  ABSL_ASSIGN_OR_RETURN(
      const int32_t first,
      d.Describe(product.b, batches[1], d.first, {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES}));
  ABSL_ASSIGN_OR_RETURN(
      const int32_t second,
      d.Describe(product.a, batches[0], d.second, {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES}));
  ABSL_ASSIGN_OR_RETURN(const int32_t result,
                        d.Describe(product.c, batches[2], d.result,
                                   {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                                    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}));
  if (result != CUBLAS_OP_N) return absl::InternalError("a product's rows are not dense");

  const bool tf32 = gpu.options.tf32 && product.a.dtype == DType::kF32;
  ABSL_RETURN_IF_ERROR(CheckLt(Lt().cublasLtMatmulDescCreate(
      &d.operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  ABSL_RETURN_IF_ERROR(d.Configure(CUBLASLT_MATMUL_DESC_TRANSA, first));
  ABSL_RETURN_IF_ERROR(d.Configure(CUBLASLT_MATMUL_DESC_TRANSB, second));
  if (product.has_scales) {
    ABSL_RETURN_IF_ERROR(
        d.Configure<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE));
  }
  if (product.bias) {
    ABSL_RETURN_IF_ERROR(
        d.Configure<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    // The heuristic may look at the address, but only for its alignment.
    ABSL_RETURN_IF_ERROR(d.Configure<uintptr_t>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, kGpuAlignment));
  }

  // This takes the first suggestion, since a choice by timing would not be reproducible.
  int found = 0;
  const cublasStatus_t status =
      Lt().cublasLtMatmulAlgoGetHeuristic(d.handle, d.operation, d.first, d.second, d.result,
                                          d.result, d.preference, 1, &d.choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) ABSL_RETURN_IF_ERROR(CheckLt(status));
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) return Gemm();
  return [owner, workspace](const Stream& stream, const ProductOperands& operands) {
    owner->Run(stream, operands, stream.scratch(workspace));
  };
}

}  // namespace plait::internal::cuda
