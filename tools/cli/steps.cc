#include "plait/tools/cli/steps.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <utility>

#include <absl/status/status_macros.h>

#include "plait/tools/cli/checkpoints.h"
#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/ignored_options.h"
#include "plait/tools/cli/interrupts.h"
#include "plait/tools/cli/step_log.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

enum NonFinite : uint8_t { kNan, kInfinity };

// Returns the index of the first such element. Rounding to `dtype` may be what makes an infinity.
absl::StatusOr<std::optional<int64_t>> Find(NonFinite kind, const Tensor& tensor, DType dtype) {
  if (!IsFloat(dtype)) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const Tensor rounded, tensor.To(dtype));
  ABSL_ASSIGN_OR_RETURN(const Tensor widened, rounded.To(DType::kF32));
  const std::span<const float> values(widened.data<float>(), widened.size());
  const auto found = std::ranges::find_if(
      values, [&](float value) { return kind == kNan ? std::isnan(value) : std::isinf(value); });
  return found == values.end() ? std::nullopt : std::optional<int64_t>(found - values.begin());
}

// The error names the first input that has such an element, and its row.
absl::Status CheckInputsLack(NonFinite kind, const Job& job, const TensorMap& fed,
                             int64_t first_row) {
  for (const Declaration& input : job.graph().inputs()) {
    const Tensor& tensor = fed.at(input.name);
    ABSL_ASSIGN_OR_RETURN(const std::optional<int64_t> found, Find(kind, tensor, input.dtype));
    if (!found) continue;
    std::string text = input.name + " (input) has " + (kind == kNan ? "a NaN" : "an infinity");
    if (!input.shape.empty()) {
      const bool batched = job.batches() && job.batches()->batched().contains(input.name);
      absl::StrAppend(&text, " in row ",
                      *found / (tensor.size() / tensor.shape()[0]) + (batched ? first_row : 0));
    }
    return absl::FailedPreconditionError(text);
  }
  return absl::OkStatus();
}

absl::Status CheckParamsLackNan(const Session& session) {
  ABSL_ASSIGN_OR_RETURN(const TensorMap params, session.Params());
  for (const auto& [key, param] : params) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<int64_t> found, Find(kNan, param, param.dtype()));
    if (found) return absl::FailedPreconditionError(key + " (param) has a NaN");
  }
  return absl::OkStatus();
}

// A run that saves onto the checkpoint that it resumes owns its log. Any other run with a
// checkpoint may have been given the log of another.
bool MayShareLog(const Options& options) {
  return !options.overwrite && !SameFile(options.save, options.resume) &&
         !(options.save.empty() && options.resume.empty() && options.exported.empty());
}

// The processes agree on whatever may fail in one alone, so that all go on to save together.
class Stepper {
 public:
  Stepper(const Job& job, const Options& options, Session session, Progress resumed)
      : job_(job),
        options_(options),
        batches_(job.batches() ? &*job.batches() : nullptr),
        session_(std::move(session)),
        done_(session_.updates() ? resumed : Progress()),
        last_(options.steps.value_or(DefaultLastStep())),
        checkpoints_(job, options, session_, resumed),
        log_(job.is_first_process() ? options.log : "", done_.step,
             session_.updates() && MayShareLog(options)) {}

  absl::Status Run(RunOptions watched) {
    ABSL_RETURN_IF_ERROR(job_.Agree(absl::OkStatus(), Fingerprint()));
    ABSL_RETURN_IF_ERROR(Prepare());
    if (!options_.save.empty() || !options_.exported.empty() || joins()) {
      watched.stop = DeferInterrupts();
    }
    if (done_.step < last_) ABSL_RETURN_IF_ERROR(checkpoints_.CheckSaving(last_));
    const absl::Status status = TakeSteps(std::move(watched));
    return status.ok() ? checkpoints_.Finish(done_) : checkpoints_.Rescue(done_, status);
  }

