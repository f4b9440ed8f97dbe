// Computes matrix products with oneDNN.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "plait/runtime/base/layout.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal::cpu {

class TiledProduct;

// Computes c = a b, for a [M, K] and b [K, N] of any float types and strides. c has dense rows.
//
// Plait cuts c into tiles and oneDNN computes each on one thread. So the plan fixes the split, and
// with it the order of sums; half types are widened a tile at a time; and a long product notices a
// stopped run.
class Gemm {
 public:
  struct Problem {
    Layout a;
    Layout b;
    Layout c;
    bool accumulate = false;  // It computes c += a b, for an f32 c.
    int64_t min_tiles = 1;    // There should be work for this many threads.
  };

  struct Matrices {
    const std::byte* a;
    const std::byte* b;
    std::byte* c;
    std::byte* scratch;
  };

  // Returns the scratch that one thread needs.
  static int64_t ScratchBytes(const Problem& problem);
  static absl::StatusOr<Gemm> Create(const Problem& problem);

  int64_t tiles() const;
  void RunTile(const KernelContext& context, int64_t tile, const Matrices& matrices) const;
  // Computes all the tiles on the calling thread.
  void Run(const KernelContext& context, const Matrices& matrices) const;

 private:
  std::shared_ptr<const TiledProduct> tiled_;
};

}  // namespace plait::internal::cpu
