#include "plait/graph/ir/relay.h"

#include <algorithm>

namespace plait::internal {

std::vector<Stretch> RunningSum::Advance(int64_t count, int64_t leaf, bool finishes) {
  const int64_t missing = RoundUp(terms, leaf) - terms;
  const int64_t head = std::min(missing, count);
  const int64_t tail = finishes ? 0 : (count - head) % leaf;
  const int64_t middle = count - head - tail;
  terms += count;
  std::vector<Stretch> stretches;
  if (head > 0 || (missing > 0 && finishes)) {
    stretches.push_back({0, head, /*resumes=*/true, /*closes=*/head == missing || finishes});
  }
  if (middle > 0 || (finishes && stretches.empty())) {
    stretches.push_back({head, middle, /*resumes=*/false, /*closes=*/true});
  }
  if (tail > 0) stretches.push_back({count - tail, tail, /*resumes=*/false, /*closes=*/false});
  return stretches;
}

RunningSum& Relay::Next() {
  if (sums_ == nullptr) sums_ = std::make_shared<Sums::element_type>();
  if (next_ == Count(*sums_)) sums_->emplace_back();
  return (*sums_)[next_++];
}

Relay Relay::Part(bool last) {
  if (sums_ == nullptr) sums_ = std::make_shared<Sums::element_type>();
  Relay part = *this;
  part.finishes_ = finishes_ && last;
  return part;
}

}  // namespace plait::internal
