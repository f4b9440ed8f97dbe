#include "plait/runtime/cpu/gemm.h"

#include <algorithm>
#include <utility>

#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal::cpu {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

// A tile with at most this many rows spends much of its time on reading b.
constexpr int64_t kFewRows = 4 * kStripRows;

bool HasF32Rows(const FloatMatrix& m) {
  return m.dtype == DType::kF32 && (m.column_step == 1 || m.columns == 1);
}

FloatMatrix Placed(FloatMatrix matrix, const std::byte* first) {
  matrix.first = first;
  return matrix;
}

}  // namespace

FloatMatrix MatrixOf(const Layout& layout) {
  // An empty matrix may have a null address, to which nothing may be added.
  const auto step = [&](int axis) { return layout.size() == 0 ? 0 : layout.strides.end()[axis]; };
  return {nullptr, layout.shape.end()[-2], layout.shape.back(), step(-2), step(-1), layout.dtype};
}

Gemm::Gemm(const Problem& problem)
    : a_(MatrixOf(problem.a)),
      b_(MatrixOf(problem.b)),
      c_(MatrixOf(problem.c)),
      accumulate_(problem.accumulate),
      packed_(problem.packed),
      store_(Casting(DType::kF32, problem.c.dtype)) {
  if (problem.c.size() == 0) return;
  for (int i = 0; i < Count(problem.addends); ++i) addend_steps_[i] = problem.addends[i].strides[0];
  if (problem.start) start_step_ = problem.start->strides[0];
  // Vectors lie along the rows of c, so a few columns would leave most of their lanes unused.
  swapped_ = c_.columns < kPanel / 2 && c_.rows >= kPanel && !accumulate_ && !packed_ &&
             problem.addends.empty() && !problem.start;
  if (swapped_) {
    a_ = std::exchange(b_, a_.Transposed()).Transposed();
    c_ = c_.Transposed();
  }
  CutIntoTiles(problem.min_tiles);

  const int64_t depth = std::clamp<int64_t>(a_.columns, 1, kProductLeaf);
  // A small block of a that is read only once is not worth transposing.
  const bool once = a_.dtype == DType::kF32 && tile_columns_ <= kStripColumns && tile_rows_ <= 64;
  if (!HasF32Rows(a_) && !once) a_step_ = RoundUp(depth, kPanel);
  if (!HasF32Rows(c_)) c_step_ = RoundUp(tile_columns_, kPanel);
  const int64_t strip = std::min(RoundUp(tile_columns_, kPanel), kStripColumns);
  a_at_ = packed_ && b_.dtype == DType::kF32 ? 0 : depth * strip * kFloatBytes;
  c_at_ = a_at_ + tile_rows_ * a_step_ * kFloatBytes;
  scratch_bytes_ = c_at_ + tile_rows_ * c_step_ * kFloatBytes;
}

void Gemm::CutIntoTiles(int64_t min_tiles) {
  // A block of a stays in the L2 cache. Packing a strip of b must pay off over its rows.
  constexpr int64_t kMostRows = 384;
  constexpr int64_t kMostRowsIfPacked = 144;
  constexpr int64_t kMostColumns = 512;
  constexpr int64_t kLeastSharedWork = 1 << 19;
  // Several tiles for each thread let a fast core make up for a slow one.
  constexpr int64_t kTilesEach = 2;
  constexpr int64_t kTilesEachIfPacked = 4;
  const int64_t most_rows = packed_ && b_.dtype == DType::kF32 ? kMostRowsIfPacked : kMostRows;
  const int64_t enough =
      min_tiles == 1 ? 1 : min_tiles * (packed_ ? kTilesEachIfPacked : kTilesEach);
  const auto cut = [&](int64_t down, int64_t across) {
    tile_rows_ = std::min(RoundUp(CeilDiv(c_.rows, down), kStripRows), c_.rows);
    tile_columns_ = std::min(RoundUp(CeilDiv(c_.columns, across), kStripColumns), c_.columns);
    down_ = CeilDiv(c_.rows, tile_rows_);
    across_ = CeilDiv(c_.columns, tile_columns_);
  };
  int64_t down = CeilDiv(c_.rows, most_rows);
  int64_t across = CeilDiv(c_.columns, kMostColumns);
  for (cut(down, across); tiles() < enough || tiles() % min_tiles != 0; cut(down, across)) {
    // Reading b costs as much as multiplying a few rows by it.
    const int64_t work = (tile_rows_ + kStripRows) * tile_columns_ * a_.columns;
    // A cut between columns reads a again, which is cheap unless a must be copied.
    const bool by_columns =
        tile_columns_ > kStripColumns && (HasF32Rows(a_) || tile_columns_ > tile_rows_);
    if (tiles() >= 4 * enough || work < kLeastSharedWork) break;
    if (!by_columns && tile_rows_ <= kStripRows) break;
    ++(by_columns ? across : down);
  }
}

// Returns the memory of the strip of b whose corner is given. Packed weights are seldom in the
// cache, and what follows their last strip is most likely the next tile's, or the next product's.
Runs Gemm::StripAt(const std::byte* b, int64_t k, int64_t column) const {
  const int64_t depth = std::min(kProductLeaf, b_.rows - k);
  // The processor prefetches long runs better, unless there is arithmetic to hide them behind.
  if (packed_ ? tile_rows_ <= kStripRows : tile_rows_ <= kFewRows && b_.column_step != 1) return {};
  if (packed_) {
    const int64_t size = SizeOf(b_.dtype);
    return {reinterpret_cast<uintptr_t>(b) + (column * b_.rows + k * kPanel) * size,
            kStripColumns / kPanel, depth * kPanel * size, b_.rows * kPanel * size};
  }
  if (column >= b_.columns) return {};
  const int64_t width = std::min(kStripColumns, b_.columns - column);
  FloatMatrix strip = Placed(b_, b).Block(k, column, depth, width);
  if (strip.column_step != 1) strip = strip.Transposed();
  if (strip.column_step != 1) return {};
  return {reinterpret_cast<uintptr_t>(strip.first), strip.rows, strip.ByteOffset(0, strip.columns),
          strip.ByteOffset(1, 0)};
}

