// Emulates cuBLASLt's products of column-major matrices, with its documented checks.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <span>

#include "plait/tests/emulator/memory.h"
#include "plait/tests/emulator/runtime_call.h"

struct cublasLtContext {  // NOLINT(readability-identifier-naming)
  int gpu;
};

namespace plait::emulator {
namespace {

// Every descriptor is a table of its attributes.
struct Attributes : std::map<int, int64_t> {
  int64_t Or(int attribute, int64_t otherwise) const {
    return contains(attribute) ? at(attribute) : otherwise;
  }
};

template <class Handle>
Attributes& Of(Handle handle) {
  return *reinterpret_cast<Attributes*>(handle);
}

template <class Body>
cublasStatus_t CublasCall(const Body& body,
                          std::source_location where = std::source_location::current()) {
  return Enter(where.function_name(), CUBLAS_STATUS_INVALID_VALUE, [&] {
    if (LostWith(CurrentGpu()) != cudaSuccess || FailsNow()) return CUBLAS_STATUS_EXECUTION_FAILED;
    body();
    return CUBLAS_STATUS_SUCCESS;
  });
}

template <class Handle>
cublasStatus_t Create(Handle* handle, std::map<int, int64_t> attributes) {
  return CublasCall(
      [&] { *handle = reinterpret_cast<Handle>(new Attributes{std::move(attributes)}); });
}

template <class Handle>
cublasStatus_t Discard(Handle handle) {
  delete &Of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Handle>
cublasStatus_t Set(Handle handle, int attribute, const void* value, size_t bytes, bool wide) {
  return CublasCall([&] {
    Require(bytes == (wide ? sizeof(int64_t) : sizeof(int32_t)), "the attribute has another size");
    Of(handle)[attribute] =
        wide ? *static_cast<const int64_t*>(value) : *static_cast<const int32_t*>(value);
  });
}

// Describes a batch of matrices as the product sees them.
struct Matrices {
  Matrices(const void* data, const Attributes& layout, int64_t operation, uint64_t alignment)
      : first(static_cast<std::byte*>(const_cast<void*>(data))),
        type(layout.at(CUBLASLT_MATRIX_LAYOUT_TYPE)),
        rows(layout.at(CUBLASLT_MATRIX_LAYOUT_ROWS)),
        columns(layout.at(CUBLASLT_MATRIX_LAYOUT_COLS)),
        count(layout.Or(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1)),
        row_step(type == CUDA_R_32F ? 4 : 2),
        column_step(layout.at(CUBLASLT_MATRIX_LAYOUT_LD) * row_step),
        batch_step(layout.Or(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 0) * row_step) {
    Require(PlaceOf(first, At(count - 1, rows - 1, columns - 1) + row_step - first) == CurrentGpu(),
            "a matrix is not within an allocation of the current device");
    Require((reinterpret_cast<uintptr_t>(first) | column_step | batch_step) % alignment == 0,
            "a matrix is less aligned than the algorithm was told");
    if (operation == CUBLAS_OP_T) *this = Transposed();
  }

  Matrices Transposed() const {
    Matrices other = *this;
    std::swap(other.rows, other.columns);
    std::swap(other.row_step, other.column_step);
    return other;
  }

  std::byte* At(int64_t matrix, int64_t i, int64_t j) const {
    return first + matrix * batch_step + i * row_step + j * column_step;
  }

  template <class Visit>
  auto With(int64_t matrix, int64_t i, int64_t j, const Visit& visit) const {
    std::byte* at = At(matrix, i, j);
    if (type == CUDA_R_32F) return visit(*reinterpret_cast<float*>(at));
    if (type == CUDA_R_16F) return visit(*reinterpret_cast<__half*>(at));
    return visit(*reinterpret_cast<__nv_bfloat16*>(at));
  }

  float Read(int64_t matrix, int64_t i, int64_t j) const {
    return With(matrix, i, j, [](auto& element) -> float { return element; });
  }

  int64_t bytes() const {
    return (batch_step == 0 ? 1 : count) * rows * columns * (type == CUDA_R_32F ? 4 : 2);
  }

  std::vector<float> ColumnMajor(int64_t matrix, bool tf32) const {
    std::vector<float> values(rows * columns);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const float value = Read(matrix, i % rows, i / rows);
      values[i] = tf32 ? std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1FFFU) : value;
    }
    return values;
  }

