// With the weights p, a score's gradient is ds = p (dy · v - y · dy). Then dq = scale ds k,
// dk = scale dsᵀ q and dv = pᵀ dy. The queries' and the keys' gradients each take a sweep that
// computes ds, since a single sweep would have to add one of them atomically.
#include "plait/ops/attention/sweep.cuh"

namespace plait::internal {
namespace cuda::tiled::attention {
namespace {

struct TermsArguments {
  int64_t count, width;
  Indexer<3> starts;  // It finds a query's y, dy and fold.
  AnyRows y, dy;
  const float* folds;
  Pack<float, 4>* terms;
  float moderate, lift_bits;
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
    const float offset = fabsf(largest) <= a.moderate
                             ? fmaf(largest, -kLog2E, a.lift_bits - log2f(total))
                             : std::numeric_limits<float>::quiet_NaN();
    Store(a.terms + query, total == 0 ? Pack<float, 4>{{-kInfinity}}
                                      : Pack<float, 4>{{offset, mean, largest, Reciprocal(total)}});
  });
}

// A careful sweep gives a hidden entry the weight -0.
__device__ bool IsHidden(float weight) { return __float_as_uint(weight) == __float_as_uint(-0.0F); }

// Finds a tile's p and ds, both times `kWeightLift`. Without care, a query that is not moderate
// gives NaNs, which lead to a careful sweep. f32 has no moderate queries, so it always takes care
// here.
template <class T, class Backward>
class Derivatives {
 public:
  using Scores = Backward::Scores;

  __device__ Derivatives(const Backward& sweep, bool careful)
      : sweep_(sweep), careful_(careful || !kIsHalf<T>) {}

  // Turns q · k into p, and returns dy · v.
  __device__ Scores Weigh(Scores& weights, float scale) const {
    sweep_.Score(weights);
    return sweep_.Dots(kCarrying, [&] {
      ForEach(weights, [&](bool careful, int, int, const QueryTerms& terms, float& weight) {
        const float score = weight;
        weight = Exp2(fmaf(score, scale * kLog2E, terms.offset));
        if (!careful) return;
        const float exact =
            BoundedExp(score * scale - terms.largest) * (terms.inverse * kWeightLift<T>);
        weight = std::isnan(terms.offset) ? exact : weight;
        weight = score == -kInfinity || terms.inverse == 0 ? -0.0F : weight;
      });
    });
  }

  // Turns dy · v into ds.
  __device__ void Differentiate(const Scores& weights, Scores& gradients) const {
    ForEach(gradients, [&](bool careful, int i, int j, const QueryTerms& terms, float& gradient) {
      const float weight = weights.at[i][j];
      gradient = weight * (gradient - terms.mean);
      if (careful && IsHidden(weight)) gradient = 0;
    });
  }

 private:
  // Two calls keep the selections out of the usual loop.
  template <class Visit>
  __device__ void ForEach(Scores& values, const Visit& visit) const {
    const auto all = [&](bool careful) {
      const QueryTerms* terms = sweep_.FirstTerms();
      values.ForEach([&](int i, int j, float& value) {
        visit(careful, i, j, terms[Backward::Query(i, j)], value);
      });
    };
    careful_ ? all(true) : all(false);
  }

