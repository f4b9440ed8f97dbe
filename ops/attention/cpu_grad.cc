// Computes attention's gradients on the CPU. With weights P = softmax(S), a score's gradient is
// dS = P (dP - delta), where dP = dy v^T and delta is each query's sum of dy times y.
#include <algorithm>
#include <array>
#include <numeric>

#include "plait/ops/attention/kernels.h"
#include "plait/runtime/cpu/wavefront.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/attention/cpu_grad.cc"
#include <hwy/foreach_target.h>

#include "plait/ops/attention/scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// Computes the weights and the gradients of the scores again, one tile at a time.
class ScoreGradients {
 public:
  struct Tiles {
    Tile weights;
    Tile gradients;
  };

  ScoreGradients(const AttentionShapes& shapes, TileArena& arena)
      : scores(shapes, arena),
        q(arena.New(scores.queries().columns, shapes.key_width)),
        dy(arena.New(q.rows, shapes.value_width)),
        transposed_dy_(scores.NewPerQuery(arena, shapes.value_width)),
        y_(arena.New(shapes.value_width, kPanel)),
        folds_(scores.NewPerQuery(arena, kFoldRows + 1)),
        gradients_(scores.NewLikeScores(arena)) {}

  void Start(const KernelContext& context, int64_t stack, int64_t begin, int64_t count) {
    using Input = ScoreTiles::Input;
    scores.Start(context, stack, begin, count);
    const auto load = [&](Input input, Tile rows, Tile transposed) {
      const bool finite = Load(scores.BlockIn(input), rows);
      ClearRowsFrom(count, rows);
      Transpose(rows.Rows(0, count), transposed);
      return finite;
    };
    finite_q = load(Input::kQueries, q, scores.queries());
    finite_dy = load(Input::kResultGradient, dy, transposed_dy_);
    LoadTransposed(scores.BlockIn(Input::kFolds), folds_.Rows(0, kFoldRows), scores.staging());
    for (int64_t panel = 0; panel < count; panel += kPanel) {
      LoadTransposed(scores.BlockIn(Input::kResult).Part(panel, kPanel), y_, scores.staging());
      for (int64_t j = 0; j < kPanel; j += kLanes) {
        // This is the order of dP's sum, so dS is exactly 0 for a query that sees one key.
        Vec delta = hn::Zero(kFloats);
        for (int64_t i = 0; i < y_.rows; ++i) {
          delta = hn::MulAdd(y_.Get(i, j), transposed_dy_.Get(i, panel + j), delta);
        }
        folds_.Set(kDelta, panel + j, delta);
      }
    }
  }

  Tiles Compute(int64_t key, int64_t strip) {
    const Tile weights = scores.Compute(key, strip);
    const Tile gradients = gradients_.Rows(0, weights.rows).Columns(0, weights.columns);
    if (weights.rows == 0) return {weights, gradients};
    Multiply(scores.values().Rows(0, weights.rows).Matrix(),
             transposed_dy_.Columns(strip, weights.columns), gradients);
    for (int64_t j = 0; j < weights.columns; j += kLanes) {
      const Vec largest = folds_.Get(kLargest, strip + j);
      const Vec delta = folds_.Get(kDelta, strip + j);
      const Vec factor = hn::Div(Splat(1), folds_.Get(kSum, strip + j));
      const Mask sees_keys = Differs(folds_.Get(kSum, strip + j), 0);
      for (int64_t i = 0; i < weights.rows; ++i) {
        const Vec score = weights.Get(i, j);
        const Mask seen = hn::And(sees_keys, Differs(score, -kInfinity));
        const Vec weight = hn::MaskedMul(seen, ExpBelow(score, largest), factor);
        weights.Set(i, j, weight);
        gradients.Set(i, j, hn::MaskedMul(seen, weight, hn::Sub(gradients.Get(i, j), delta)));
      }
    }
    return {weights, gradients};
  }

  ScoreTiles scores;
  const Tile q;
  const Tile dy;
  bool finite_q = true;
  bool finite_dy = true;

 private:
  static constexpr int64_t kDelta = kFoldRows;

