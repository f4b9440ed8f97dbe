// The CPU's way through a block of logits: a cache-sized tile at a time.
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
  float* spare;  // Two more rows of `stride`, for the visitor's own use.
};

// What the backward pass knows of a tile's rows, or of its columns.
struct Side {
  const float* largest;
  const float* sums;
  const float* weights;
};

// Takes image and text from a call's first two inputs. For the backward pass, it adds the
// products of the tile that the visitor leaves to the first two outputs, dimage and dtext.
class LogitTiles {
 public:
  enum Pass : uint8_t { kForward, kBackward };

  static int64_t ScratchBytes(const Signature& signature, Pass pass);
  static absl::StatusOr<LogitTiles> Create(const Signature& signature, Pass pass);

  // Tiles that run at the same time share neither rows nor columns, and each row and column meets
  // its tiles in a fixed order. So a visitor may update both without locks, and sums repeat.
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
  bool image_gradient_;
  bool text_gradient_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t stride_;
  // By kind of tile: bit 0 if it has fewer rows than the others, and bit 1 if fewer columns.
  std::array<std::array<Gemm, kProducts>, 4> gemms_;
};

}  // namespace plait::internal::cpu
