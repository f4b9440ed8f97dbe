#include "plait/graph/params/float_weights.h"

#include <utility>

#include "plait/graph/params/saved_params.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<std::shared_ptr<const FloatWeights>> FloatWeights::Open(
    Program original, const SessionOptions& options) {
  auto weights = std::make_shared<FloatWeights>();
  weights->original_ = std::move(original);
  // `missing_param` is left out, since what it refers to may not outlive `Compile`.
  weights->options_.checkpoint = options.checkpoint;
  weights->options_.log = options.log;
  ABSL_ASSIGN_OR_RETURN(weights->reader_, ParamReader::Open(weights->original_, weights->options_));
  return weights;
}

absl::StatusOr<TensorMap> FloatWeights::Restore(const Program& quantized,
                                                const TensorMap& params) const {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> from, SavedNames(quantized));
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> to, SavedNames(original_));
  const std::map<std::string_view, int> held = ParamIndices(quantized);
  const ParamReader reader =
      reader_;  // A reader opens files as it goes, and threads may save at once.
  TensorMap restored;
  for (int i = 0; i < Count(to); ++i) {
    const auto found = held.find(original_.params.declared[i].name);
    const absl::StatusOr<Tensor> value =
        found != held.end() ? params.at(from[found->second]) : reader.read(i);
    // The trained params must be saved even if the weights have been written over.
    if (!absl::IsDataLoss(value.status())) {
      ABSL_ASSIGN_OR_RETURN(restored[to[i]], value);
    } else if (options_.log) {
      options_.log(LogLevel::kWarning,
                   absl::StrCat(value.status().message(), ", so it is not saved as it was"));
    }
  }
  return restored;
}

}  // namespace plait::internal
