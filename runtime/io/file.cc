#include "plait/runtime/io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <ranges>
#include <system_error>
#include <utility>

#include <absl/strings/match.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/read_files.h"
#include "plait/runtime/io/wrong_file_type.h"

namespace plait::internal {
namespace {

// A fault of the device is a failure of valid work. Anything else means a wrong path.
absl::Status SystemError(std::string_view action) {
  const int error = errno;
  const bool device = error == EIO || error == ENOSPC || error == EDQUOT || error == EFBIG;
  return {device ? absl::StatusCode::kUnavailable : absl::StatusCode::kInvalidArgument,
          absl::StrCat("cannot ", action, ": ", std::generic_category().message(error))};
}

std::string TemporaryBeside(const std::string& path) {
  static std::atomic<int> serial = 0;
  return Beside(path, absl::StrCat(".plait-", getpid(), "-", serial++));
}

// Returns the name that a new file at `path` replaces.
std::string Replaced(const std::string& path, OnLink on_link) {
  namespace fs = std::filesystem;
  std::error_code error;
  // A link such as /dev/stdout stands for an open file, and belongs to the system.
  if (on_link == OnLink::kReplace &&
      !fs::read_symlink(path, error).string().starts_with("/proc/")) {
    return path;
  }
  const fs::path target = fs::weakly_canonical(path, error);
  return error ? path : target.string();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const InputFile>> InputFile::Open(const std::string& path) {
  if (absl::StrContains(path, '\0')) return BadInput("cannot open: the path has a zero byte");
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return SystemError("open");
  struct stat info{};
  const bool regular = fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode);
  auto file = std::make_shared<const InputFile>(path, descriptor, info.st_size, info.st_mtim);
  if (!regular) {
    return BadInput(S_ISDIR(info.st_mode) ? "is a folder, not a file" : "is not a regular file");
  }
  ReadFiles::Note(path);
  return file;
}

InputFile::~InputFile() { close(descriptor_); }

absl::Status ByteSource::Require(int64_t end) const {
  if (end <= size_) return absl::OkStatus();
  return BadInput("the file is truncated: it has ", size_, " bytes but needs ", end);
}

bool InputFile::Changed() const {
  struct stat now{};
  return fstat(descriptor_, &now) != 0 || now.st_size != size() ||
         now.st_mtim.tv_sec != modified_.tv_sec || now.st_mtim.tv_nsec != modified_.tv_nsec;
}

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (got == 0) return absl::DataLossError("the file was cut short while it was in use");
    if (got < 0 && errno != EINTR) return SystemError("read");
    if (got > 0) done += got;
  }
  // A writer stamps the file before it changes any byte, so this comes after the reading.
  return Changed() ? absl::DataLossError("the file was changed while it was in use")
                   : absl::OkStatus();
}

absl::StatusOr<std::string> ByteSource::ReadText(int64_t offset, int64_t bytes) const {
  ABSL_RETURN_IF_ERROR(Require(offset + bytes));
  std::string text(bytes, '\0');
  ABSL_RETURN_IF_ERROR(Read(offset, bytes, text.data()));
  return text;
}

