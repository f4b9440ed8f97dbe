// Computes attention's forward pass on the CPU, with a running softmax over tiles of keys.
#include <algorithm>
#include <limits>

#include "plait/ops/attention/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/attention/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/ops/attention/few_queries-inl.h"
#include "plait/ops/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// Returns the largest score in each lane of a column. Four chains hide the latency of a maximum.
HWY_INLINE Vec LargestOf(Tile scores, int64_t j) {
  Vec a = Splat(-kInfinity), b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 <= scores.rows; i += 4) {
    a = hn::Max(scores.Get(i, j), a);
    b = hn::Max(scores.Get(i + 1, j), b);
    c = hn::Max(scores.Get(i + 2, j), c);
    d = hn::Max(scores.Get(i + 3, j), d);
  }
  for (; i < scores.rows; ++i) a = hn::Max(scores.Get(i, j), a);
  return hn::Max(hn::Max(a, b), hn::Max(c, d));
}

// Replaces scores by exp(score - largest), and folds them into their queries' log-sum-exps. Where a
// query's largest score grows, its earlier `sums` shrink to match.
HWY_NOINLINE void Exponentiate(Tile scores, Tile folds, Tile sums) {
  for (int64_t j = 0; j < scores.columns; j += kLanes) {
    const Vec before = folds.Get(kLargest, j);
    const Vec largest = hn::Max(LargestOf(scores, j), before);
    Vec total = hn::Zero(kFloats);
    HWY_UNROLL(4)
    for (int64_t i = 0; i < scores.rows; ++i) {
      const Vec weight = ExpBelow(scores.Get(i, j), largest);
      scores.Set(i, j, weight);
      total = hn::Add(total, weight);
    }
    const Vec shrink = ExpBelow(before, largest);
    folds.Set(kLargest, j, largest);
    folds.Set(kSum, j, hn::MulAdd(folds.Get(kSum, j), shrink, total));
    if (hn::AllTrue(kFloats, hn::Eq(before, largest))) continue;
    for (int64_t i = 0; i < sums.rows; ++i) sums.Set(i, j, hn::Mul(sums.Get(i, j), shrink));
  }
}

void Normalise(const AttentionKernel& kernel, Tile folds, Tile sums) {
  const Vec empty = Splat(kernel.empty_is_nan ? std::numeric_limits<float>::quiet_NaN() : 0);
  for (int64_t j = 0; j < sums.columns; j += kLanes) {
    Vec total = folds.Get(kSum, j);
    if (kernel.clears_nan) folds.Set(kSum, j, total = hn::IfThenZeroElse(hn::IsNaN(total), total));
    const Mask sees_nothing = hn::Eq(total, hn::Zero(kFloats));
    const Vec factor = hn::Div(Splat(1), total);
    for (int64_t i = 0; i < sums.rows; ++i) {
      sums.Set(i, j, hn::IfThenElse(sees_nothing, empty, hn::Mul(sums.Get(i, j), factor)));
    }
  }
}

class ForwardTiles {
 public:
  ForwardTiles(const AttentionShapes& shapes, TileArena& arena)
      : shapes_(shapes),
        tiles_(shapes, arena),
        sums_(tiles_.NewPerQuery(arena, shapes.value_width)),
        folds_(tiles_.NewPerQuery(arena, kFoldRows)) {}

  void Run(const AttentionKernel& kernel, const KernelContext& context, int64_t stack,
           int64_t begin, int64_t count) {
    const Tile sums = sums_.Columns(0, count);
    const Tile folds = folds_.Columns(0, count);
    tiles_.Start(context, stack, begin, count);
    LoadTransposed(tiles_.BlockIn(kernel.kQueries), tiles_.queries(), tiles_.staging());
    if (kernel.resumes) {
      LoadTransposed(tiles_.BlockIn(kernel.kResult), sums, tiles_.staging());
      LoadTransposed(tiles_.BlockIn(kernel.kFolds), folds, tiles_.staging());
    } else {
      Fill(sums, 0);
      Fill(folds.Rows(kLargest, 1), std::numeric_limits<float>::lowest());
      Fill(folds.Rows(kSum, 1), 0);
    }

    for (int64_t key = 0; key < tiles_.EndOfKeys(count) && !context.stopped(); key += kTileKeys) {
      for (int64_t strip = 0; strip < count; strip += kStripQueries) {
        const Tile weights = tiles_.Compute(key, strip);
        if (weights.rows == 0) continue;
        const Tile own = sums.Columns(strip, weights.columns);
        Exponentiate(weights, folds.Columns(strip, weights.columns), own);
        const Tile values = tiles_.values().Rows(0, weights.rows);
        AddWeighted(values.Transposed(), weights, own, tiles_.finite_values(), tiles_.Upcoming());
      }
    }

    if (kernel.finishes) Normalise(kernel, folds, sums);
    StoreTransposed(sums, tiles_.BlockOut(0), tiles_.staging());
    if (shapes_.outputs[1].size() > 0) StoreTransposed(folds, tiles_.BlockOut(1), tiles_.staging());
  }

 private:
  const AttentionShapes& shapes_;
  ScoreTiles tiles_;
  const Tile sums_;  // It holds the weighted sums of the values, transposed.
  const Tile folds_;
};

KernelFn PrepareForward(const AttentionKernel& kernel, const Signature& signature) {
  const AttentionShapes shapes(kernel, signature);
  // That kernel adds up a score in one chain, which is the order of a product of one leaf.
  if (shapes.queries <= kLanes / 2 && shapes.key_width <= kProductLeaf) {
    return PrepareFewQueries(kernel, shapes);
  }
  // Each thread should get several blocks. Their size does not change any sum.
  const int64_t wanted = std::max(CeilDiv(shapes.queries, shapes.block),
                                  CeilDiv(int64_t{4} * signature.team, shapes.stacks));
  const int64_t size = RoundUp(CeilDiv(shapes.queries, wanted), kStripQueries);
  const int64_t blocks = CeilDiv(shapes.queries, size);
  const int64_t grain = GrainFor(CeilDiv(std::min(size, shapes.queries), kPanel) * shapes.keys *
                                 (shapes.key_width + shapes.value_width));
  return [=](const KernelContext& context) {
    context.ParallelFor(shapes.stacks * blocks, grain, [&](int64_t first, int64_t end, int lane) {
      TileArena arena(context.scratch<float>(lane));
      ForwardTiles tiles(shapes, arena);
      for (int64_t task = first; task < end; ++task) {
        // Under a causal mask the first queries have the least work, so they come last.
        const int64_t begin = (blocks - 1 - task % blocks) * size;
        tiles.Run(kernel, context, task / blocks, begin, std::min(size, shapes.queries - begin));
      }
    });
  };
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

int64_t AttentionKernel::ScratchBytes(const Signature& signature) {
  // Which of the two runs depends on the instruction set.
  const cpu::HWY_NAMESPACE::AttentionShapes shapes({}, signature);
  return std::max(BytesOf<cpu::HWY_NAMESPACE::ForwardTiles>(shapes),
                  BytesOf<cpu::HWY_NAMESPACE::FewQueries>(shapes));
}

PLAIT_DISPATCH_KERNEL_FN(AttentionKernel, PrepareForward)

}  // namespace plait::internal
#endif
