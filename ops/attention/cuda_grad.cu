// With the weights p, a score's gradient is ds = p (dy · v - y · dy). Then dq = scale ds k,
// dk = scale dsᵀ q and dv = pᵀ dy. The queries' and the keys' gradients each take a sweep that
// computes ds, since a single sweep would have to add one of them atomically.
#include "plait/ops/attention/sweep.cuh"

namespace plait::internal {
namespace cuda::attention {
namespace {

struct TermsArguments {
  int64_t count, width;
  Indexer<3> starts;  // It finds a query's y, dy and fold.
  AnyRows y, dy;
  const float* folds;
  Pack<float, 4>* terms;
};

constexpr int kLanesPerQuery = 8;

__global__ void FindQueryTerms(const __grid_constant__ TermsArguments a) {
  constexpr int kPack = AnyRows::kPacked;
  ForEachTask(a.count, [&](int64_t query, bool real) {
    const auto starts = a.starts(query);
    float mean = 0;
    ForEachInTeam(CeilDiv(a.width, kPack), [&](int64_t pack) {
      const int64_t column = pack * kPack;
      mean += Dot(a.y.Read<float, kPack>(starts[0] + column, a.width - column),
                  a.dy.Read<float, kPack>(starts[1] + column, a.width - column));
    });
    mean = FoldLanes(mean, kLanesPerQuery, Plus());
    if (!real || threadIdx.x != 0) return;
    const float largest = a.folds[starts[2]], total = a.folds[starts[2] + 1];
    Store(a.terms + query, total == 0 ? Pack<float, 4>{{kInfinity}}
                                      : Pack<float, 4>{{largest, Reciprocal(total), mean}});
  });
}

// Holds a tile's p and ds, both times `kWeightLift`.
template <class Scores>
struct Differentiated {
  Scores weights, gradients;
};

template <class T, int kWidth, Pass kPass>
__device__ auto Differentiate(const Sweep<T, kWidth, kPass>& sweep, bool careful) {
  Differentiated tile{sweep.MaskedScores(), sweep.Dots(kCarrying)};
  const auto differentiate = [&](bool selects) {
    tile.weights.ForEach([&](int i, int j, float& weight) {
      const QueryTerms terms = sweep.Terms(i, j);
      const bool hidden = weight == -kInfinity || terms.inverse == 0;
      float& gradient = tile.gradients.at[i][j];
      weight = BoundedExp(weight - terms.largest) * (terms.inverse * kWeightLift<T>);
      gradient = weight * (gradient - terms.mean);
      if (selects && hidden) weight = gradient = 0;
    });
  };
  // Two calls keep the selection out of the usual loop.
  careful ? differentiate(true) : differentiate(false);
  return tile;
}

// Holds sums of rows times ds. In f16, ds may overflow or underflow though the sums do not. So each
// row of ds is divided by a power of two, which follows the row's largest magnitude so far.
template <class T, class Sums>
struct ScaledSums {
  static constexpr bool kScales = std::is_same_v<T, __half>;

  __device__ ScaledSums() {
    Sums::ForEachRow([&](int i) { units[i] = kScales ? 0x1p-60F : 1; });
  }

  template <class Scores>
  __device__ void Rescale(Scores& gradients) {
    constexpr uint32_t kExponent = 0x7F800000, kTwiceBias = 0x7F000000;
    if constexpr (kScales) {
      Sums::ForEachRow([&](int i) {
        float peak = 0;
        gradients.ForEachIn(i, [&](float value) { peak = fmaxf(peak, fabsf(value)); });
        peak = fminf(FoldLanes(peak, kQuad, Larger()), 0x1p70F);
        // The peak is then below 2^15 units.
        const uint32_t unit = __float_as_uint(fmaxf(units[i], peak * 0x1p-14F)) & kExponent;
        const float inverse = __uint_as_float(kTwiceBias - unit);
        gradients.ForEachIn(i, [&](float& value) { value *= inverse; });
        sums.ForEachIn(i, [&](float& sum) { sum *= units[i] * inverse; });
        units[i] = __uint_as_float(unit);
      });
    }
  }