  std::byte* first;
  int64_t type, rows, columns, count;
  int64_t row_step, column_step, batch_step;  // These are in bytes.
};

// Tensor cores add 16 products at a time to a sum in f32, and truncate it. Ordinary cores round
// after each. Both go through the depth in one run, which is the least accurate order.
void AddColumnOfProducts(std::span<const float> left, std::span<const float> right,
                         bool on_tensor_cores, std::span<float> sums) {
  constexpr size_t kDepthAtOnce = 16;
  constexpr uint64_t kBeyondF32 = (uint64_t{1} << 29) - 1;
  const size_t each = on_tensor_cores ? kDepthAtOnce : 1;
  const uint64_t kept = on_tensor_cores ? ~kBeyondF32 : ~uint64_t{0};
  for (size_t first = 0; first < right.size(); first += each) {
    const size_t end = std::min(first + each, right.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      double sum = sums[i];
      for (size_t k = first; k < end; ++k) sum += double{left[k * sums.size() + i]} * right[k];
      sums[i] = static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & kept));
    }
  }
}

// Computes d = alpha a b + beta c + bias.
struct Matmul {
  bool on_tensor_cores() const { return tf32 || a.type != CUDA_R_32F; }

  ProductCall Call(bool reads_c) const {
    return {
        2 * d.count * d.rows * d.columns * a.columns,
        a.bytes() + b.bytes() + d.bytes() + (reads_c ? c.bytes() : 0) + (bias ? bias->bytes() : 0),
        on_tensor_cores()};
  }

  void Run(float alpha, float beta) const {
    for (int64_t matrix = 0; matrix < d.count; ++matrix) {
      const std::vector<float> left = a.ColumnMajor(matrix, tf32);
      const std::vector<float> right = b.ColumnMajor(matrix, tf32);
      for (int64_t j = 0; j < d.columns; ++j) {
        std::vector<float> sums(d.rows);
        AddColumnOfProducts(left, std::span(right).subspan(j * b.rows, b.rows), on_tensor_cores(),
                            sums);
        for (int64_t i = 0; i < d.rows; ++i) {
          const float result = alpha * sums[i] + (beta == 0 ? 0 : beta * c.Read(matrix, i, j));
          d.With(matrix, i, j,
                 [&](auto& element) { element = bias ? result + bias->Read(0, i, 0) : result; });
        }
      }
    }
  }

  Matrices a, b, c, d;
  std::optional<Matrices> bias;
  bool tf32;
};