  const Tile transposed_dy_;
  const Tile y_;
  const Tile folds_;  // Its last row holds delta.
  const Tile gradients_;
};

// A key's gradients are summed over the strips of a block, and then over the blocks, which start at
// query 0 and have a fixed size. A query's gradient is summed over the tiles of keys.
class BackwardTiles {
 public:
  BackwardTiles(const AttentionShapes& shapes, TileArena& arena)
      : shapes_(shapes),
        tiles_(shapes, arena),
        dq_(tiles_.scores.NewPerQuery(arena, shapes.key_width)),
        dk_(arena.New(tiles_.scores.keys().rows, shapes.key_width)),
        dv_(arena.New(dk_.rows, shapes.value_width)) {}

  void Run(const KernelContext& context, bool accumulates, const TileBlock& block, int64_t row) {
    ScoreTiles& scores = tiles_.scores;
    const int64_t begin = row * shapes_.block;
    const int64_t count = std::min(shapes_.block, shapes_.queries - begin);
    const StoreMode mode = accumulates || row > 0 ? StoreMode::kAdd : StoreMode::kOverwrite;
    const bool resumes = accumulates || block.first_column > 0;
    const int64_t first = block.first_column * kTileKeys;
    int64_t end = std::min(block.end_column * kTileKeys, shapes_.keys);
    scores.Start(context, block.grid, begin, count);
    if (mode == StoreMode::kAdd) end = std::min(end, scores.EndOfKeys(count));
    if (resumes && first >= end) return;

    tiles_.Start(context, block.grid, begin, count);
    const Tile dq = dq_.Columns(0, count);
    if (resumes && Wants(kDq)) {
      LoadTransposed(scores.BlockOut(kDq).ForReading(), dq, scores.staging());
    } else {
      Fill(dq, 0);
    }
    for (int64_t key = first; key < end && !context.stopped(); key += kTileKeys) {
      AddTile(key, count);
      const auto store = [&](Output output, Tile sums, float factor) {
        if (!Wants(output)) return;
        Store(sums, scores.KeysOf(shapes_.outputs[output], context.output(output), key), mode,
              factor);
      };
      store(kDk, dk_, shapes_.scale);
      store(kDv, dv_, 1);
    }
    if (Wants(kDq)) StoreTransposed(dq, scores.BlockOut(kDq), scores.staging());
  }

 private:
  enum Output : uint8_t { kDq, kDk, kDv };

  bool Wants(Output output) const { return shapes_.outputs[output].size() > 0; }

  void AddTile(int64_t key, int64_t count) {
    const ScoreTiles& scores = tiles_.scores;
    Fill(dk_, 0);
    Fill(dv_, 0);
    for (int64_t strip = 0; strip < count; strip += kStripQueries) {
      const auto [weights, gradients] = tiles_.Compute(key, strip);
      const int64_t width = weights.columns;
      if (weights.rows == 0) continue;
      if (Wants(kDv)) {
        AddWeighted(weights.Matrix(), tiles_.dy.Rows(strip, width), dv_, tiles_.finite_dy);
      }
      if (Wants(kDk)) {
        AddWeighted(gradients.Matrix(), tiles_.q.Rows(strip, width), dk_, tiles_.finite_q);
      }
      if (Wants(kDq)) {
        AddWeighted(scores.keys().Rows(0, weights.rows).Transposed(), gradients,
                    dq_.Columns(strip, width), scores.finite_keys());
      }
    }
  }

  const AttentionShapes& shapes_;
  ScoreGradients tiles_;
  const Tile dq_;  // It is transposed.
  const Tile dk_;
  const Tile dv_;
};

KernelFn PrepareBackward(const AttentionGradKernel& kernel, const Signature& signature) {
  return [accumulates = kernel.accumulates,
          shapes = AttentionShapes(kernel, signature)](const KernelContext& context) {
    Wavefront(context, shapes.stacks, CeilDiv(shapes.queries, shapes.block),
              CeilDiv(shapes.keys, kTileKeys), [&](const TileBlock& block, int lane) {
                TileArena arena(context.scratch<float>(lane));
                BackwardTiles tiles(shapes, arena);
                for (int64_t row = block.first_row; row < block.end_row; ++row) {
                  if (!context.stopped()) tiles.Run(context, accumulates, block, row);
                }
              });
  };
}

