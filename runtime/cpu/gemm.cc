#include "plait/runtime/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/copy.h"
#include "plait/runtime/cpu/dnnl_matmul.h"

namespace plait::internal::cpu {

// Describes an axis cut into parts of `size`, of which the last may be shorter.
struct Cut {
  int64_t total;
  int64_t size;

  static Cut Into(int64_t parts, int64_t total, int64_t multiple) {
    const int64_t size = RoundUp(CeilDiv(total, std::max<int64_t>(parts, 1)), multiple);
    return {total, std::max<int64_t>(std::min(size, total), 1)};
  }
  int64_t parts() const { return CeilDiv(total, size); }
  int64_t Length(int64_t part) const { return std::min(size, total - part * size); }
};

// Describes how a problem is cut, and where its f32 tiles are in the scratch.
struct Tiling {
  explicit Tiling(const Gemm::Problem& problem) {
    constexpr int64_t kLongest = 512;
    constexpr int64_t kLeastSharedWork = 1 << 20;
    const int64_t m = problem.c.shape[0];
    const int64_t n = problem.c.shape[1];
    const int64_t k = problem.a.shape[1];
    int64_t row_parts = CeilDiv(m, kLongest);
    int64_t column_parts = CeilDiv(n, kLongest);
    // While threads would idle, and a tile is worth sharing, cut the longer side once more. Several
    // tiles for each thread let a fast core make up for a slow one.
    const int64_t enough = problem.min_tiles == 1 ? 1 : 3 * problem.min_tiles;
    while (
        (row_parts * column_parts % problem.min_tiles != 0 || row_parts * column_parts < enough) &&
        row_parts * column_parts < 8 * problem.min_tiles &&
        (m / row_parts) * (n / column_parts) * k >= kLeastSharedWork) {
      ++(m / row_parts > n / column_parts ? row_parts : column_parts);
    }
    rows = Cut::Into(row_parts, m, 8);
    columns = Cut::Into(column_parts, n, 64);
    depth = Cut::Into(CeilDiv(k, kLongest), k, 16);

    const auto room = [](const Layout& matrix, const Cut& x, const Cut& y) {
      const int64_t bytes = x.size * y.size * SizeOf(DType::kF32);
      return DnnlAccepts(matrix) ? 0 : RoundUp(bytes, kAlignment);
    };
    b_at = room(problem.a, rows, depth);
    c_at = b_at + room(problem.b, depth, columns);
    dnnl_at = c_at + room(problem.c, rows, columns);
  }

  Cut rows{};
  Cut columns{};
  Cut depth{};
  int64_t b_at;
  int64_t c_at;
  int64_t dnnl_at;
};

// Presents a tile of a matrix to oneDNN: in place, or as a dense f32 copy in the scratch.
struct TileView {
  enum Direction : uint8_t { kIn, kOut };

  TileView(const Layout& matrix, int64_t rows, int64_t columns, Direction direction)
      : layout(matrix.Slice({{0, 0}, {rows, columns}})) {
    if (DnnlAccepts(matrix)) return;
    // A column-major matrix keeps that order, so that the copy reads whole vectors.
    const bool by_columns = direction == kIn && layout.strides[0] == 1 && layout.strides[1] > 1;
    const std::array order = {by_columns ? 1 : 0, by_columns ? 0 : 1};
    const Layout stored = layout.Permute(order);
    const Layout packed = Layout::Dense(DType::kF32, stored.shape);
    copy = direction == kIn ? StridedCopy(stored, packed) : StridedCopy(packed, stored);
    layout = packed.Permute(order);
  }

  const std::byte* Pack(const std::byte* tile, std::byte* scratch) const {
    if (!copy) return tile;
    (*copy)(tile, scratch);
    return scratch;
  }

  Layout layout;
  std::optional<StridedCopy> copy;
};

static int64_t ByteOffset(const Layout& matrix, int64_t row, int64_t column) {
  return (row * matrix.strides[0] + column * matrix.strides[1]) * SizeOf(matrix.dtype);
}

class TiledProduct {
 public:
  explicit TiledProduct(const Gemm::Problem& problem) : problem_(problem), tiling_(problem) {}

  int64_t tiles() const { return tiling_.rows.parts() * tiling_.columns.parts(); }

  absl::Status Prepare() {
    const auto samples = [](const Cut& cut) {
      return std::array<int64_t, 3>{0, std::min<int64_t>(1, cut.parts() - 1), cut.parts() - 1};
    };
    if (tiles() == 0 || tiling_.depth.total == 0) return absl::OkStatus();
    for (const int64_t i : samples(tiling_.rows)) {
      for (const int64_t j : samples(tiling_.columns)) {
        for (const int64_t p : samples(tiling_.depth)) ABSL_RETURN_IF_ERROR(PrepareStep(i, j, p));
      }
    }
    return absl::OkStatus();
  }

