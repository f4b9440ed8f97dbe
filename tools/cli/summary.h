// What `plait run` prints of an output.
#pragma once

#include <limits>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "plait/plait.h"

namespace plait::cli {

// A summary lists a few values, or else gives their range and mean and counts those not finite.
class Summary {
 public:
  explicit Summary(DType dtype);

  // Takes the output's next slice along `axis`.
  absl::Status Add(const Tensor& slice, int axis);
  std::string Format() const;

 private:
  template <class T>
  struct Tally {
    absl::Status Add(const Tensor& slice, int axis);
    std::string Format() const;

    // While there are few values, this has them for each index of the axes before the sliced one.
    std::map<int64_t, std::vector<T>> runs;
    T least = std::numeric_limits<T>::max();
    T most = std::numeric_limits<T>::lowest();
    double total = 0;
    int64_t count = 0;
    int64_t finite = 0;
    int64_t nans = 0;
  };

  std::variant<Tally<float>, Tally<int64_t>> tally_;
};

}  // namespace plait::cli
