// The CPU computes a block of logits one cache-sized tile at a time.
#pragma once

#include <array>
#include <optional>

#include <absl/functional/function_ref.h>

#include "plait/runtime/cpu/gemm.h"
#include "plait/runtime/kernel/kernel.h"

namespace plait::internal::cpu {

// The dot products of some image rows with some text rows, before scaling.
struct LogitTile {
  int64_t first_row, rows;
  int64_t first_column, columns;
  float* dots;
  int64_t stride;
  float* spare;  // The visitor may use these two rows of `stride` floats as scratch.
};

// The backward pass has these values for each row of a tile, and for each column.
struct SoftmaxTerms {
  const float* largest;
  const float* sums;
  const float* weights;
};

// Image and text are the kernel's first two inputs. In the backward pass, the visitor replaces a
// tile by its gradient, whose products are then added to the first two outputs, dimage and dtext.
// If the forward pass kept the dot products, the visitor must fetch them itself.
class LogitTiles {
 public:
  enum Pass : uint8_t { kForward, kBackward };

  static int64_t ScratchBytes(const Signature& signature, Pass pass);
  static LogitTiles Create(const Signature& signature, Pass pass);

  // Concurrent tiles share neither rows nor columns, and the tiles of each row and column are
  // visited first to last. A visitor may therefore update both without locks, and its sums do not
  // depend on the threads.
  void ForEach(const KernelContext& context, absl::FunctionRef<void(const LogitTile&)> visit) const;

 private:
  enum Product : uint8_t { kDots, kImageGradient, kTextGradient, kProducts };
  using Problems = std::array<std::optional<Gemm::Problem>, kProducts>;

  LogitTiles(const Signature& signature, Pass pass);

  int64_t tile_bytes() const;
  Problems ProblemsFor(int kind) const;
  void Visit(const KernelContext& context, int lane, int64_t first_row, int64_t first_column,
             absl::FunctionRef<void(const LogitTile&)> visit) const;

  Layout image_;
  Layout text_;
  bool multiplies_;
  bool image_gradient_;
  bool text_gradient_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t stride_;
  // The index has bit 0 set for a tile with fewer rows than the others, and bit 1 for one with
  // fewer columns.
  std::array<std::array<Gemm, kProducts>, 4> gemms_;
};

}  // namespace plait::internal::cpu