absl::StatusOr<std::string> ByteSource::ReadStart() const {
  return ReadText(0, std::min(size_, kTellingBytes));
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path,
                                                               OnLink on_link) {
  auto file = std::make_unique<OutputFile>();
  file->path_ = Replaced(path, on_link);
  struct stat old{};
  const bool replaces = file->replaces_ = stat(file->path_.c_str(), &old) == 0;
  if (!replaces && errno != ENOENT) return SystemError("write");
  if (replaces && !S_ISREG(old.st_mode)) return BadInput("cannot write: it is not a regular file");

  file->temporary_ = TemporaryBeside(file->path_);
  if (access("/proc/self/fd", F_OK) == 0) {
    file->descriptor_ =
        open(Beside(file->path_, ".").c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  }
  if (file->descriptor_ < 0) {
    file->descriptor_ =
        open(file->temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    if (file->descriptor_ < 0) return SystemError("write");
    file->named_ = true;
  }
  if (replaces) {
    file->mode_ = old.st_mode & 0777;
    fchmod(file->descriptor_, *file->mode_ | S_IWUSR);  // It may have to be opened again.
  }
  return file;
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (named_) unlink(temporary_.c_str());
}

absl::Status OutputFile::Append(std::string_view bytes) { return WriteAt(end_, bytes); }

absl::Status OutputFile::WriteAt(int64_t offset, std::string_view bytes) {
  constexpr size_t kBetweenChecks = 8 << 20;
  ABSL_RETURN_IF_ERROR(Resume());
  while (!bytes.empty()) {
    ABSL_RETURN_IF_ERROR(HeldSignals::Check());
    const ssize_t written =
        pwrite(descriptor_, bytes.data(), std::min(bytes.size(), kBetweenChecks), offset);
    if (written < 0 && errno != EINTR) return SystemError("write");
    if (written <= 0) continue;
    bytes.remove_prefix(written);
    offset += written;
  }
  end_ = std::max(end_, offset);
  return absl::OkStatus();
}

absl::Status OutputFile::Reserve(int64_t bytes) {
  ABSL_RETURN_IF_ERROR(Resume());
  const bool refused = fallocate(descriptor_, 0, 0, bytes) != 0 &&
                       (errno == ENOSPC || errno == EDQUOT || errno == EFBIG);
  return refused ? SystemError("write") : absl::OkStatus();
}

absl::Status OutputFile::Suspend() {
  if (descriptor_ < 0) return absl::OkStatus();
  const std::string handle = absl::StrCat("/proc/self/fd/", descriptor_);
  if (!named_ &&
      linkat(AT_FDCWD, handle.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return SystemError("write");
  }
  named_ = true;
  return close(std::exchange(descriptor_, -1)) == 0 ? absl::OkStatus() : SystemError("write");
}

absl::Status OutputFile::Resume() {
  if (descriptor_ < 0) descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW);
  return descriptor_ < 0 ? SystemError("write") : absl::OkStatus();
}

absl::Status OutputFile::Close() {
  ABSL_RETURN_IF_ERROR(Resume());
  if (mode_) fchmod(descriptor_, *mode_);
  return fdatasync(descriptor_) == 0 ? Suspend() : SystemError("write");
}

absl::Status OutputFile::Commit() {
  ABSL_RETURN_IF_ERROR(Close());
  ABSL_RETURN_IF_ERROR(HeldSignals::Check());
  return Rename();
}

absl::Status OutputFile::Rename() {
  if (rename(temporary_.c_str(), path_.c_str()) != 0) return SystemError("write");
  named_ = false;
  return absl::OkStatus();
}

// Leaves the old file under the temporary name. Not every file system supports this.
bool OutputFile::Exchange() const {
  return renameat2(AT_FDCWD, temporary_.c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) == 0;
}

absl::Status OutputFile::CommitAll(std::span<const std::unique_ptr<OutputFile>> files) {
  for (const std::unique_ptr<OutputFile>& file : files) ABSL_RETURN_IF_ERROR(file->Close());
  ABSL_RETURN_IF_ERROR(HeldSignals::Check());
  for (size_t done = 0; done < files.size(); ++done) {
    OutputFile& file = *files[done];
    const absl::Status status =
        file.replaces_ && file.Exchange() ? absl::OkStatus() : file.Rename();
    if (status.ok()) continue;
    for (const std::unique_ptr<OutputFile>& earlier : std::views::reverse(files.first(done))) {
      if (earlier->replaces_) {
        earlier->Exchange();
      } else {
        unlink(earlier->path_.c_str());
      }
    }
    return status;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<OutputFolder>> OutputFolder::Create(const std::string& path) {
  auto folder = std::make_unique<OutputFolder>();
  folder->path_ = path;
  if (std::error_code error; std::filesystem::is_directory(path, error)) return folder;
  folder->path_.resize(path.find_last_not_of('/') + 1);
  std::string hidden = TemporaryBeside(folder->path_);
  if (mkdir(hidden.c_str(), 0777) != 0) return SystemError("create the folder");
  folder->hidden_ = std::move(hidden);
  return folder;
}

OutputFolder::~OutputFolder() {
  if (std::error_code error; !hidden_.empty()) std::filesystem::remove_all(hidden_, error);
}

absl::Status OutputFolder::Commit() {
  if (hidden_.empty()) return absl::OkStatus();
  if (rename(hidden_.c_str(), path_.c_str()) != 0) return SystemError("create the folder");
  hidden_.clear();
  return absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, std::string_view contents) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file,
                        Annotate(path, OutputFile::Create(path)));
  ABSL_RETURN_IF_ERROR(Annotate(path, file->Append(contents)));
  return Annotate(path, file->Commit());
}

std::string Beside(const std::string& origin, const std::string& path) {
  return std::filesystem::path(origin).parent_path() / path;
}

}  // namespace plait::internal
