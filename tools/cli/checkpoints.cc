#include "plait/tools/cli/checkpoints.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

constexpr const char* kStepKey = "plait.step";
constexpr const char* kRowKey = "plait.row";
constexpr const char* kRowsKey = "plait.rows";
constexpr const char* kEpochKey = "plait.epoch";
constexpr const char* kShuffleKey = "plait.shuffle";

// The result changes whenever the file is written or replaced. It is empty if there is no file.
std::string VersionOf(const std::string& path) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return "";
  return absl::StrCat(info.st_ino, " ", info.st_mtim.tv_sec, " ", info.st_mtim.tv_nsec);
}

// This hidden file is in the folder where `destination` will be, and is removed with the object.
class TrialFile {
 public:
  TrialFile(const std::string& destination, Destination kind, std::string_view suffix)
      : destination_(destination),
        path_(FolderOf(destination, kind) / absl::StrCat(".plait-", getpid(), "-", suffix)) {}
  TrialFile(const TrialFile&) = delete;
  TrialFile& operator=(const TrialFile&) = delete;
  ~TrialFile() {
    unlink(path_.c_str());
    unlink((path_ + ".data").c_str());  // A large ONNX model has its tensors there.
  }

  const std::string& path() const { return path_; }

  // Makes an error of saving it name the destination.
  absl::Status Translate(const absl::Status& status) const {
    return {status.code(), absl::StrReplaceAll(status.message(), {{path_, destination_}})};
  }

  // A checkpoint is replaced only once the next is complete, so the disk must hold two.
  absl::Status CheckRoomForAnother() const {
    std::error_code error;
    if (std::filesystem::exists(destination_, error)) return absl::OkStatus();
    const uintmax_t bytes = std::filesystem::file_size(path_, error);
    if (error || std::filesystem::space(path_, error).available >= bytes) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat(
        destination_, ": cannot write: there is no room for the two checkpoints of ",
        FormatBytes(static_cast<int64_t>(bytes)), " that exist while one replaces another"));
  }

 private:
  std::string destination_;
  std::string path_;
};

}  // namespace

absl::StatusOr<Progress> ReadProgress(const std::string& path) {
  Progress progress;
  if (path.empty()) return progress;
  ABSL_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
  for (const auto& [key, number] : {std::pair{kStepKey, &progress.step},
                                    {kRowKey, &progress.row},
                                    {kRowsKey, &progress.rows},
                                    {kEpochKey, &progress.epoch}}) {
    const auto text = file.metadata().find(key);
    if (text == file.metadata().end()) continue;
    if (absl::SimpleAtoi(text->second, number) && *number >= 0 && *number >> 62 == 0) continue;
    return BadUsage(path, ": its ", key, " is \"", text->second, "\", not a count");
  }
  if (const auto seed = file.metadata().find(kShuffleKey);
      seed != file.metadata().end() &&
      !absl::SimpleAtoi(seed->second, &progress.shuffle.emplace())) {
    return BadUsage(path, ": its ", kShuffleKey, " is \"", seed->second, "\", not a seed");
  }
  return progress;
}

void Checkpoints::SavedFile::AvoidOtherWriters() {
  if (const std::string now = VersionOf(path); now.empty() || now == version) return;
  const std::string taken = std::exchange(path, UnusedName(path, absl::StrCat(getpid())));
  Warn(absl::StrCat("another program has written ", taken, ", so this run saves to ", path));
}

Checkpoints::Checkpoints(const Job& job, const Options& options, Session session, Progress start)
    : job_(job),
      options_(options),
      session_(std::move(session)),
      start_(start),
      checkpoint_{options.save, VersionOf(options.save)} {
  for (const Export& wanted : job.exports()) {
    exports_.push_back({wanted.path, VersionOf(wanted.path)});
  }
}

absl::Status Checkpoints::CheckSaving(int64_t last) {
  // The checkpoint's trial stays during the export's, since they may share a disk.
  std::optional<TrialFile> checkpoint;
  if (!options_.save.empty()) {
    checkpoint.emplace(options_.save, KindOfCheckpoint(job_, options_), "checkpoint");
    const int64_t rows = job_.batches() ? job_.batches()->rows() : 0;
    ABSL_RETURN_IF_ERROR(checkpoint->Translate(SaveAs(checkpoint->path(), {last, rows, rows})));
    const bool saves_again =
        job_.is_first_process() && session_.updates() && last - start_.step > 1;
    ABSL_RETURN_IF_ERROR(
        job_.Agree(saves_again ? checkpoint->CheckRoomForAnother() : absl::OkStatus()));
  }
  std::deque<TrialFile> trials;
  for (const auto& [path, how] : job_.exports()) {
    const TrialFile& trial =
        trials.emplace_back(path, Destination::kWeights,
                            absl::StrCat("export", trials.size(), IsOnnx(path) ? ".onnx" : ""));
    ABSL_RETURN_IF_ERROR(trial.Translate(ExportModel(session_, trial.path(), how)));
  }
  return absl::OkStatus();
}

