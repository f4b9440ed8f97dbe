#include "plait/tools/cli/steps.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/checkpoints.h"
#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/ignored_options.h"
#include "plait/tools/cli/interrupts.h"
#include "plait/tools/cli/non_finite.h"
#include "plait/tools/cli/row_order.h"
#include "plait/tools/cli/step_log.h"
#include "plait/tools/cli/terminal.h"
#include "plait/tools/cli/validation.h"

namespace plait::cli {
namespace {

std::string DescribeRows(std::span<const int64_t> rows, bool shuffled) {
  constexpr size_t kMostNamed = 64;
  if (!shuffled) return absl::StrCat(rows.front(), " to ", rows.back());
  if (rows.size() <= kMostNamed) return absl::StrJoin(rows, ", ");
  return absl::StrCat(absl::StrJoin(rows.first(kMostNamed), ", "), " and ",
                      rows.size() - kMostNamed, " more");
}

std::string DescribeOrder(std::optional<uint64_t> shuffle) {
  return shuffle ? absl::StrCat("--shuffle ", *shuffle) : "no --shuffle";
}

// A run that saves onto the checkpoint that it resumes owns its log. Any other run with a
// checkpoint may have been given the log of another.
bool MayShareLog(const Options& options) {
  return !options.overwrite && !SameFile(options.save, options.resume) &&
         !(options.save.empty() && options.resume.empty() && options.exports.empty());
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
    ABSL_RETURN_IF_ERROR(CheckOptions());
    ABSL_RETURN_IF_ERROR(Prepare());
    if (!options_.save.empty() || !options_.exports.empty() || joins()) {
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
            {"the order of their checkpoints",
             absl::StrCat(DescribeOrder(done_.shuffle), " in epoch ", done_.epoch)},
            {"the order of their rows", DescribeOrder(options_.shuffle)},
            {"the rows of --validate", DescribeValidation()},
            {"--validate-every", absl::StrCat(options_.validate_every)},
            {"their last step", absl::StrCat(last_)},
            {"--save", given(options_.save)},
            {"--save-every", absl::StrCat(options_.save_every)},
            {"--export", absl::StrCat(options_.exports.size())}};
  }

  std::string DescribeValidation() const {
    const std::optional<Dataset>& data = job_.validation();
    if (!data) return "none";
    return data->batches ? data->batches->Describe() : "one batch";
  }

  absl::Status CheckOptions() const {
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
    if (const std::string trained = DescribeTraining(job_.graph()); !trained.empty()) {
      Inform(trained);
    }
    if (!session_.updates()) {
      WarnIfGiven(options_, {"--save-every", "--save-interval", "--shuffle", "--validate"},
                  "the graph updates no param");
    }
    for (const std::string& path : {options_.output, options_.trace}) {
      if (done_.step < last_ || path.empty()) continue;
      Warn("there is no step to run, so " + path + " is not written");
    }
    return absl::OkStatus();
  }

  absl::Status Prepare() {
    for (const Declaration& output : session_.output_types()) {
      if (output.shape.empty() && IsFloat(output.dtype)) scalars_[output.name] = 0;
    }
    if (const std::optional<Dataset>& data = job_.validation(); data && session_.updates()) {
      ABSL_ASSIGN_OR_RETURN(validation_, Validation::Open(job_, *data, session_));
    }
    ABSL_RETURN_IF_ERROR(log_.SetColumns(scalars_, validation_ ? validation_->Zeros() : Scalars()));
    if (batches_ != nullptr && session_.updates()) FindPlaceInRows();
    ABSL_ASSIGN_OR_RETURN(reader_, DatasetReader::Open(job_.graph(), job_.data()));
    return absl::OkStatus();
  }

  // An epoch ends in the order in which it began, so that it has each row once.
  void FindPlaceInRows() {
    if (done_.step > 0 && done_.shuffle != options_.shuffle) {
      Warn(absl::StrCat("the checkpoint was trained with ", DescribeOrder(done_.shuffle),
                        ", and this run has ", DescribeOrder(options_.shuffle),
                        done_.row > 0 ? "; the order changes when the epoch ends" : ""));
    }
    if (done_.row >= batches_->rows()) BeginEpoch();
    if (done_.row == 0) done_.shuffle = options_.shuffle;
    const int64_t before = std::exchange(done_.rows, batches_->rows());
    if (before > 0 && before != done_.rows) {
      Warn(absl::StrCat("the checkpoint was trained on ", before, " rows, but the files have ",
                        done_.rows, "; going on from row ", done_.row));
    }
  }

  void BeginEpoch() {
    done_.row = 0;
    done_.epoch = done_.shuffle ? done_.epoch + 1 : 0;
    if (session_.updates()) done_.shuffle = options_.shuffle;
  }

