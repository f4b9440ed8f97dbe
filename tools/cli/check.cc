#include "plait/tools/cli/check.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include <absl/status/status_macros.h>
#include <absl/strings/str_format.h>

#include "plait/tools/cli/finite_difference.h"
#include "plait/tools/cli/format.h"
#include "plait/tools/cli/reference_graphs.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

enum class Verdict : uint8_t { kOk, kUnsure, kFailed };

struct Finding {
  Verdict verdict;
  double error;
  std::string detail;
};

double ToleranceFor(DType coarsest) {
  return coarsest == DType::kBF16 ? 5e-2 : coarsest == DType::kF16 ? 1e-2 : 1e-4;
}

absl::StatusOr<Finding> CompareIntegers(const Tensor& got, const Tensor& want) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> mesh, got.Values<int64_t>());
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> one, want.Values<int64_t>());
  const auto [a, b] = std::ranges::mismatch(mesh, one);
  if (a == mesh.end()) return Finding{Verdict::kOk, 0, "equal"};
  return Finding{Verdict::kFailed, 0,
                 absl::StrCat("element ", a - mesh.begin(), " is ", *a, ", not ", *b)};
}

absl::StatusOr<Finding> CompareFloats(const Tensor& got, const Tensor& want, double tolerance) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> mesh, got.Values<float>());
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> one, want.Values<float>());
  // This floor keeps the rounding error of a zero from counting as a large one.
  double scale = 0.01;
  double largest = 0;
  size_t worst = 0;
  for (size_t i = 0; i < one.size(); ++i) {
    if (std::isfinite(one[i])) scale = std::max<double>(scale, std::abs(one[i]));
    if (mesh[i] == one[i] || (std::isnan(mesh[i]) && std::isnan(one[i]))) continue;
    const double gap = std::abs(double{mesh[i]} - one[i]);
    if (gap <= largest) continue;
    largest = std::isnan(gap) ? HUGE_VAL : gap;
    worst = i;
  }
  const double error = largest / scale;
  const std::string detail = absl::StrFormat("error %.2g, tolerance %g", error, tolerance);
  if (error <= tolerance) return Finding{Verdict::kOk, error, detail};
  return Finding{
      Verdict::kFailed, error,
      absl::StrCat(detail, ": element ", worst, " is ", mesh[worst], ", not ", one[worst])};
}

// The sign of a zero counts, and the payload of a NaN does not.
absl::StatusOr<Finding> CompareBits(const Tensor& got, const Tensor& want) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> mesh, got.Values<float>());
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> one, want.Values<float>());
  const auto [a, b] = std::ranges::mismatch(mesh, one, [](float x, float y) {
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  });
  if (a == mesh.end()) return Finding{Verdict::kOk, 0, "the same bits"};
  return Finding{Verdict::kFailed, 0,
                 absl::StrFormat("element %d is %.9g, not %.9g", a - mesh.begin(), *a, *b)};
}

absl::StatusOr<Finding> Compare(const Tensor& got, const Tensor& want, double tolerance) {
  if (!IsFloat(got.dtype())) return CompareIntegers(got, want);
  return tolerance == 0 ? CompareBits(got, want) : CompareFloats(got, want, tolerance);
}

// Each element moves by about its own size, so that few of them cross a kink at zero. `uphill`
// gives them the signs of the gradient, which best reveals a wrong factor. Random signs reveal a
// missing term.
std::vector<double> Direction(const std::vector<float>& values, const std::vector<float>& gradient,
                              bool uphill) {
  std::mt19937 bits(uphill ? 1 : 2);
  std::uniform_real_distribution<double> spread(0.5, 1.5);
  std::vector<double> direction(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const bool negative = uphill && gradient[i] != 0 ? gradient[i] < 0 : bits() % 2 == 0;
    const double size = std::isfinite(values[i]) ? std::abs(values[i]) : 0;
    direction[i] = (negative ? -1 : 1) * spread(bits) * (values[i] == 0 ? 1 : size);
  }
  return direction;
}

// This is the function that a `grad` node differentiates: the sum of `of` times `seed`.
class Objective {
 public:
  static absl::StatusOr<Objective> For(const GradientRequest& request, const Graph& graph,
                                       const SessionOptions& settings, const RunOptions& run,
                                       TensorMap inputs) {
    ABSL_ASSIGN_OR_RETURN(Session session, Compile(Unperturbed(graph, request), settings));
    ABSL_ASSIGN_OR_RETURN(TensorMap values, session.WithoutUpdates().Run(inputs, run));
    ABSL_ASSIGN_OR_RETURN(session, Compile(Perturbed(graph, request, values), settings));
    inputs.insert(values.begin(), values.end());
    for (const std::string& var : request.wrt) {
      const Tensor& value = values.at(var);
      ABSL_ASSIGN_OR_RETURN(inputs[PerturbationOf(var)],
                            Tensor::Of(value.shape(), std::vector<float>(value.size())));
    }
    return Objective{request, run, session.WithoutUpdates(), std::move(inputs), std::move(values)};
  }

