#include "plait/ops/attention/sweep.cuh"

namespace plait::internal {
namespace cuda::tiled::attention {
namespace {

struct ForwardArguments {
  Problem problem;
  Operand y, folds;
  Operand earlier_sums, earlier_folds;  // These are empty unless the launch resumes.
  bool finishes, clears_nan;
  float empty_value;
  Tasks tasks;
};

struct Fold {
  float largest = kLowest;
  float total = 0;
};

__device__ Fold EarlierFold(const ForwardArguments& a, const Corner& corner, int row) {
  if (corner.row + row >= a.earlier_folds.rows) return {};
  const float* fold = a.earlier_folds.At<float>({corner.batch, corner.head, corner.row + row, 0});
  return {fold[0], fold[1]};
}

// Turns a band's scores into weights, relative to the largest score of each row so far. A thread's
// total covers only its own columns. Like the sums, it is `kWeightLift` times too large.
template <class T, class Scores, class Sums>
__device__ void FoldBand(Scores& scores, int band, float scale, Fold* folds, Sums& sums) {
  const auto for_each_row = [&](const auto& visit) {
    Unrolled<2>([&](int n) { visit(band + n); });
  };
  bool moderate = true;
  for_each_row([&](int i) {
    float peak = -kInfinity;
    scores.ForEachIn(i, [&](float score) { peak = fmaxf(peak, score); });
    const float largest = fmaxf(folds[i].largest, FoldLanes(peak, kQuad, Larger()) * scale);
    const float decay = BoundedExp(folds[i].largest - largest);
    // An infinite sum stays so, however little it weighs.
    const float factor = fmaxf(decay, std::numeric_limits<float>::denorm_min());
    sums.ForEachIn(i, [&](float& sum) { sum *= factor; });
    folds[i] = {largest, folds[i].total * decay};
    moderate = moderate && fabsf(largest) <= kModerate<T>;
  });
  if (__any_sync(kAllLanes, !moderate)) {
    for_each_row([&](int i) {
      const bool shifts = fabsf(folds[i].largest) > kModerate<T>;
      const float factor = shifts ? scale : 1, shift = shifts ? folds[i].largest : 0;
      scores.ForEachIn(i, [&](float& score) { score = score * factor - shift; });
    });
  }
  for_each_row([&](int i) {
    const bool shifted = fabsf(folds[i].largest) > kModerate<T>;
    const float slope = shifted ? kLog2E : scale * kLog2E;
    const float offset = fmaf(shifted ? 0 : folds[i].largest, -kLog2E, kLiftBits<T>);
    scores.ForEachIn(
        i, [&](float& score) { folds[i].total += score = Exp2(fmaf(score, slope, offset)); });
  });
}

// Merges the sums with those of earlier launches, and writes the results.
template <class T, int kRows, int kWidth>
__device__ void Finish(const ForwardArguments& a, const Corner& corner, Fold* folds,
                       Fragment<kRows, kWidth>& sums) {
  using Sums = Fragment<kRows, kWidth>;
  float kept[Sums::kDown];
  Sums::ForEachRow([&](int i) {
    const Fold earlier = EarlierFold(a, corner, Sums::Row(i));
    const float largest = fmaxf(earlier.largest, folds[i].largest);
    const float decay = BoundedExp(earlier.largest - largest);
    const float share = BoundedExp(folds[i].largest - largest) / kWeightLift<T>;
    const float total =
        fmaf(earlier.total, decay, FoldLanes(folds[i].total, kQuad, Plus()) * share);
    const bool empty = a.finishes && (total == 0 || (a.clears_nan && total != total));
    const float factor = a.finishes ? Reciprocal(total) : 1;
    sums.ForEachIn(i, [&](float& sum) { sum = empty ? a.empty_value : sum * (share * factor); });
    kept[i] = empty ? 0 : decay * factor;
    folds[i] = empty ? Fold() : Fold{largest, total};
  });
  Results<kRows, kWidth>::Of(sums, [&](int i) {
    return kept[i];
  }).template Write<T>(a.y, a.earlier_sums, corner);
  // The folds may replace the earlier ones, which every slice needs.
  if (corner.column + kWidth < a.problem.width || Lane() % kQuad != 0) return;
  Sums::ForEachRow([&](int i) {
    if (const int row = corner.row + Sums::Row(i); row < a.folds.rows) {
      float* fold = a.folds.At<float>({corner.batch, corner.head, row, 0});
      fold[0] = folds[i].largest;
      fold[1] = folds[i].total;
    }
  });
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, Sweep<T, kWidth, Pass::kForward>::kResidentBlocks)
    Attend(const __grid_constant__ ForwardArguments a) {
  using Forward = Sweep<T, kWidth, Pass::kForward>;
  using Sums = Forward::Sums;
  Forward::ForEachCorner(a.problem, a.tasks, [&](const Corner& corner) {
    Sums sums;
    Fold folds[Sums::kDown];
    WithCareIfNeeded([&](bool careful) {
      sums = {};
      Sums::ForEachRow([&](int i) { folds[i] = {}; });
      Forward sweep(a.problem, corner, careful);
      sweep.Run(0, a.problem.keys, [&](auto& weights) {
        sweep.Score(weights);
        sweep.TakeCare(
            weights, [](float score) { return score == -kInfinity ? 0.0F : 1.0F; }, kCarrying,
            sums);
        const auto fold = [&](int i) {
          FoldBand<T>(weights, i, a.problem.late_scale, folds, sums);
        };
        sweep.AddWeighted(weights, kCarrying, sums, fold, [] {});
      });
      return sums.IsFinite();
    });
    Finish<T>(a, corner, folds, sums);
  });
}

KernelFn PrepareForward(const AttentionKernel& kernel, const Signature& signature, Setup& setup) {
  constexpr int kEarlierSums = AttentionKernel::kMask + 1, kEarlierFolds = kEarlierSums + 1;
  ForwardArguments a{
      .problem = Problem(kernel, signature, setup),
      .y = Operand(signature.outputs[0]),
      .folds = Operand(signature.outputs[1]),
      .earlier_sums = kernel.resumes ? Operand(signature.inputs[kEarlierSums]) : Operand(),
      .earlier_folds = kernel.resumes ? Operand(signature.inputs[kEarlierFolds]) : Operand(),
      .finishes = kernel.finishes,
      .clears_nan = kernel.clears_nan,
      .empty_value = kernel.empty_is_nan ? std::numeric_limits<float>::quiet_NaN() : 0};
  const auto [function, grid] = WithTiles(a.problem, [&]<class T, int kWidth>() {
    using Forward = Sweep<T, kWidth, Pass::kForward>;
    a.tasks = Forward::TasksOf(a.problem, setup.gpu);
    return std::pair(&Attend<T, kWidth>, Forward::GridOf(a.problem, a.tasks, setup.gpu));
  });
  return [=](const Stream& stream) {
    ForwardArguments bound = a;
    bound.problem.Start(stream);
    bound.y.Bind(stream.output(0));
    bound.folds.Bind(stream.output(1));
    if (kernel.resumes) {
      bound.earlier_sums.Bind(stream.input(kEarlierSums));
      bound.earlier_folds.Bind(stream.input(kEarlierFolds));
    }
    stream.Launch(function, grid, bound);
  };
}

}  // namespace
}  // namespace cuda::tiled::attention

cuda::KernelFn AttentionKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  return cuda::tiled::attention::PrepareForward(*this, signature, setup);
}

}  // namespace plait::internal
