#include "plait/tools/cli/validation.h"

#include <algorithm>
#include <set>
#include <utility>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/row_order.h"

namespace plait::cli {
namespace {

std::string ScoreName(const std::string& output) { return "val_" + output; }

// An output that depends on no input says nothing about the data, and one that depends on a
// gradient would cost a backward pass.
absl::StatusOr<TensorRefs> OutputsToScore(const Graph& graph) {
  std::set<int> from_input;
  std::set<int> from_gradient;
  for (const Declaration& input : graph.inputs()) {
    ABSL_ASSIGN_OR_RETURN(const Var var, graph.Find(input.name));
    from_input.insert(var.id());
  }
  for (const NodeDescription& node : graph.nodes()) {
    const auto reads = [&](const std::set<int>& vars) {
      return std::ranges::any_of(node.inputs, [&](Var var) { return vars.contains(var.id()); });
    };
    const bool differentiates = node.op == "grad" || node.op == "sgd" || node.op == "adamw";
    for (const Var output : node.outputs) {
      if (reads(from_input)) from_input.insert(output.id());
      if (differentiates || reads(from_gradient)) from_gradient.insert(output.id());
    }
  }
  TensorRefs scored;
  const std::vector<std::string> names = graph.outputs();
  for (size_t i = 0; const Var var : graph.output_vars()) {
    const std::string& name = names[i++];
    if (!var.shape().empty() || !IsFloat(var.dtype())) continue;
    if (from_input.contains(var.id()) && !from_gradient.contains(var.id())) scored[name] = {};
  }
  if (!scored.empty()) return scored;
  return BadUsage("--validate: no output is a float scalar that is computed from the inputs ",
                  "without a gradient; make the loss an output, or use --fetch");
}

}  // namespace

absl::StatusOr<Validation> Validation::Open(const Job& job, const Dataset& data,
                                            const Session& session) {
  ABSL_ASSIGN_OR_RETURN(DatasetReader reader, DatasetReader::Open(job.graph(), data));
  Validation validation(job, data, session, std::move(reader));
  ABSL_ASSIGN_OR_RETURN(validation.scored_, OutputsToScore(job.graph()));
  return validation;
}

Scalars Validation::Zeros() const {
  Scalars scores;
  for (const auto& [name, ref] : scored_) scores[ScoreName(name)] = 0;
  return scores;
}

absl::StatusOr<Scalars> Validation::Score(const RunOptions& options) const {
  const int64_t rows = data_->batches ? data_->batches->rows() : 1;
  const int64_t size = data_->batches ? std::min(rows, data_->batches->size()) : 1;
  Scalars scores = Zeros();
  for (int64_t begin = 0; begin < rows; begin += size) {
    const int64_t end = std::min(begin + size, rows);
    const absl::Status status = AddBatch(begin, end, options, scores);
    if (status.ok()) continue;
    const std::string where = data_->batches ? absl::StrCat(", rows ", begin, " to ", end - 1) : "";
    return absl::Status(status.code(), absl::StrCat("--validate", where, ": ", status.message()));
  }
  for (auto& [name, score] : scores) score /= static_cast<double>(rows);
  return scores;
}

// A run that computes only some outputs does not convert its inputs.
absl::StatusOr<TensorRefs> Validation::Read(int64_t begin, int64_t end) const {
  ABSL_ASSIGN_OR_RETURN(const TensorMap batch,
                        reader_.Read(RowOrder(end, {}, 0).Between(begin, end)));
  TensorRefs inputs;
  for (const Declaration& input : session_.inputs()) {
    const absl::StatusOr<Tensor> converted = batch.at(input.name).To(input.dtype);
    if (!converted.ok()) return BadUsage(input.name, " (input): ", converted.status().message());
    inputs[input.name] = *converted;
  }
  return inputs;
}

absl::Status Validation::AddBatch(int64_t begin, int64_t end, const RunOptions& options,
                                  Scalars& sums) const {
  const absl::StatusOr<TensorRefs> inputs = Read(begin, end);
  ABSL_RETURN_IF_ERROR(job_->Agree(inputs.status()));
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session_.Bind(*inputs, scored_));
  ABSL_RETURN_IF_ERROR(run.Run(options));
  ABSL_ASSIGN_OR_RETURN(const TensorMap outputs, run.Outputs());
  for (const auto& [name, output] : outputs) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<double> values, output.Values<double>());
    sums[ScoreName(name)] += values[0] * static_cast<double>(end - begin);
  }
  return absl::OkStatus();
}

}  // namespace plait::cli
