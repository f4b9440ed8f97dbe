#include "plait/tools/cli/steps.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/checkpoints.h"
#include "plait/tools/cli/interrupts.h"
#include "plait/tools/cli/step_log.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

// Where the inputs first have a NaN, or else an infinity, which a mask may have on purpose.
std::string FindNonFinite(const Job& job, const TensorMap& fed, int64_t first_row) {
  for (const bool nan : {true, false}) {
    for (const Declaration& input : job.graph().inputs()) {
      if (!IsFloat(input.dtype)) continue;
      // Rounding to the input's type may be what makes an infinity.
      const absl::StatusOr<Tensor> rounded = fed.at(input.name).To(input.dtype);
      const auto values = rounded.ok() ? rounded->Values<float>() : rounded.status();
      if (!values.ok()) continue;
      const auto found = std::ranges::find_if(
          *values, [&](float value) { return nan ? std::isnan(value) : std::isinf(value); });
      if (found == values->end()) continue;
      std::string what =
          absl::StrCat("; ", input.name, " (input) has ", nan ? "a NaN" : "an infinity");
      if (input.shape.empty()) return what;
      const bool walked = job.batches() && job.batches()->walked().contains(input.name);
      const int64_t row = (found - values->begin()) / (rounded->size() / rounded->shape()[0]);
      return absl::StrCat(what, " in row ", row + (walked ? first_row : 0));
    }
  }
  return "";
}

// Whatever may fail on one process alone is agreed on, so that all go on to save together.
class Stepper {
 public:
  Stepper(const Job& job, const Options& options, Session session, Progress resumed)
      : job_(job),
        options_(options),
        batches_(job.batches() ? &*job.batches() : nullptr),
        session_(std::move(session)),
        done_(session_.updates() ? resumed : Progress()),
        last_(options.steps.value_or(batches_ != nullptr ? batches_->count() : done_.step + 1)),
        checkpoints_(job, options, session_, resumed),
        log_(job.speaks() ? options.log : "", done_.step) {}

  absl::Status Run(RunOptions watched) {
    ABSL_RETURN_IF_ERROR(job_.Agree(absl::OkStatus(), Fingerprint()));
    ABSL_RETURN_IF_ERROR(Prepare());
    if (!options_.save.empty() || !options_.exported.empty() || joins()) {
      watched.stop = DeferInterrupts();
    }
    if (done_.step < last_) ABSL_RETURN_IF_ERROR(checkpoints_.Rehearse(last_));
    const absl::Status status = TakeSteps(std::move(watched));
    return status.ok() ? checkpoints_.Finish(done_) : checkpoints_.Rescue(done_, status);
  }

  std::optional<Results>& joined() { return joined_; }
  TensorMap& last_outputs() { return outputs_; }

 private:
  bool joins() const { return batches_ != nullptr && batches_->count() > 1 && !session_.updates(); }

  std::vector<std::pair<std::string, std::string>> Fingerprint() const {
    const auto given = [](const std::string& path) { return path.empty() ? "none" : "one"; };
    return {{"the step of their checkpoints", absl::StrCat(done_.step)},
            {"the row of their checkpoints", absl::StrCat(done_.row)},
            {"--batch", absl::StrCat(options_.batch)},
            {"the rows of their data", absl::StrCat(batches_ != nullptr ? batches_->rows() : 0)},
            {"their last step", absl::StrCat(last_)},
            {"--save", given(options_.save)},
            {"--save-every", absl::StrCat(options_.save_every)},
            {"--export", given(options_.exported)}};
  }

  absl::Status Prepare() {
    if (done_.step > last_) {
      return BadUsage("there is no step to run, with ", done_.step, " of ", last_,
                      " done; --steps counts from the start of training");
    }
    if (joins()) {
      ABSL_RETURN_IF_ERROR(CheckJoinable(*batches_, !options_.log.empty()));
      if (last_ > batches_->count()) {
        return BadUsage("--steps ", last_,
                        " would repeat rows: the graph has no updates, and the files have ",
                        batches_->count(), " batches");
      }
    }
    if (session_.updates() && !job_.settings().checkpoint.empty()) {
      Inform(absl::StrCat("resuming after step ", done_.step));
    }
    for (const std::string& path : {options_.output, options_.trace}) {
      if (done_.step < last_ || path.empty()) continue;
      Warn("there is no step to run, so " + path + " is not written");
    }
    if (done_.step > 0 && !options_.log.empty()) {
      ABSL_ASSIGN_OR_RETURN(const PlanReport report, session_.Explain(job_.settings().dims));
      for (const PlanReport::Port& output : report.outputs) {
        if (output.shape.empty() && IsFloat(output.dtype)) scalars_[output.name] = 0;
      }
      ABSL_RETURN_IF_ERROR(log_.Check(scalars_));
    }
    // A checkpoint may have been of other files.
    if (batches_ != nullptr && done_.row >= batches_->rows()) done_.row = 0;
    ABSL_ASSIGN_OR_RETURN(inputs_, job_.ReadInputs());
    return absl::OkStatus();
  }

  absl::Status TakeSteps(RunOptions watched) {
    const int64_t count = last_ - done_.step;
    ProgressBar bar(session_.updates() ? "training" : "running");
    if (bar.visible() && count == 1) watched.observers.push_back(&bar);
    while (done_.step < last_) {
      ABSL_RETURN_IF_ERROR(Step(watched));
      ABSL_RETURN_IF_ERROR(Fetch());
      absl::Status kept = Keep();
      if (done_.step < last_) kept.Update(CheckInterrupts());
      ABSL_RETURN_IF_ERROR(job_.Agree(kept));
      if (count > 1) bar.Advance(count, Remark());
      if (done_.step < last_) ABSL_RETURN_IF_ERROR(checkpoints_.SaveIfDue(done_));
    }
    return absl::OkStatus();
  }