  std::optional<Results>& joined() { return joined_; }
  TensorMap& last_outputs() { return outputs_; }

 private:
  // Without --steps, a run ends with the rows, also if the checkpoint had batches of another size.
  int64_t DefaultLastStep() const {
    if (batches_ == nullptr) return done_.step + 1;
    const int64_t rows = batches_->rows();
    const bool underway = done_.row > 0 ? done_.row < rows : done_.step > 0 && done_.rows == rows;
    if (!underway) return batches_->count();
    return done_.row == 0 ? done_.step : done_.step + (rows - done_.row - 1) / batches_->size() + 1;
  }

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
    if (!session_.updates()) {
      WarnIfGiven(options_, {"--save-every", "--save-interval"}, "the graph updates no param");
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
    if (batches_ != nullptr) {
      if (done_.row >= batches_->rows()) done_.row = 0;
      const int64_t before = std::exchange(done_.rows, batches_->rows());
      if (before > 0 && before != done_.rows) {
        Warn(absl::StrCat("the checkpoint was trained on ", before, " rows, but the files have ",
                          done_.rows, "; going on from row ", done_.row));
      }
    }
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

  // Returns the end of the next step's rows.
  int64_t RowsEnd() const {
    if (batches_ == nullptr) return 0;
    return done_.row + std::min(batches_->size(), batches_->rows() - done_.row);
  }

  absl::Status Step(const RunOptions& watched) {
    absl::Status status = run_ && batches_ == nullptr ? absl::OkStatus() : Bind();
    if (status.ok()) status = run_->Run(watched);
    if (status.ok() && options_.stop_at_nan && !session_.updates()) status = CheckSourcesLackNan();
    if (status.ok()) {
      ++done_.step;
      if (batches_ != nullptr) done_.row = RowsEnd() % batches_->rows();
      return status;
    }
    if (absl::IsCancelled(status) && !CheckInterrupts().ok()) return CheckInterrupts();
    std::string text(status.message());
    if (last_ > 1) text = absl::StrCat("step ", done_.step + 1, ": ", text);
    if (absl::IsAborted(status)) {
      // A NaN is the likelier cause, since a mask may have infinities on purpose.
      absl::Status cause = CheckFedLack(kNan);
      if (cause.ok()) cause = CheckFedLack(kInfinity);
      if (absl::IsFailedPrecondition(cause)) absl::StrAppend(&text, "; ", cause.message());
    }
    if (absl::IsInvalidArgument(status) && batches_ != nullptr) {
      absl::StrAppend(&text, "; the batch has rows ", done_.row, " to ", RowsEnd() - 1);
    }
    return {status.code(), text};
  }

  // Each process has only its own pieces of the inputs.
  absl::Status CheckFedLack(NonFinite kind) const {
    return job_.Agree(CheckInputsLack(kind, job_, fed_, done_.row));
  }

  // The observer of --stop-at-nan blames no kernel that reads a NaN, so it misses these.
  absl::Status CheckSourcesLackNan() const {
    ABSL_RETURN_IF_ERROR(CheckFedLack(kNan));
    return done_.step == 0 ? CheckParamsLackNan(session_) : absl::OkStatus();
  }

  absl::Status Bind() {
    const bool first = !run_;
    run_.reset();  // This frees its memory for the next run.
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
    if (!joins() || !job_.is_first_process()) return absl::OkStatus();
    const TensorMap batch = std::exchange(outputs_, {});
    if (joined_) return joined_->Append(batch);
    const int64_t rows = std::min(batches_->rows(), last_ * batches_->size());
    ABSL_ASSIGN_OR_RETURN(joined_, Results::Joined(options_.output, batch, *batches_, rows));
    return absl::OkStatus();
  }

  // The remark shows the output named "loss", or else the first scalar.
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
  if (outputs.empty() || !job.is_first_process()) return std::nullopt;
  return Results::Whole(options.output, outputs);
}

}  // namespace plait::cli
