#include "plait/tools/api/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

absl::StatusOr<int64_t> Likeliest(std::span<const float> logits) {
  int64_t best = 0;
  float largest = -std::numeric_limits<float>::infinity();
  const float* const first = logits.data();
  for (int64_t token = 0, count = std::ssize(logits); token < count; ++token) {
    if (first[token] <= largest) [[likely]] {
      continue;
    }
    best = token;
    largest = first[token];
    if (std::isnan(largest)) break;
  }
  if (std::isfinite(largest)) return best;
  return absl::AbortedError(absl::StrCat("the model gave token ", best, " the logit ", largest));
}

// Returns output `index` of the SplitMix64 generator, as a number in [0, 1).
double Uniform(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return static_cast<double>((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

}  // namespace

absl::Status CheckSampling(const Sampling& sampling) {
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    return BadInput("the temperature cannot be ", sampling.temperature);
  }
  if (sampling.top_k < 0) return BadInput("top_k cannot be ", sampling.top_k);
  if (sampling.top_p > 0 && sampling.top_p <= 1) return absl::OkStatus();
  return BadInput("top_p must be above 0 and at most 1, not ", sampling.top_p);
}

absl::StatusOr<int64_t> Sampler::Choose(std::span<const float> logits, const Sampling& sampling,
                                        int64_t position) {
  ABSL_ASSIGN_OR_RETURN(const int64_t best, Likeliest(logits));
  if (sampling.temperature == 0) return best;
  candidates_.clear();
  for (int64_t token = 0; token < std::ssize(logits); ++token) {
    const double gap = (logits[token] - logits[best]) / sampling.temperature;
    // A million tokens this unlikely have less probability than a float can add to 1.
    if (gap > -32) candidates_.push_back({std::exp(static_cast<float>(gap)), token});
  }
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(candidates_)) {
    std::partial_sort(candidates_.begin(), candidates_.begin() + sampling.top_k, candidates_.end());
    candidates_.resize(sampling.top_k);
  }
  if (sampling.top_p < 1) KeepNucleus(sampling.top_p);
  double left = Uniform(sampling.seed, position) * TotalWeight();
  for (const auto& [weight, token] : candidates_) {
    left -= weight;
    if (left < 0) return token;
  }
  return best;
}

double Sampler::TotalWeight() const {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  return total;
}

void Sampler::KeepNucleus(double share) {
  const double total = TotalWeight();
  // The tokens below this weight have less than 1 - share between them, so they need no sorting.
  const double least = (1 - share) * total / static_cast<double>(candidates_.size());
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < least; });
  std::sort(candidates_.begin(), candidates_.end());
  size_t count = 0;
  for (double kept = 0; kept < share * total && count < candidates_.size();) {
    kept += candidates_[count++].weight;
  }
  candidates_.resize(count);
}

}  // namespace plait::internal