// These index the assumptions that an algorithm's data holds.
enum Assumed : uint8_t {
  kAlignmentOfA,
  kAlignmentOfB,
  kAlignmentOfC,
  kAlignmentOfD,
  kAlignmentOfBias,
  kWorkspace
};

}  // namespace
}  // namespace plait::emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuBLAS spells them otherwise.
using namespace plait::emulator;  // NOLINT(google-build-using-namespace): these must be global.

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "emulated failure"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return CublasCall([&] {
    RequireNoCapture();
    *handle = new cublasLtContext{CurrentGpu()};
  });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return Create(operation, {{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute},
                            {CUBLASLT_MATMUL_DESC_SCALE_TYPE, scale}});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t spacing) {
  return Create(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                         {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                         {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                         {CUBLASLT_MATRIX_LAYOUT_LD, spacing}});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Create(preference, {});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Discard(operation);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Discard(layout);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Discard(preference);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  return Set(operation, attribute, value, bytes, attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  return Set(layout, attribute, value, bytes,
             attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return Set(preference, attribute, value, bytes,
             attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

// The algorithm makes use of everything that the preferences allow.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  return CublasCall([&] {
    const auto type = [](cublasLtMatrixLayout_t layout) {
      return Of(layout).at(CUBLASLT_MATRIX_LAYOUT_TYPE);
    };
    const int64_t compute = Of(operation).at(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
    const Attributes& prefers = Of(preference);
    Require(handle->gpu == CurrentGpu(), "the handle is not of the current device");
    Require(type(a) == type(b) && c == d && (type(c) == type(a) || type(c) == CUDA_R_32F),
            "these types do not mix");
    Require(compute == CUBLAS_COMPUTE_32F ||
                (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && type(a) == CUDA_R_32F),
            "the compute type does not suit the matrices");
    Require(type(c) == CUDA_R_32F || prefers.Or(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                                CUBLASLT_REDUCTION_SCHEME_MASK) ==
                                         CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            "the algorithm may sum in half precision");
    for (cublasLtMatrixLayout_t layout : {a, b, c}) {
      const int64_t rows = Of(layout).at(CUBLASLT_MATRIX_LAYOUT_ROWS);
      Require(rows > 0 && Of(layout).at(CUBLASLT_MATRIX_LAYOUT_COLS) > 0 &&
                  Of(layout).at(CUBLASLT_MATRIX_LAYOUT_LD) >= rows,
              "a matrix is empty, or its columns overlap");
    }
    // Some real algorithms are launched with a row of blocks for each matrix.
    Require(Of(d).Or(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1) <= 65535,
            "there are more matrices than a grid has rows");
    *found = controls().no_cublas_algorithm ? 0 : 1;
    *results = {.workspaceSize =
                    static_cast<size_t>(prefers.Or(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 0))};
    results->algo.data[kWorkspace] = results->workspaceSize;
    results->algo.data[kAlignmentOfBias] =
        std::gcd(Of(operation).Or(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 0), 256);
    for (int i = kAlignmentOfA; i <= kAlignmentOfD; ++i) {
      results->algo.data[i] = prefers.Or(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, 256);
    }
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a_data,
                              cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c_data,
                              cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return CublasCall([&] {
    constexpr size_t kScribbled = 4096;
    const Attributes& how = Of(operation);
    const auto& assumed = algorithm->data;
    RequireCurrent(stream);
    Require(handle->gpu == CurrentGpu(), "the handle is not of the current device");
    Require(workspace_bytes >= assumed[kWorkspace] &&
                reinterpret_cast<uintptr_t>(workspace) % 256 == 0 &&
                PlaceOf(workspace, workspace_bytes) == CurrentGpu(),
            "the workspace is too small, misaligned or elsewhere");
    const Matrices a(a_data, Of(a_layout), how.Or(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_N),
                     assumed[kAlignmentOfA]);
    const Matrices b(b_data, Of(b_layout), how.Or(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N),
                     assumed[kAlignmentOfB]);
    Matmul matmul{a,
                  b,
                  Matrices(c_data, Of(c_layout), CUBLAS_OP_N, assumed[kAlignmentOfC]),
                  Matrices(d_data, Of(d_layout), CUBLAS_OP_N, assumed[kAlignmentOfD]),
                  std::nullopt,
                  how.at(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) == CUBLAS_COMPUTE_32F_FAST_TF32};
    const Matrices& d = matmul.d;
    Require(a.rows == d.rows && b.columns == d.columns && a.columns == b.rows &&
                a.count == d.count && b.count == d.count,
            "the shapes do not fit");
    if (const int64_t epilogue = how.Or(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_DEFAULT);
        epilogue != CUBLASLT_EPILOGUE_DEFAULT) {
      Require(epilogue == CUBLASLT_EPILOGUE_BIAS, "this is not emulated");
      const Attributes column{{{CUBLASLT_MATRIX_LAYOUT_TYPE, d.type},
                               {CUBLASLT_MATRIX_LAYOUT_ROWS, d.rows},
                               {CUBLASLT_MATRIX_LAYOUT_COLS, 1},
                               {CUBLASLT_MATRIX_LAYOUT_LD, 0}}};
      matmul.bias.emplace(std::bit_cast<const void*>(how.at(CUBLASLT_MATMUL_DESC_BIAS_POINTER)),
                          column, CUBLAS_OP_N, assumed[kAlignmentOfBias]);
    }

    // Factors on the host are read now, and those on the GPU when the product runs.
    const std::array pointers = {static_cast<const float*>(alpha), static_cast<const float*>(beta)};
    const bool late = how.Or(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_HOST) ==
                      CUBLASLT_POINTER_MODE_DEVICE;
    for (const float* factor : pointers) {
      Require((PlaceOf(factor, sizeof(float)) == CurrentGpu()) == late,
              "a factor is not where the pointer mode says");
    }
    const std::array early = {late ? 1 : *pointers[0], late ? 1 : *pointers[1]};
    if (controls().recorder) return controls().recorder(matmul.Call(early[1] != 0));
    Enqueue(stream, {Operation::kKernel, 1U << stream->gpu, [=] {
                       const size_t bytes = std::min(workspace_bytes, kScribbled);
                       std::memset(workspace, 0xFF, bytes);
                       std::memset(static_cast<char*>(workspace) + workspace_bytes - bytes, 0xFF,
                                   bytes);
                       matmul.Run(late ? *pointers[0] : early[0], late ? *pointers[1] : early[1]);
                     }});
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
