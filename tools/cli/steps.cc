#include "plait/tools/cli/steps.h"

#include <optional>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>

#include "plait/tools/cli/step_log.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

// A checkpoint's metadata says how far its run had come.
constexpr const char* kStepKey = "plait.step";
constexpr const char* kRowKey = "plait.row";

class Stepper {
 public:
  Stepper(const Job& job, const Options& options, Session session)
      : job_(job), options_(options), session_(std::move(session)) {}

  absl::StatusOr<TensorMap> Run(RunOptions watched) {
    ABSL_RETURN_IF_ERROR(FindPlace());
    ABSL_ASSIGN_OR_RETURN(inputs_, job_.ReadInputs());
    const int64_t first = step_;
    StepLog log(job_.speaks() ? options_.log : "", first);
    ProgressBar progress(session_.updates() ? "training" : "running");
    if (progress.visible() && last_ - first == 1) watched.observers.push_back(&progress);
    while (step_ < last_) {
      ABSL_RETURN_IF_ERROR(Step(watched));
      ABSL_RETURN_IF_ERROR(log.Add(step_, scalars_));
      if (last_ - first > 1) progress.Advance(last_ - first, Remark());
      if (options_.save_every > 0 && step_ % options_.save_every == 0 && step_ < last_) {
        ABSL_RETURN_IF_ERROR(SaveCheckpoint());
      }
    }
    if (!options_.save.empty()) ABSL_RETURN_IF_ERROR(SaveCheckpoint());
    if (!options_.exported.empty()) {
      ABSL_RETURN_IF_ERROR(session_.Save(options_.exported, {.weights_only = true}));
    }
    if (results_.empty()) return TensorMap();
    return concatenates() ? Concatenate(results_) : results_.back();
  }

 private:
  bool concatenates() const { return job_.batches() && !session_.updates(); }

  absl::Status FindPlace() {
    const std::string& checkpoint = job_.settings().checkpoint;
    if (!checkpoint.empty() && session_.updates()) {
      ABSL_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(checkpoint));
      for (const auto& [key, number] : {std::pair{kStepKey, &step_}, {kRowKey, &row_}}) {
        const auto text = file.metadata().find(key);
        if (text == file.metadata().end()) continue;
        if (absl::SimpleAtoi(text->second, number) && *number >= 0 && *number >> 62 == 0) continue;
        return BadUsage(checkpoint, ": its ", key, " is \"", text->second, "\", not a count");
      }
      Inform(absl::StrCat("resuming after step ", step_));
    }
    last_ = options_.steps.value_or(job_.batches() ? job_.batches()->count() : step_ + 1);
    if (step_ == last_ && !options_.output.empty()) {
      Warn("there is no step to run, so " + options_.output + " is not written");
    }
    if (step_ <= last_) return absl::OkStatus();
    return BadUsage("there is no step to run, with ", step_, " of ", last_,
                    " done; --steps counts from the start of training");
  }

  absl::Status Step(const RunOptions& watched) {
    const bool first = !run_;
    if (first || job_.batches()) {
      run_.reset();  // So that its memory serves the next.
      ABSL_ASSIGN_OR_RETURN(const TensorMap fed,
                            job_.batches() ? job_.batches()->Take(inputs_, row_) : inputs_);
      ABSL_ASSIGN_OR_RETURN(run_, session_.Bind(fed));
    }
    if (first) job_.Announce("running");
    const absl::Status status = run_->Run(watched);
    if (++step_; !status.ok() && last_ > 1) {
      return {status.code(), absl::StrCat("step ", step_, ": ", status.message())};
    }
    ABSL_RETURN_IF_ERROR(status);

    if (first || step_ == last_ || concatenates()) {
      if (!concatenates()) results_.clear();
      ABSL_ASSIGN_OR_RETURN(results_.emplace_back(), run_->Outputs());
    }
    for (const auto& [name, output] : results_.back()) {
      if (!output.shape().empty() || !IsFloat(output.dtype())) continue;
      ABSL_ASSIGN_OR_RETURN(const Tensor scalar, run_->Output(name));
      ABSL_ASSIGN_OR_RETURN(const std::vector<double> values, scalar.Values<double>());
      scalars_[name] = values[0];
    }
    return absl::OkStatus();
  }

  // The output named "loss", or else the first scalar.
  std::string Remark() const {
    std::string text = absl::StrCat("step ", step_, " of ", last_);
    std::vector<std::string> names = session_.outputs();
    names.insert(names.begin(), "loss");
    for (const std::string& name : names) {
      if (scalars_.contains(name)) return absl::StrCat(text, ", ", name, " ", scalars_.at(name));
    }
    return text;
  }

  absl::Status SaveCheckpoint() const {
    Metadata place;
    if (session_.updates()) {
      place = {{kStepKey, absl::StrCat(step_)}, {kRowKey, absl::StrCat(row_)}};
    }
    return session_.Save(options_.save, {.metadata = std::move(place)});
  }

  const Job& job_;
  const Options& options_;
  Session session_;
  TensorMap inputs_;
  std::optional<BoundRun> run_;
  int64_t step_ = 0;  // Those that are done.
  int64_t last_ = 0;
  int64_t row_ = 0;
  std::vector<TensorMap> results_;
  std::map<std::string, double> scalars_;
};

}  // namespace

absl::StatusOr<TensorMap> RunSteps(const Job& job, const Options& options, RunOptions watched) {
  SessionOptions settings = job.settings();
  if (job.batches()) settings.dims.erase(job.batches()->dim());  // The last may be shorter.
  ABSL_ASSIGN_OR_RETURN(Session session, Compile(job.graph(), settings));
  return Stepper(job, options, std::move(session)).Run(std::move(watched));
}

}  // namespace plait::cli