absl::Status Checkpoints::SaveIfDue(Progress now) {
  // By default, saving takes a twentieth of the time at most.
  constexpr double kMinute = 60;
  constexpr double kWorkPerSave = 20;
  if (options_.save.empty() || !session_.updates()) return absl::OkStatus();
  if (options_.save_every > 0 && now.step % options_.save_every == 0) return Save(now);
  const std::chrono::duration<double> interval(
      options_.save_interval.value_or(std::max(kMinute, kWorkPerSave * saving_took_.count())));
  // The clocks of processes differ, so the first to find it due tells the others.
  const absl::Status verdict = job_.Agree(Clock::now() - saved_at_ < interval
                                              ? absl::OkStatus()
                                              : absl::OutOfRangeError("a checkpoint is due"));
  return absl::IsOutOfRange(verdict) ? Save(now) : verdict;
}

absl::Status Checkpoints::Finish(Progress now) {
  absl::Status status = options_.save.empty() ? absl::OkStatus() : Save(now);
  std::string moved = checkpoint_.path != options_.save ? checkpoint_.path : "";
  for (size_t i = 0; const auto& [path, how] : job_.exports()) {
    SavedFile& file = exports_[i++];
    if (job_.is_first_process()) file.AvoidOtherWriters();
    status.Update(ExportModel(session_, file.path, how));
    if (file.path != path && moved.empty()) moved = file.path;
  }
  if (!status.ok()) return options_.save.empty() ? Rescue(now, status) : status;
  // A script must not take the other program's file for this run's result.
  if (!moved.empty()) {
    status = absl::UnavailableError("another program wrote to the same name, so the result is in " +
                                    moved);
  }
  return job_.Agree(status);
}

absl::Status Checkpoints::Rescue(Progress now, const absl::Status& failure) {
  if (!session_.updates()) return failure;
  if (options_.save.empty()) {
    if (exports_.empty() || now.step == start_.step) return failure;
    std::filesystem::path beside = job_.exports()[0].path;
    if (IsOnnx(beside)) beside.replace_extension(".safetensors");
    checkpoint_.path = UnusedName(beside, absl::StrCat("step-", now.step));
  }
  std::string text(failure.message());
  if (now.step == start_.step) {
    absl::StrAppend(&text, "; no step has finished, so ", options_.save, " is not written");
  } else if (const absl::Status saved = saved_step_ == now.step ? absl::OkStatus() : Save(now);
             !saved.ok() && saved != failure) {
    absl::StrAppend(&text, "; saving step ", now.step, " failed too: ", saved.message());
  }
  if (saved_step_) absl::StrAppend(&text, "; ", checkpoint_.path, " holds step ", *saved_step_);
  return {failure.code(), text};
}

absl::Status Checkpoints::Save(Progress now) {
  if (job_.is_first_process()) checkpoint_.AvoidOtherWriters();
  ABSL_RETURN_IF_ERROR(SaveAs(checkpoint_.path, now));
  checkpoint_.version = VersionOf(checkpoint_.path);
  saved_step_ = now.step;
  return absl::OkStatus();
}

absl::Status Checkpoints::SaveAs(const std::string& path, Progress now) {
  // A run that changes no param leaves training where it was.
  if (!session_.updates()) now = start_;
  Metadata noted;
  if (session_.updates() || now.step > 0) {
    noted = {{kStepKey, absl::StrCat(now.step)},
             {kRowKey, absl::StrCat(now.row)},
             {kRowsKey, absl::StrCat(now.rows)}};
  }
  if (now.shuffle) {
    noted.insert({{kShuffleKey, absl::StrCat(*now.shuffle)}, {kEpochKey, absl::StrCat(now.epoch)}});
  }
  const Clock::time_point began = Clock::now();
  ABSL_RETURN_IF_ERROR(session_.Save(path, {.metadata = std::move(noted)}));
  saved_at_ = Clock::now();
  saving_took_ = saved_at_ - began;
  return absl::OkStatus();
}

}  // namespace plait::cli
