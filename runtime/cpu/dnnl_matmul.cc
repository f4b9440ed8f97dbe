#include "plait/runtime/cpu/dnnl_matmul.h"

#include <algorithm>
#include <array>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_threadpool.hpp>

#include "plait/runtime/base/status.h"

namespace plait::internal::cpu {
namespace {

class CallingThread final : public dnnl::threadpool_interop::threadpool_iface {
 public:
  int get_num_threads() const override { return 1; }
  bool get_in_parallel() const override { return false; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}
  void parallel_for(int count, const std::function<void(int, int)>& body) override {
    for (int i = 0; i < count; ++i) body(i, count);
  }
};

const dnnl::engine& Engine() {
  // It is never destroyed, since a session may outlive this file's statics.
  static const auto* const kEngine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *kEngine;
}

dnnl_stream_t ThisThreadsStream() {
  thread_local CallingThread thread;
  thread_local const dnnl::stream kStream =
      dnnl::threadpool_interop::make_stream(Engine(), &thread);
  return kStream.get();
}

bool ByRows(const Layout& m) {
  return (m.shape[1] == 1 || m.strides[1] == 1) && (m.shape[0] == 1 || m.strides[0] >= m.shape[1]);
}

dnnl::memory::desc Describe(const Layout& m) {
  // The stride of an axis of one element means nothing, but oneDNN reads it.
  const int outer = ByRows(m) ? 0 : 1;
  dnnl::memory::dims strides = {1, 1};
  strides[outer] = m.shape[outer] == 1 ? m.shape[1 - outer] : m.strides[outer];
  return {{m.shape[0], m.shape[1]}, dnnl::memory::data_type::f32, strides};
}

struct Primitive {
  absl::Status operator()(const std::byte* a, const std::byte* b, std::byte* c,
                          std::byte* scratch) const {
    return CatchExceptions([&] {
      constexpr std::array kRoles = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                     DNNL_ARG_SCRATCHPAD};
      const std::array<const void*, 4> addresses = {a, b, c,
                                                    scratch_fits ? scratch : DNNL_MEMORY_ALLOCATE};
      std::array<dnnl::memory, 4> memories;
      std::array<dnnl_exec_arg_t, 4> arguments{};
      for (size_t i = 0; i < arguments.size(); ++i) {
        memories[i] = {operands[i], Engine(), const_cast<void*>(addresses[i])};
        arguments[i] = {kRoles[i], memories[i].get()};
      }
      dnnl::error::wrap_c_api(dnnl_primitive_execute(matmul.get(), ThisThreadsStream(),
                                                     Count(arguments), arguments.data()),
                              "oneDNN could not run a matrix product");
      return absl::OkStatus();
    });
  }

  dnnl::matmul matmul;
  std::array<dnnl::memory::desc, 4> operands;  // They are a, b, c and the scratch.
  bool scratch_fits;
};

}  // namespace

bool DnnlAccepts(const Layout& matrix) {
  // oneDNN's kernels address a tile with 32-bit offsets.
  constexpr int64_t kLongestStride = 1 << 19;
  return matrix.dtype == DType::kF32 && (ByRows(matrix) || ByRows(matrix.Transposed())) &&
         std::ranges::max(matrix.strides) <= kLongestStride;
}

int64_t DnnlScratchBound(int64_t m, int64_t n, int64_t k) {
  // oneDNN may pack all of a, and a panel of b.
  const int64_t rows = RoundUp(m, 32) + std::min<int64_t>(RoundUp(n, 64), 128);
  return rows * RoundUp(k, 64) * SizeOf(DType::kF32) + 8192;
}

absl::StatusOr<DnnlMatmul> PrepareDnnlMatmul(const Layout& a, const Layout& b, const Layout& c,
                                             bool accumulate) {
  int concurrency = 1;
  dnnl_threadpool_interop_get_max_concurrency(&concurrency);
  dnnl_threadpool_interop_set_max_concurrency(1);
  const absl::Cleanup restore = [&] { dnnl_threadpool_interop_set_max_concurrency(concurrency); };

  return CatchExceptions([&]() -> absl::StatusOr<DnnlMatmul> {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    if (accumulate) {
      dnnl::post_ops epilogue;
      epilogue.append_sum();
      attributes.set_post_ops(epilogue);
    }
    const dnnl::matmul::primitive_desc chosen(Engine(), Describe(a), Describe(b), Describe(c),
                                              attributes);
    const bool fits = std::cmp_less_equal(chosen.scratchpad_desc().get_size(),
                                          DnnlScratchBound(c.shape[0], c.shape[1], a.shape[1]));
    return Primitive{
        dnnl::matmul(chosen),
        {chosen.src_desc(), chosen.weights_desc(), chosen.dst_desc(), chosen.scratchpad_desc()},
        fits};
  });
}

}  // namespace plait::internal::cpu