  // The end of the next step's rows.
  int64_t RowsEnd() const {
    if (batches_ == nullptr) return 0;
    return done_.row + std::min(batches_->size(), batches_->rows() - done_.row);
  }

  absl::Status Step(const RunOptions& watched) {
    absl::Status status = run_ && batches_ == nullptr ? absl::OkStatus() : Bind();
    if (status.ok()) status = run_->Run(watched);
    if (status.ok()) {
      ++done_.step;
      if (batches_ != nullptr) done_.row = RowsEnd() % batches_->rows();
      return status;
    }
    if (absl::IsCancelled(status) && !CheckInterrupts().ok()) return CheckInterrupts();
    std::string text(status.message());
    if (last_ > 1) text = absl::StrCat("step ", done_.step + 1, ": ", text);
    if (absl::IsAborted(status)) text += FindNonFinite(job_, fed_, done_.row);
    if (absl::IsInvalidArgument(status) && batches_ != nullptr) {
      absl::StrAppend(&text, "; the batch has rows ", done_.row, " to ", RowsEnd() - 1);
    }
    return {status.code(), text};
  }

  absl::Status Bind() {
    const bool first = !run_;
    run_.reset();  // So that its memory serves the next.
    fed_.clear();
    absl::StatusOr<TensorMap> batch = job_.ReadBatch(inputs_, done_.row, RowsEnd());
    ABSL_RETURN_IF_ERROR(job_.Agree(batch.status()));
    fed_ = *std::move(batch);
    ABSL_ASSIGN_OR_RETURN(BoundRun run, session_.Bind(fed_));
    run_ = std::make_unique<BoundRun>(std::move(run));
    if (first) job_.Announce("running");
    return absl::OkStatus();
  }

  // The first step's outputs show which are scalars. Later steps need only those, until the last.
  absl::Status Fetch() {
    if (outputs_.empty() || done_.step == last_ || joins()) {
      ABSL_ASSIGN_OR_RETURN(outputs_, run_->Outputs());
    } else {
      for (const auto& [name, value] : scalars_) {
        ABSL_ASSIGN_OR_RETURN(outputs_[name], run_->Output(name));
      }
    }
    for (const auto& [name, output] : outputs_) {
      if (!output.shape().empty() || !IsFloat(output.dtype())) continue;
      ABSL_ASSIGN_OR_RETURN(const std::vector<double> values, output.Values<double>());
      scalars_[name] = values[0];
    }
    return absl::OkStatus();
  }

  absl::Status Keep() {
    ABSL_RETURN_IF_ERROR(log_.Add(done_.step, scalars_));
    if (!joins() || !job_.speaks()) return absl::OkStatus();
    const TensorMap batch = std::exchange(outputs_, {});
    if (joined_) return joined_->Append(batch);
    const int64_t rows = std::min(batches_->rows(), last_ * batches_->size());
    ABSL_ASSIGN_OR_RETURN(joined_, Results::Joined(options_.output, batch, *batches_, rows));
    return absl::OkStatus();
  }

  // The output named "loss", or else the first scalar.
  std::string Remark() const {
    std::string text = absl::StrCat("step ", done_.step, " of ", last_);
    std::vector<std::string> names = session_.outputs();
    names.insert(names.begin(), "loss");
    for (const std::string& name : names) {
      if (scalars_.contains(name)) return absl::StrCat(text, ", ", name, " ", scalars_.at(name));
    }
    return text;
  }

  const Job& job_;
  const Options& options_;
  const Batches* batches_;
  Session session_;
  Progress done_;
  int64_t last_;
  Checkpoints checkpoints_;
  StepLog log_;
  TensorMap inputs_;
  TensorMap fed_;
  std::unique_ptr<BoundRun> run_;
  TensorMap outputs_;
  Scalars scalars_;
  std::optional<Results> joined_;
};

}  // namespace

absl::StatusOr<std::optional<Results>> RunSteps(const Job& job, const Options& options,
                                                RunOptions watched) {
  SessionOptions settings = job.settings();
  ABSL_RETURN_IF_ERROR(job.Agree(
      absl::OkStatus(),
      {{"where they start", settings.checkpoint.empty() ? "no checkpoint" : "a checkpoint"}}));
  if (const std::optional<Batches>& batches = job.batches()) {
    // The last batch may be shorter.
    for (const std::string& dim : batches->dims()) settings.dims.erase(dim);
  }
  TensorMap outputs;
  {
    ABSL_ASSIGN_OR_RETURN(Session session, Compile(job.graph(), settings));
    ABSL_ASSIGN_OR_RETURN(const Progress resumed, ReadProgress(settings.checkpoint));
    Stepper stepper(job, options, std::move(session), resumed);
    ABSL_RETURN_IF_ERROR(stepper.Run(std::move(watched)));
    if (stepper.joined()) return std::move(stepper.joined());
    outputs = std::move(stepper.last_outputs());
  }
  // The session's threads have ended, so none is left for Ctrl-C to reach while files are saved.
  if (outputs.empty() || !job.speaks()) return std::nullopt;
  return Results::Whole(options.output, outputs);
}

}  // namespace plait::cli