  Sums sums;
  float units[Sums::kDown];
};

struct GradArguments {
  Problem problem;
  std::array<Operand, 2> outputs;  // They are dq alone, or dk and dv. A Role indexes them.
  bool accumulates;
  Tasks tasks;
};

template <class T, int kWidth, Pass kPass>
__global__ void __launch_bounds__(kThreads, 2)
    AttendBackward(const __grid_constant__ GradArguments a) {
  using Backward = Sweep<T, kWidth, kPass>;
  using Sums = Backward::Sums;
  constexpr bool kOwnsKeys = Backward::kOwnsKeys;
  const Problem& p = a.problem;
  Backward::ForEachCorner(p, a.tasks, [&](const Corner& corner) {
    ScaledSums<T, Sums> scoring;
    Sums dv;
    WithCareIfNeeded([&](bool careful) {
      scoring = {};
      dv = {};
      const int64_t heads = kOwnsKeys ? p.group : 1;
      PLAIT_ROLLED
      for (int64_t head = corner.head * heads; head < (corner.head + 1) * heads; ++head) {
        Backward sweep(p, {corner.batch, head, corner.row, corner.column}, careful);
        sweep.Run(0, kOwnsKeys ? p.queries : p.keys, [&] {
          auto tile = Differentiate(sweep, careful);
          if constexpr (kOwnsKeys) sweep.AddWeighted(tile.weights, kCarrying, dv);
          scoring.Rescale(tile.gradients);
          sweep.AddWeighted(tile.gradients, kScoring, scoring.sums);
        });
      }
      return scoring.sums.IsFinite() && dv.IsFinite();
    });
    Sums& sums = scoring.sums;
    sums.ForEach(
        [&](int i, int, float& sum) { sum *= scoring.units[i] / kWeightLift<T> * p.scale; });
    PLAIT_ROLLED
    for (int role = kScoring; role <= (kOwnsKeys ? kCarrying : kScoring); ++role) {
      Results<Backward::kOwn, kWidth>::Of(sums, [&](int) {
        return a.accumulates ? 1.0F : 0.0F;
      }).template Write<T>(a.outputs[role], a.outputs[role], corner);
      sums.ForEach([&](int i, int j, float& sum) { sum = dv.at[i][j] / kWeightLift<T>; });
    }
  });
}

struct BiasGradArguments {
  Problem problem;
  Operand out;
  // Each result sums this many batches and heads, which is either 1 or all.
  int64_t batches, heads;
  int64_t key_tiles;
  Divisor by_key_tiles;
  Tasks tasks;  // A block is a tile of the result.
};

// Writes a tile of a bias's gradient, summed over the queries or the keys if it has only one.
template <int kRows, int kColumns>
__device__ void WriteBiasGrad(const Operand& out, const Corner& corner,
                              Fragment<kRows, kColumns>& sums) {
  const auto& tile = Results<kRows, kColumns>::Of(sums, [](int) { return 0.0F; }).tile;
  const int height = out.rows == 1 ? kRows : 1, width = out.columns == 1 ? kColumns : 1;
  ForEachInTeam(kRows * kColumns, [&](int index) {
    const int row = index / kColumns, column = index % kColumns;
    if (corner.row + row >= out.rows || corner.column + column >= out.columns) return;
    float sum = 0;
    PLAIT_ROLLED
    for (int i = row; i < row + height; ++i) {
      PLAIT_ROLLED
      for (int j = column; j < column + width; ++j) sum += tile.at[i][j];
    }
    out.At<float>(corner)[row * out.strides[2] + column] = sum;
  });
}

template <class T>
using BiasSweep = Sweep<T, kWidest<T>, Pass::kQueryGrad>;

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    SumBiasGrad(const __grid_constant__ BiasGradArguments a) {
  constexpr int kOwn = BiasSweep<T>::kOwn, kStep = BiasSweep<T>::kStep;
  const Problem& p = a.problem;
  ForEachBlockTask(a.tasks.count, [&](int64_t task) {
    Corner corner = a.tasks[task];
    const int64_t band = corner.row / a.by_key_tiles;
    corner.column = (corner.row - band * a.key_tiles) * kStep;
    corner.row = band * kOwn;
    const int64_t query_end = a.out.rows == 1 ? p.queries : corner.row + 1;
    const int64_t key_end = a.out.columns == 1 ? p.keys : corner.column + 1;
    typename BiasSweep<T>::Scores sums;
    for (int64_t batch = corner.batch; batch < corner.batch + a.batches; ++batch) {
      for (int64_t head = corner.head; head < corner.head + a.heads; ++head) {
        for (int64_t query = corner.row; query < query_end; query += kOwn) {
          BiasSweep<T> sweep(p, {batch, head, query, 0}, /*careful=*/false);
          sweep.Run(corner.column, key_end, [&] {
            Differentiate(sweep, /*careful=*/true).gradients.ForEach([&](int i, int j, float ds) {
              sums.at[i][j] += ds / kWeightLift<T>;
            });
          });
        }
      }
    }
    WriteBiasGrad(a.out, corner, sums);
  });
}

// Describes a gradient's problem, whose QueryTerms are in the scratch.
class GradProblem {
 public:
  using enum AttentionParameters::Input;