  const Backward& sweep_;
  bool careful_;
};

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
__global__ void __launch_bounds__(kThreads, Sweep<T, kWidth, kPass>::kResidentBlocks)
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
      const int heads = kOwnsKeys ? p.group : 1;
      PLAIT_ROLLED
      for (int head = corner.head * heads; head < (corner.head + 1) * heads; ++head) {
        Backward sweep(p, {corner.batch, head, corner.row, corner.column}, careful);
        const Derivatives<T, Backward> derivatives(sweep, careful);
        sweep.Run(0, kOwnsKeys ? p.queries : p.keys, [&](auto& weights) {
          auto gradients = derivatives.Weigh(weights, p.late_scale);
          const auto differentiate = [&] { derivatives.Differentiate(weights, gradients); };
          if constexpr (kOwnsKeys) {
            sweep.TakeCare(
                weights, [](float weight) { return IsHidden(weight) ? 0.0F : 1.0F; }, kCarrying,
                dv);
            sweep.AddWeighted(weights, kCarrying, dv, [](int) {}, differentiate);
          } else {
            differentiate();
          }
          scoring.Rescale(gradients);
          sweep.TakeCare(gradients, std::identity(), kScoring, scoring.sums);
          sweep.AddWeighted(gradients, kScoring, scoring.sums, [](int) {}, [] {});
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
  int batches, heads;
  int key_tiles;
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
using BiasSweep = Sweep<T, kWidest<T>, Pass::kQueryGrad, /*kWgmma=*/false>;

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    SumBiasGrad(const __grid_constant__ BiasGradArguments a) {
  constexpr int kOwn = BiasSweep<T>::kOwn, kStep = BiasSweep<T>::kStep;
  const Problem& p = a.problem;
  a.tasks.ForEach([&](Corner corner) {
    const int band = corner.row / a.key_tiles;
    corner.column = (corner.row - band * a.key_tiles) * kStep;
    corner.row = band * kOwn;
    const int query_end = a.out.rows == 1 ? p.queries : corner.row + 1;
    const int key_end = a.out.columns == 1 ? p.keys : corner.column + 1;
    typename BiasSweep<T>::Scores sums;
    for (int batch = corner.batch; batch < corner.batch + a.batches; ++batch) {
      for (int head = corner.head; head < corner.head + a.heads; ++head) {
        for (int query = corner.row; query < query_end; query += kOwn) {
          BiasSweep<T> sweep(p, {batch, head, query, 0}, /*careful=*/false);
          const Derivatives<T, BiasSweep<T>> derivatives(sweep, /*careful=*/true);
          sweep.Run(corner.column, key_end, [&](auto& weights) {
            auto gradients = derivatives.Weigh(weights, p.late_scale);
            derivatives.Differentiate(weights, gradients);
            gradients.ForEach(
                [&](int i, int j, float ds) { sums.at[i][j] += ds / kWeightLift<T>; });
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
      : problem_(parameters, signature, setup, TermsOf(signature).bytes()) {
    const Layout &y = signature.inputs[kResult], &dy = signature.inputs[kResultGradient];
    const Layout terms = TermsOf(signature);
    setup.NeedScratch(terms.bytes());
    problem_.of_queries[kCarrying] = Factor(dy);
    problem_.terms = Operand(terms);
    terms_ = {
        terms.Leading(3).size(), y.shape[3],
        Indexer<3>(std::array{y.Leading(3), dy.Leading(3), signature.inputs[kFolds].Leading(3)}),
        AnyRows(y), AnyRows(dy)};
    WithFloatType(y.dtype, [&]<class T>(T) {
      terms_.moderate = kModerate<T>;
      terms_.lift_bits = kLiftBits<T>;
    });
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
    bound.Start(stream);
    bound.of_queries[kCarrying].Bind(stream, stream.input(kResultGradient));
    bound.terms.Bind(stream.scratch());
    return bound;
  }

 private:
  static Layout TermsOf(const Signature& signature) {
    const Shape& q = signature.inputs[kQueries].shape;
    return Layout::Dense(DType::kF32, {q[0], q[1], q[2], 4});
  }

  Problem problem_;
  TermsArguments terms_;
};

// Returns a function that launches one pass, unless nothing needs its outputs.
template <Pass kPass>
auto PreparePass(const AttentionGradKernel& kernel, const Signature& signature,
                 const Problem& problem, const Gpu& gpu) {
  constexpr int kFirst = kPass == Pass::kQueryGrad ? 0 : 1;
  constexpr int kOutputs = kPass == Pass::kQueryGrad ? 1 : 2;
  GradArguments a{.problem = problem, .accumulates = kernel.accumulates};
  for (int i = 0; i < kOutputs; ++i) a.outputs[i] = Operand(signature.outputs[kFirst + i]);
  const auto [function, grid] = WithTiles(problem, [&]<class T, int kWidth>() {
    using Backward = Sweep<T, kWidth, kPass>;
    if (a.outputs[0].rows + a.outputs[1].rows > 0) a.tasks = Backward::TasksOf(problem, gpu);
    return std::pair(&AttendBackward<T, kWidth, kPass>, Backward::GridOf(problem, a.tasks, gpu));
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
    a.key_tiles = static_cast<int>(CeilDiv(out.shape[3], BiasSweep<T>::kStep));
    a.tasks =
        Tasks(out.shape[0], out.shape[1], CeilDiv(out.shape[2], BiasSweep<T>::kOwn) * a.key_tiles);
    return std::pair(&SumBiasGrad<T>,
                     Grid{a.tasks.count, kThreads, 1, BiasSweep<T>::SharedBytes(p)});
  });
  return [=](const Stream& stream) {
    BiasGradArguments bound = a;
    bound.problem = problem.Start(stream);
    bound.out.Bind(stream.output(0));
    stream.Launch(function, grid, bound);
  };
}

}  // namespace
}  // namespace cuda::tiled::attention

cuda::KernelFn AttentionGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  namespace attention = cuda::tiled::attention;
  using enum attention::Pass;
  const attention::GradProblem problem(*this, signature, setup);
  const auto queries =
      attention::PreparePass<kQueryGrad>(*this, signature, problem.unbound(), setup.gpu);
  const auto keys =
      attention::PreparePass<kKeyGrad>(*this, signature, problem.unbound(), setup.gpu);
  return [=](const cuda::Stream& stream) {
    const attention::Problem started = problem.Start(stream);
    queries(stream, started);
    keys(stream, started);
  };
}

cuda::KernelFn AttentionBiasGradKernel::ForCuda(const Signature& signature,
                                                cuda::Setup& setup) const {
  return cuda::tiled::attention::PrepareBiasGrad({*this, signature, setup}, signature.outputs[0]);
}

}  // namespace plait::internal
