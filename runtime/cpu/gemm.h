// Computes whole matrix products, in tiles that threads can share.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "plait/runtime/base/layout.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/cpu/panels.h"
#include "plait/runtime/kernel/kernel_context.h"

namespace plait::internal::cpu {

// Computes c = a b, for a [M, K] and b [K, N] of any float types and strides. c has dense rows.
//
// A tile of c is computed a leaf of its sums at a time, from blocks of a and b that are widened and
// packed in the scratch. A long product notices a stopped run. The result does not depend on the
// tiles, the strides or the packing.
class Gemm {
 public:
  struct Problem {
    Layout a;
    Layout b;
    Layout c;
    bool accumulate = false;  // It computes c += a b, for an f32 c.
    int64_t min_tiles = 1;    // There should be work for this many threads.
    bool packed = false;      // b is packed in panels already, and only its shape matters.
    // These f32 matrices, with dense rows, are added to the product in turn.
    std::vector<Layout> addends;
    // The first leaf's chains start from this f32 matrix, which has dense rows and may be c.
    std::optional<Layout> start;
  };

  struct Matrices {
    const std::byte* a;
    const std::byte* b;
    std::byte* c;
    std::byte* scratch;
    std::array<const std::byte*, PanelProduct::kMaxAddends> addends;
    const std::byte* start;
  };

  Gemm() = default;
  explicit Gemm(const Problem& problem);

  // Returns the scratch that one thread needs.
  static int64_t ScratchBytes(const Problem& problem) { return Gemm(problem).scratch_bytes_; }

  int64_t tiles() const { return down_ * across_; }
  void RunTile(const KernelContext& context, int64_t tile, Matrices matrices) const;
  // Computes all the tiles on the calling thread.
  void Run(const KernelContext& context, const Matrices& matrices) const;

 private:
  void CutIntoTiles(int64_t min_tiles);
  void SetRightSide(const Matrices& matrices, int64_t k, int64_t column, PanelProduct& part) const;
  Runs StripAt(const std::byte* b, int64_t k, int64_t column) const;
  Runs StripAfter(const std::byte* b, int64_t row, int64_t k, int64_t column) const;

  // These give the shapes and steps. If `swapped_` is set, they describe c^T = b^T a^T.
  FloatMatrix a_{};
  FloatMatrix b_{};
  FloatMatrix c_{};
  bool swapped_ = false;
  bool accumulate_ = false;
  bool packed_ = false;
  std::array<int64_t, PanelProduct::kMaxAddends> addend_steps_{};
  int64_t start_step_ = 0;

  int64_t tile_rows_ = 0;
  int64_t tile_columns_ = 0;
  int64_t down_ = 0;
  int64_t across_ = 0;

  // The scratch holds a strip of b, then a block of a, and then a tile of c. The last two are there
  // only if their steps are set.
  int64_t a_step_ = 0;
  int64_t c_step_ = 0;
  int64_t a_at_ = 0;
  int64_t c_at_ = 0;
  int64_t scratch_bytes_ = 0;
  Converter store_ = nullptr;
};

// Returns the last two axes of a layout, with no address.
FloatMatrix MatrixOf(const Layout& layout);

}  // namespace plait::internal::cpu