  // Compares gradient `index` of the request with finite differences along one direction.
  absl::StatusOr<Finding> Compare(size_t index, bool uphill) const {
    constexpr double kTolerance = 0.01;
    constexpr double kMaxUncertainty = 0.1;
    ABSL_ASSIGN_OR_RETURN(const auto at, values.at(request.wrt[index]).Values<float>());
    ABSL_ASSIGN_OR_RETURN(const auto gradient, values.at(request.out[index]).Values<float>());
    const std::vector<double> direction = Direction(at, gradient, uphill);
    double claimed = 0;
    double squares = 0;
    for (size_t i = 0; i < direction.size(); ++i) {
      claimed += gradient[i] * direction[i];
      squares += std::pow(gradient[i] * direction[i], 2);
    }
    ABSL_ASSIGN_OR_RETURN(const Estimate slope, SlopeAtZero([&](double step) {
                            return Evaluate(request.wrt[index], direction, step);
                          }));
    if (!std::isfinite(slope.uncertainty)) {
      return Finding{Verdict::kUnsure, 0, "the function is not finite here"};
    }
    const double scale = std::max({std::abs(slope.value), std::abs(claimed), std::sqrt(squares)});
    const double gap = std::abs(claimed - slope.value);
    const double margin = 3 * slope.uncertainty;
    const std::string detail =
        absl::StrFormat("slope %.5g, by differences %.5g ± %.2g", claimed, slope.value, margin);
    const bool agree = std::isfinite(claimed) && gap <= kTolerance * scale + margin;
    const bool sure = margin <= kMaxUncertainty * scale || (gap == 0 && scale == 0);
    return Finding{agree ? (sure ? Verdict::kOk : Verdict::kUnsure) : Verdict::kFailed,
                   gap == 0 ? 0 : gap / scale, detail};
  }

  // Returns the change of the objective when `var` moves by `step` times `direction`.
  absl::StatusOr<Estimate> Evaluate(const std::string& var, const std::vector<double>& direction,
                                    double step) const {
    if (step == 0) return Estimate{0, 0};
    std::vector<float> perturbation(direction.size());
    std::ranges::transform(direction, perturbation.begin(), [&](double d) { return d * step; });
    TensorMap fed = inputs;
    ABSL_ASSIGN_OR_RETURN(fed[PerturbationOf(var)],
                          Tensor::Of(values.at(var).shape(), std::move(perturbation)));
    ABSL_ASSIGN_OR_RETURN(const TensorMap outputs, session.Run(fed, run));
    double change = 0;
    double squares = 0;
    for (size_t i = 0; i < request.of.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(const auto before, values.at(request.of[i]).Values<float>());
      ABSL_ASSIGN_OR_RETURN(const auto after, outputs.at(request.of[i]).Values<float>());
      std::vector<float> seed = {1};
      if (!request.seeds.empty()) {
        ABSL_ASSIGN_OR_RETURN(seed, values.at(request.seeds[i]).Values<float>());
      }
      for (size_t j = 0; j < seed.size(); ++j) {
        if (seed[j] == 0 || (std::isinf(before[j]) && after[j] == before[j])) continue;
        change += seed[j] * (double{after[j]} - before[j]);
        squares += std::pow(double{seed[j]} * after[j], 2);
      }
    }
    return Estimate{change, std::numeric_limits<float>::epsilon() * std::sqrt(squares)};
  }

  const GradientRequest& request;
  const RunOptions& run;
  Session session;
  TensorMap inputs;
  TensorMap values;  // These are the outputs of the unperturbed graph.
};

// Reports a failure in either direction, and otherwise the more certain of the two findings.
absl::StatusOr<Finding> CheckGradient(const Objective& objective, size_t index) {
  ABSL_ASSIGN_OR_RETURN(Finding uphill, objective.Compare(index, /*uphill=*/true));
  ABSL_ASSIGN_OR_RETURN(const Finding random, objective.Compare(index, /*uphill=*/false));
  if (uphill.verdict == Verdict::kFailed) return uphill;
  return random.verdict == Verdict::kFailed || random.verdict < uphill.verdict ? random : uphill;
}