// Returns the strip of b that a thread needs next. After a tile, it is likely to take the one
// below.
Runs Gemm::StripAfter(const std::byte* b, int64_t row, int64_t k, int64_t column) const {
  const int64_t begin = column - column % tile_columns_;
  const int64_t following = column + kStripColumns;
  if (following < std::min(begin + tile_columns_, c_.columns)) return StripAt(b, k, following);
  if (k + kProductLeaf < b_.rows) return StripAt(b, k + kProductLeaf, begin);
  return StripAt(b, 0, row + tile_rows_ < c_.rows ? begin : following);
}

// Points `part` at its strip of b, which is packed now if that is needed.
void Gemm::SetRightSide(const Matrices& matrices, int64_t k, int64_t column,
                        PanelProduct& part) const {
  const int64_t depth = part.a.columns;
  auto* copy = reinterpret_cast<float*>(matrices.scratch);
  // Each strip of rows would widen a half b again, so many rows share one widened copy.
  const bool in_registers =
      b_.dtype == DType::kF32 || (tile_rows_ <= kFewRows && part.columns == kStripColumns);
  if (packed_) {
    const FloatMatrix panels{matrices.b, 0, kPanel, kPanel, 1, b_.dtype};
    const auto panel_at = [&](int64_t j) {
      return panels.Block((column + j) / kPanel * b_.rows + k, 0, depth, kPanel);
    };
    if (in_registers) {
      part.b = panel_at(0).first;
      part.b_type = b_.dtype;
      part.packed_rows = b_.rows;
      return;
    }
    for (int64_t j = 0; j < part.columns; j += kPanel) PackPanels(panel_at(j), copy + j * depth);
    part.b = copy;
    return;
  }
  const FloatMatrix strip = Placed(b_, matrices.b).Block(k, column, depth, part.columns);
  // Rows that are far apart evict each other, which matters only if they are read several times.
  const bool stays = tile_rows_ <= kFewRows || b_.row_step <= kStripColumns;
  if (in_registers && b_.column_step == 1 && b_.row_step != 0 && part.columns % kPanel == 0 &&
      stays) {
    part.b = strip.first;
    part.b_type = b_.dtype;
    part.b_step = b_.row_step;
    return;
  }
  PackPanels(strip, copy);
  part.b = copy;
}

void Gemm::RunTile(const KernelContext& context, int64_t tile, Matrices matrices) const {
  if (swapped_) std::swap(matrices.a, matrices.b);
  // Neighbouring tiles share their columns of b, which is the side that comes from memory.
  const int64_t row = tile % down_ * tile_rows_;
  const int64_t begin = tile / down_ * tile_columns_;
  const int64_t end = std::min(begin + tile_columns_, c_.columns);
  const int64_t rows = std::min(tile_rows_, c_.rows - row);
  std::byte* c = matrices.c + c_.ByteOffset(row, begin);
  auto* sums = reinterpret_cast<float*>(c_step_ == 0 ? c : matrices.scratch + c_at_);
  const int64_t sums_step = c_step_ == 0 ? c_.row_step : c_step_;

  for (int64_t k = 0; k == 0 || k < a_.columns; k += kProductLeaf) {
    if (k > 0 && context.stopped()) return;
    const int64_t depth = std::min(kProductLeaf, a_.columns - k);
    const bool last = k + depth == a_.columns;
    const FloatMatrix block = Placed(a_, matrices.a).Block(row, k, rows, depth);
    StridedMatrix a{static_cast<const float*>(block.first), rows, depth, a_.row_step,
                    a_.column_step};
    if (a_step_ != 0) {
      auto* copy = reinterpret_cast<float*>(matrices.scratch + a_at_);
      CopyToRows(block, copy, a_step_);
      a = {copy, rows, depth, a_step_, 1};
    }
    for (int64_t column = begin; column < end; column += kStripColumns) {
      PanelProduct part{.a = a,
                        .columns = std::min(kStripColumns, end - column),
                        .c = sums + (column - begin),
                        .c_step = sums_step,
                        .accumulate = accumulate_ || k > 0};
      SetRightSide(matrices, k, column, part);
      for (int i = 0; last && i < Count(part.addends) && matrices.addends[i] != nullptr; ++i) {
        const auto* addend = reinterpret_cast<const float*>(matrices.addends[i]);
        part.addends[i] = {addend + row * addend_steps_[i] + column, addend_steps_[i]};
      }
      if (k == 0 && matrices.start != nullptr) {
        const auto* start = reinterpret_cast<const float*>(matrices.start);
        part.start = {start + row * start_step_ + column, start_step_};
      }
      part.next = StripAfter(matrices.b, row, k, column);
      MultiplyPanels(part);
    }
  }
  for (int64_t i = 0; c_step_ != 0 && i < rows; ++i) {
    store_(reinterpret_cast<const std::byte*>(sums + i * c_step_), kFloatBytes,
           c + c_.ByteOffset(i, 0), c_.ByteOffset(0, 1), end - begin);
  }
}

void Gemm::Run(const KernelContext& context, const Matrices& matrices) const {
  for (int64_t tile = 0; tile < tiles(); ++tile) RunTile(context, tile, matrices);
}

}  // namespace plait::internal::cpu