  absl::Status TakeSteps(RunOptions watched) {
    const int64_t count = last_ - done_.step;
    ProgressBar bar(session_.updates() ? "training" : "running");
    if (bar.visible() && count == 1) watched.observers.push_back(&bar);
    if (validation_) ABSL_RETURN_IF_ERROR(Validate(watched));
    while (done_.step < last_) {
      ABSL_RETURN_IF_ERROR(Step(watched));
      ABSL_RETURN_IF_ERROR(Fetch());
      absl::Status kept = Keep();
      if (done_.step < last_) kept.Update(CheckInterrupts());
      ABSL_RETURN_IF_ERROR(job_.Agree(kept));
      if (validation_) ABSL_RETURN_IF_ERROR(Validate(watched));
      if (count > 1) bar.Advance(count, Remark());
      if (done_.step < last_) ABSL_RETURN_IF_ERROR(checkpoints_.SaveIfDue(done_));
    }
    return absl::OkStatus();
  }

  // Scores the params if that is due, and ends the log's row.
  absl::Status Validate(RunOptions watched) {
    const int64_t every = options_.validate_every;
    if (done_.step > 0 && done_.step < last_ && (every == 0 || done_.step % every != 0)) {
      return job_.Agree(log_.AddScores({}));
    }
    run_.reset();  // This frees its memory for the validation.
    watched.observers.clear();
    const absl::StatusOr<Scalars> scores =
        validation_->Score(watched);  // NOLINT(*-optional-access)
    if (absl::IsCancelled(scores.status())) ABSL_RETURN_IF_ERROR(CheckInterrupts());
    ABSL_RETURN_IF_ERROR(scores.status());
    Inform(absl::StrCat("step ", done_.step, ": ",
                        absl::StrJoin(*scores, ", ", absl::PairFormatter(" "))));
    return job_.Agree(log_.AddScores(*scores));
  }

  absl::Status Step(const RunOptions& watched) {
    absl::Status status = run_ && batches_ == nullptr ? absl::OkStatus() : Bind();
    if (status.ok()) status = run_->Run(watched);
    if (status.ok() && options_.stop_at_nan && !session_.updates()) status = CheckSourcesLackNan();
    if (status.ok()) {
      ++done_.step;
      if (batches_ != nullptr) done_.row += std::ssize(rows_);
      if (batches_ != nullptr && done_.row == batches_->rows()) BeginEpoch();
      return status;
    }
    if (absl::IsCancelled(status) && !CheckInterrupts().ok()) return CheckInterrupts();
    std::string text(status.message());
    if (last_ > 1) text = absl::StrCat("step ", done_.step + 1, ": ", text);
    if (absl::IsAborted(status)) {
      // A NaN is the likelier cause, since a mask may have infinities on purpose.
      absl::Status cause = CheckInputsLack(NonFinite::kNan, job_, fed_, rows_);
      if (cause.ok()) cause = CheckInputsLack(NonFinite::kInfinity, job_, fed_, rows_);
      if (absl::IsFailedPrecondition(cause)) absl::StrAppend(&text, "; ", cause.message());
    }
    if (absl::IsInvalidArgument(status) && batches_ != nullptr) {
      absl::StrAppend(&text, "; the batch has rows ",
                      DescribeRows(rows_, done_.shuffle.has_value()));
    }
    return {status.code(), text};
  }

  // The observer of --stop-at-nan blames no kernel that reads a NaN, so it misses these.
  absl::Status CheckSourcesLackNan() const {
    ABSL_RETURN_IF_ERROR(CheckInputsLack(NonFinite::kNan, job_, fed_, rows_));
    return done_.step == 0 ? CheckParamsLackNan(session_) : absl::OkStatus();
  }

  absl::Status Bind() {
    run_.reset();  // This frees its memory for the next run.
    fed_.clear();
    if (batches_ != nullptr) {
      const int64_t count = std::min(batches_->size(), batches_->rows() - done_.row);
      rows_ = RowOrder(batches_->rows(), done_.shuffle, done_.epoch)
                  .Between(done_.row, done_.row + count);
    }
    absl::StatusOr<TensorMap> batch = reader_->Read(rows_);  // NOLINT(*-optional-access)
    ABSL_RETURN_IF_ERROR(job_.Agree(batch.status()));
    fed_ = *std::move(batch);
    ABSL_ASSIGN_OR_RETURN(BoundRun run, session_.Bind(fed_));
    run_ = std::make_unique<BoundRun>(std::move(run));
    if (!std::exchange(announced_, true)) job_.Announce("running");
    return absl::OkStatus();
  }

  // Until the last step, only the scalars are needed.
  absl::Status Fetch() {
    if (done_.step == last_ || joins()) {
      ABSL_ASSIGN_OR_RETURN(outputs_, run_->Outputs());
    } else {
      for (const auto& [name, value] : scalars_) {
        ABSL_ASSIGN_OR_RETURN(outputs_[name], run_->Output(name));
      }
    }
    for (auto& [name, value] : scalars_) {
      ABSL_ASSIGN_OR_RETURN(const std::vector<double> values, outputs_.at(name).Values<double>());
      value = values[0];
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
  std::optional<DatasetReader> reader_;
  std::optional<Validation> validation_;
  std::vector<int64_t> rows_;  // These rows of the files are fed.
  TensorMap fed_;
  std::unique_ptr<BoundRun> run_;
  bool announced_ = false;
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
  if (const std::optional<Dataset>& validation = job.validation()) {
    std::erase_if(settings.dims, [&](const auto& dim) {
      const auto other = validation->dims.find(dim.first);
      return other != validation->dims.end() && other->second != dim.second;
    });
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
