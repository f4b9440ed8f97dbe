// Chooses a token from a model's logits.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

namespace plait {

struct Sampling {
  double temperature = 0;  // At 0, the likeliest token is chosen, and of equals the first.
  int64_t top_k = 0;       // If this is set, only so many of the likeliest tokens may be chosen.
  double top_p = 1;        // Of those, only the fewest whose probabilities add up to this may be.
  uint64_t seed = 0;
};

namespace internal {

absl::Status CheckSampling(const Sampling& sampling);

class Sampler {
 public:
  explicit Sampler(int64_t vocabulary) { candidates_.reserve(vocabulary); }

  // The draw depends only on the seed and on the token's position, so a step can be repeated.
  absl::StatusOr<int64_t> Choose(std::span<const float> logits, const Sampling& sampling,
                                 int64_t position);

 private:
  struct Candidate {
    bool operator<(const Candidate& other) const {
      return weight != other.weight ? weight > other.weight : token < other.token;
    }

    float weight;
    int64_t token;
  };

  double TotalWeight() const;
  void KeepNucleus(double share);

  std::vector<Candidate> candidates_;
};

}  // namespace internal
}  // namespace plait