// The scores form a grid of cells: items, heads, blocks of queries, and spans of keys. A task owns
// one part of the bias's gradient, and adds to it in order all the cells that the part covers.
class BiasGradient {
 public:
  BiasGradient(const AttentionParameters& parameters, const Signature& signature)
      : shapes_(parameters, signature, /*stacks_heads=*/false),
        scores_(signature.inputs[AttentionParameters::kMask].shape),
        sums_(signature.outputs[0].Broadcast(scores_)) {
    for (int axis = 0; axis < Count(kCell); ++axis) {
      const int64_t cells = CeilDiv(scores_[axis], kCell[axis]);
      (signature.outputs[0].shape[axis] == 1 ? summed_ : kept_)[axis] = cells;
    }
  }

  void operator()(const KernelContext& context) const {
    std::fill_n(context.output<float>(0), shapes_.outputs[0].size(), 0.0F);
    context.ParallelFor(ElementCount(kept_), 1, [&](int64_t task, int64_t /*end*/, int lane) {
      TileArena arena(context.scratch<float>(lane));
      ScoreGradients tiles(shapes_, arena);
      for (int64_t term = 0; term < ElementCount(summed_) && !context.stopped(); ++term) {
        Index first{};
        int64_t kept = task;
        int64_t summed = term;
        for (int axis = Count(kCell) - 1; axis >= 0; --axis) {
          first[axis] = (kept % kept_[axis] + summed % summed_[axis]) * kCell[axis];
          kept /= kept_[axis];
          summed /= summed_[axis];
        }
        AddCell(context, first, tiles);
      }
    });
  }

 private:
  using Index = std::array<int64_t, 4>;

  static constexpr Index kCell = {1, 1, 4 * kStripQueries, 4 * kTileKeys};

  void AddCell(const KernelContext& context, const Index& first, ScoreGradients& tiles) const {
    const auto [item, head, begin, first_key] = first;
    const Shape& steps = sums_.strides;
    const int64_t count = std::min(kCell[2], shapes_.queries - begin);
    float* block = context.output<float>(0) + item * steps[0] + head * steps[1] + begin * steps[2];
    tiles.Start(context, item * scores_[1] + head, begin, count);
    for (int64_t key = first_key; key < first_key + kCell[3]; key += kTileKeys) {
      for (int64_t strip = 0; strip < count; strip += kStripQueries) {
        const Tile terms = tiles.Compute(key, strip).gradients;
        for (int64_t i = 0; i < terms.rows; ++i) {
          const float* row = terms.Row(i);
          float* to = block + strip * steps[2] + (key + i) * steps[3];
          if (steps[2] == 0) {
            *to += std::accumulate(row, row + terms.columns, 0.0F);
          } else {
            for (int64_t j = 0; j < terms.columns; ++j) to[j * steps[2]] += row[j];
          }
        }
      }
    }
  }

  AttentionShapes shapes_;
  Shape scores_;
  Layout sums_;  // This is the output, repeated along the axes that it sums.
  Index kept_ = {1, 1, 1, 1};
  Index summed_ = {1, 1, 1, 1};
};

KernelFn PrepareBiasGradient(const AttentionBiasGradKernel& kernel, const Signature& signature) {
  return BiasGradient(kernel, signature);
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {

int64_t AttentionGradKernel::ScratchBytes(const Signature& signature) {
  return BytesOf<cpu::HWY_NAMESPACE::BackwardTiles>(
      cpu::HWY_NAMESPACE::AttentionShapes({}, signature));
}

int64_t AttentionBiasGradKernel::ScratchBytes(const Signature& signature) {
  return BytesOf<cpu::HWY_NAMESPACE::ScoreGradients>(
      cpu::HWY_NAMESPACE::AttentionShapes({}, signature, /*stacks_heads=*/false));
}

PLAIT_DISPATCH_KERNEL_FN(AttentionGradKernel, PrepareBackward)
PLAIT_DISPATCH_KERNEL_FN(AttentionBiasGradKernel, PrepareBiasGradient)

}  // namespace plait::internal
#endif