  void Run(const KernelContext& context, int64_t tile, const Gemm::Matrices& matrices) const {
    const int64_t i = tile / tiling_.columns.parts();
    const int64_t j = tile % tiling_.columns.parts();
    const int64_t row = i * tiling_.rows.size;
    const int64_t column = j * tiling_.columns.size;
    std::byte* c = matrices.c + ByteOffset(problem_.c, row, column);
    if (tiling_.depth.total == 0 && !problem_.accumulate) return Clear(c, i, j);

    const int64_t parts = tiling_.depth.parts();
    for (int64_t p = 0; p < parts && !context.stopped(); ++p) {
      const Step& step = *steps_[KindOf(i, j, p)];
      const int64_t k = p * tiling_.depth.size;
      std::byte* sums = step.c.copy ? matrices.scratch + tiling_.c_at : c;
      if (p == 0 && problem_.accumulate && step.resume) (*step.resume)(c, sums);
      const absl::Status status =
          step.product(step.a.Pack(matrices.a + ByteOffset(problem_.a, row, k), matrices.scratch),
                       step.b.Pack(matrices.b + ByteOffset(problem_.b, k, column),
                                   matrices.scratch + tiling_.b_at),
                       sums, matrices.scratch + tiling_.dnnl_at);
      if (!status.ok()) return context.Fail(status);
      if (p == parts - 1 && step.c.copy) (*step.c.copy)(sums, c);
    }
  }

 private:
  // Computes the product of a tile of a and a tile of b.
  struct Step {
    TileView a;
    TileView b;
    TileView c;
    std::optional<StridedCopy> resume;  // It loads the sums so far into the copy of c.
    DnnlMatmul product;
  };

  // Steps differ only in which sides are short, and in whether they start the sum.
  int KindOf(int64_t i, int64_t j, int64_t p) const {
    const auto is_short = [](const Cut& cut, int64_t part) { return cut.Length(part) < cut.size; };
    return (is_short(tiling_.rows, i) ? 1 : 0) | (is_short(tiling_.columns, j) ? 2 : 0) |
           (is_short(tiling_.depth, p) ? 4 : 0) | (p > 0 || problem_.accumulate ? 8 : 0);
  }

  absl::Status PrepareStep(int64_t i, int64_t j, int64_t p) {
    std::unique_ptr<Step>& step = steps_[KindOf(i, j, p)];
    if (step != nullptr) return absl::OkStatus();
    const int64_t m = tiling_.rows.Length(i);
    const int64_t n = tiling_.columns.Length(j);
    const int64_t k = tiling_.depth.Length(p);
    step = std::make_unique<Step>(Step{{problem_.a, m, k, TileView::kIn},
                                       {problem_.b, k, n, TileView::kIn},
                                       {problem_.c, m, n, TileView::kOut},
                                       TileView(problem_.c, m, n, TileView::kIn).copy});
    ABSL_ASSIGN_OR_RETURN(step->product,
                          PrepareDnnlMatmul(step->a.layout, step->b.layout, step->c.layout,
                                            p > 0 || problem_.accumulate));
    return absl::OkStatus();
  }

  void Clear(std::byte* c, int64_t i, int64_t j) const {
    for (int64_t row = 0; row < tiling_.rows.Length(i); ++row) {
      std::memset(c + ByteOffset(problem_.c, row, 0), 0,
                  tiling_.columns.Length(j) * SizeOf(problem_.c.dtype));
    }
  }

  Gemm::Problem problem_;
  Tiling tiling_;
  std::array<std::unique_ptr<Step>, 16> steps_;
};

int64_t Gemm::ScratchBytes(const Problem& problem) {
  const Tiling tiling(problem);
  return tiling.dnnl_at +
         DnnlScratchBound(tiling.rows.size, tiling.columns.size, tiling.depth.size);
}

absl::StatusOr<Gemm> Gemm::Create(const Problem& problem) {
  auto tiled = std::make_shared<TiledProduct>(problem);
  ABSL_RETURN_IF_ERROR(tiled->Prepare());
  Gemm gemm;
  gemm.tiled_ = std::move(tiled);
  return gemm;
}

int64_t Gemm::tiles() const { return tiled_->tiles(); }

void Gemm::RunTile(const KernelContext& context, int64_t tile, const Matrices& matrices) const {
  tiled_->Run(context, tile, matrices);
}

void Gemm::Run(const KernelContext& context, const Matrices& matrices) const {
  for (int64_t tile = 0; tile < tiles(); ++tile) RunTile(context, tile, matrices);
}

}  // namespace plait::internal::cpu
