#include "plait/graph/params/quantize.h"

#include <algorithm>
#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/graph/params/saved_params.h"
#include "plait/runtime/base/status.h"

namespace plait {
namespace internal {

absl::StatusOr<Program> QuantizedProgram(const Graph& graph, const SessionOptions& options,
                                         bool only_for_plan) {
  if (options.quantize == Quantization::kNone) return graph.program();
  ABSL_RETURN_IF_ERROR(CheckDeclarations(graph.program()));
  const absl::StatusOr<ParamReader> reader = ParamReader::Open(graph.program(), options);
  if (!only_for_plan) ABSL_RETURN_IF_ERROR(reader.status());
  const QuantizeRequest request{
      .bits = options.quantize == Quantization::kInt8 ? 8 : 4,
      .read = [&](int param) { return reader.ok() ? reader->read(param) : reader.status(); },
      .shapes_only = only_for_plan};
  ABSL_ASSIGN_OR_RETURN(const Graph quantized, GetBuiltins().quantize(graph, request));
  Program& program = quantized.program();
  const bool unchanged = std::ranges::equal(graph.params(), quantized.params(), {},
                                            &Declaration::name, &Declaration::name);
  if (unchanged && !only_for_plan && options.log) {
    options.log(
        LogLevel::kWarning,
        "nothing was quantised: no product has a large enough matrix of frozen float weights");
  }
  return std::move(program);
}

absl::StatusOr<std::shared_ptr<const FloatWeights>> FloatWeights::Open(
    Program original, const SessionOptions& options) {
  const auto weights = std::make_shared<FloatWeights>();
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

}  // namespace internal

absl::StatusOr<Graph> Quantize(const Graph& graph, const SessionOptions& options) {
  return internal::CatchExceptions([&]() -> absl::StatusOr<Graph> {
    Graph quantized;
    ABSL_ASSIGN_OR_RETURN(quantized.program(), internal::QuantizedProgram(graph, options));
    if (graph.weights().empty()) return quantized;
    ABSL_ASSIGN_OR_RETURN(const auto reader, internal::ParamReader::Open(graph.program(), options));
    const std::map<std::string_view, int> stored = internal::ParamIndices(graph.program());
    for (Declaration& param : quantized.program().params.declared) {
      if (const auto found = stored.find(param.name); found != stored.end()) {
        ABSL_ASSIGN_OR_RETURN(param.value, reader.read(found->second));
      }
    }
    quantized.SetWeights("");
    return quantized;
  });
}

}  // namespace plait