class Findings {
 public:
  void Add(const std::string& name, const std::string& against, const Finding& finding) {
    const auto verdict = static_cast<size_t>(finding.verdict);
    ++counts_[verdict];
    table_.push_back(
        {std::array{"ok", "unsure", "FAILED"}[verdict], name, against, finding.detail});
  }

  bool failed() const { return counts_.back() > 0; }

  Result Conclude(std::string_view remark) const {
    const auto [passed, unsure, failed] = counts_;
    return {absl::StrCat(Aligned(table_), remark, passed, " passed, ", unsure, " unsure, ", failed,
                         " failed\n"),
            failed > 0 ? kExitFailure : 0};
  }

 private:
  Table table_;
  std::array<int, 3> counts_{};
};

absl::StatusOr<TensorMap> RunOnce(const Graph& graph, const SessionOptions& settings,
                                  const TensorMap& inputs, const RunOptions& run) {
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, settings));
  return session.WithoutUpdates().Run(inputs, run);
}

// Returns the settings of a run on the mesh, or on one device, in this process alone.
SessionOptions Alone(SessionOptions settings, bool on_mesh) {
  settings.processes.reset();
  if (on_mesh) return settings;
  settings.devices.resize(1);
  settings.micro_batch = 0;
  settings.fully_shard = false;
  return settings;
}

// Runs both sides again with every var as an output, and describes the first that differs.
absl::StatusOr<std::string> FirstDifference(const Job& job, const TensorMap& inputs,
                                            const RunOptions& run,
                                            std::optional<double> tolerance) {
  const Graph graph = WithEveryVar(job.graph());
  ABSL_ASSIGN_OR_RETURN(const TensorMap on_mesh,
                        RunOnce(graph, Alone(job.settings(), true), inputs, run));
  ABSL_ASSIGN_OR_RETURN(const TensorMap on_one, RunOnce(graph.Copy({.unsharded = true}),
                                                        Alone(job.settings(), false), inputs, run));
  const std::vector<DType> coarsest = CoarsestTypes(graph);
  for (size_t i = 0; const std::string& name : graph.outputs()) {
    const double allowed = tolerance.value_or(ToleranceFor(coarsest[i++]));
    ABSL_ASSIGN_OR_RETURN(const Finding finding,
                          Compare(on_mesh.at(name), on_one.at(name), allowed));
    if (finding.verdict == Verdict::kOk) continue;
    return absl::StrCat("The first node that differs is ", name, ": ", finding.detail, "\n");
  }
  return "No node differs if every var is fetched, so the cause is in a fused operator.\n";
}

}  // namespace

absl::StatusOr<Result> Check(const Job& job, const RunOptions& run,
                             std::optional<double> tolerance) {
  ABSL_ASSIGN_OR_RETURN(std::optional<Session> session, Compile(job.graph(), job.settings()));
  ABSL_ASSIGN_OR_RETURN(const TensorMap inputs, job.ReadInputs());
  ABSL_ASSIGN_OR_RETURN(const TensorMap on_mesh, session->WithoutUpdates().Run(inputs, run));
  session.reset();
  if (!job.is_first_process()) return Result();

  SessionOptions settings = Alone(job.settings(), /*on_mesh=*/false);
  if (settings.reproducible) tolerance = 0;
  const Graph unsharded = job.graph().Copy({.unsharded = true});
  ABSL_ASSIGN_OR_RETURN(const TensorMap on_one, RunOnce(unsharded, settings, inputs, run));
  Findings findings;
  const std::vector<DType> coarsest = CoarsestTypes(job.graph());
  for (size_t i = 0; const std::string& name : job.graph().outputs()) {
    const double allowed = tolerance.value_or(ToleranceFor(coarsest[i++]));
    ABSL_ASSIGN_OR_RETURN(const Finding finding,
                          Compare(on_mesh.at(name), on_one.at(name), allowed));
    findings.Add(name, "one device", finding);
  }
  std::string culprit;
  if (findings.failed()) {
    const absl::StatusOr<std::string> first = FirstDifference(job, inputs, run, tolerance);
    culprit = first.value_or(
        absl::StrCat("The nodes cannot be compared: ", first.status().message(), "\n"));
  }

  settings.cuda.tf32 = false;
  for (const GradientRequest& request : GradientRequests(job.graph())) {
    ProgressBar progress("differences");
    ABSL_ASSIGN_OR_RETURN(const Objective objective,
                          Objective::For(request, job.graph(), settings, run, inputs));
    for (size_t i = 0; i < request.out.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(const Finding finding, CheckGradient(objective, i));
      findings.Add(request.out[i], "finite differences", finding);
      progress.Advance(static_cast<int>(request.out.size()));
    }
  }
  return findings.Conclude(culprit);
}

}  // namespace plait::cli