  GradProblem(const AttentionParameters& parameters, const Signature& signature, Setup& setup)
      : problem_(parameters, signature) {
    const Layout &y = signature.inputs[kResult], &dy = signature.inputs[kResultGradient];
    const Layout terms =
        Layout::Dense(DType::kF32, {problem_.batches, problem_.heads, problem_.queries, 4});
    setup.NeedScratch(terms.bytes());
    problem_.of_queries[kCarrying] = Operand(dy);
    problem_.terms = Operand(terms);
    terms_ = {
        terms.Leading(3).size(), y.shape[3],
        Indexer<3>(std::array{y.Leading(3), dy.Leading(3), signature.inputs[kFolds].Leading(3)}),
        AnyRows(y), AnyRows(dy)};
  }

  const Problem& unbound() const { return problem_; }

  // Queues the kernel that finds the terms, and returns the problem with its addresses.
  Problem Start(const Stream& stream) const {
    constexpr int kQueriesPerBlock = Grid().width / kLanesPerQuery;
    TermsArguments terms = terms_;
    terms.y.Bind(stream.input(kResult));
    terms.dy.Bind(stream.input(kResultGradient));
    terms.folds = stream.input<float>(kFolds);
    terms.terms = stream.scratch<Pack<float, 4>>();
    stream.Launch(FindQueryTerms,
                  {CeilDiv(terms.count, kQueriesPerBlock), kLanesPerQuery, kQueriesPerBlock},
                  terms);
    Problem bound = problem_;
    bound.Bind(stream);
    bound.of_queries[kCarrying].Bind(stream.input(kResultGradient));
    bound.terms.Bind(stream.scratch());
    return bound;
  }

 private:
  Problem problem_;
  TermsArguments terms_;
};

// Returns a function that launches one pass, unless nothing needs its outputs.
template <Pass kPass>
auto PreparePass(const AttentionGradKernel& kernel, const Signature& signature,
                 const Problem& problem) {
  constexpr int kFirst = kPass == Pass::kQueryGrad ? 0 : 1;
  constexpr int kOutputs = kPass == Pass::kQueryGrad ? 1 : 2;
  GradArguments a{.problem = problem, .accumulates = kernel.accumulates};
  for (int i = 0; i < kOutputs; ++i) a.outputs[i] = Operand(signature.outputs[kFirst + i]);
  const auto [function, grid] = WithTiles(problem, [&]<class T, int kWidth>() {
    using Backward = Sweep<T, kWidth, kPass>;
    if (a.outputs[0].rows + a.outputs[1].rows > 0) a.tasks = Backward::TasksOf(problem);
    return std::pair(&AttendBackward<T, kWidth, kPass>, Backward::GridOf(problem, a.tasks));
  });
  return [=](const Stream& stream, const Problem& started) {
    GradArguments bound = a;
    bound.problem = started;
    for (int i = 0; i < kOutputs; ++i) bound.outputs[i].Bind(stream.output(kFirst + i));
    stream.Launch(function, grid, bound);
  };
}

KernelFn PrepareBiasGrad(const GradProblem& problem, const Layout& out) {
  const Problem& p = problem.unbound();
  BiasGradArguments a{p, Operand(out), out.shape[0] == 1 ? p.batches : 1,
                      out.shape[1] == 1 ? p.heads : 1};
  const auto [function, grid] = WithFloatType(p.of_queries[kScoring].dtype, [&]<class T>(T) {
    a.key_tiles = CeilDiv(out.shape[3], BiasSweep<T>::kStep);
    a.by_key_tiles = Divisor(a.key_tiles);
    a.tasks =
        Tasks(out.shape[0], out.shape[1], CeilDiv(out.shape[2], BiasSweep<T>::kOwn) * a.key_tiles);
    return std::pair(&SumBiasGrad<T>, BiasSweep<T>::GridOf(p, a.tasks));
  });
  return [=](const Stream& stream) {
    BiasGradArguments bound = a;
    bound.problem = problem.Start(stream);
    bound.out.Bind(stream.output(0));
    stream.Launch(function, grid, bound);
  };
}

}  // namespace
}  // namespace cuda::attention

cuda::KernelFn AttentionGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  namespace attention = cuda::attention;
  using enum attention::Pass;
  const attention::GradProblem problem(*this, signature, setup);
  const auto queries = attention::PreparePass<kQueryGrad>(*this, signature, problem.unbound());
  const auto keys = attention::PreparePass<kKeyGrad>(*this, signature, problem.unbound());
  return [=](const cuda::Stream& stream) {
    const attention::Problem started = problem.Start(stream);
    queries(stream, started);
    keys(stream, started);
  };
}

cuda::KernelFn AttentionBiasGradKernel::ForCuda(const Signature& signature,
                                                cuda::Setup& setup) const {
  return cuda::attention::PrepareBiasGrad({*this, signature, setup}, signature.outputs[0]);
}

}  // namespace plait::internal
