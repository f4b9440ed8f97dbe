#include "plait/graph/params/quantize.h"

#include <algorithm>
#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/graph/params/weights.h"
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
