#include "plait/runtime/files/file.h"

#include <fcntl.h>
#include <sys/mman.h>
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

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>

#include "plait/runtime/files/impostor.h"
#include "plait/runtime/status.h"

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

}  // namespace

absl::StatusOr<std::shared_ptr<const InputFile>> InputFile::Open(const std::string& path) {
  if (absl::StrContains(path, '\0')) return BadInput("cannot open: the path has a zero byte");
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return SystemError("open");
  struct stat info{};
  const bool regular = fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode);
  auto file = std::make_shared<const InputFile>(path, descriptor, info.st_size);
  if (!regular) {
    return BadInput(S_ISDIR(info.st_mode) ? "is a folder, not a file" : "is not a regular file");
  }
  return file;
}

InputFile::~InputFile() { close(descriptor_); }

absl::Status ByteSource::Require(int64_t end) const {
  if (end <= size_) return absl::OkStatus();
  return BadInput("the file is truncated: it has ", size_, " bytes but needs ", end);
}

absl::Status InputFile::Read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (got == 0) return BadInput("the file was cut short while it was being read");
    if (got < 0 && errno != EINTR) return SystemError("read");
    if (got > 0) done += got;
  }
  return absl::OkStatus();
}

std::shared_ptr<void> InputFile::Map(int64_t offset, int64_t bytes) const {
  const int64_t lead = offset % sysconf(_SC_PAGE_SIZE);
  const size_t length = lead + bytes;
  void* pages = mmap(nullptr, length, PROT_READ, MAP_PRIVATE, descriptor_, offset - lead);
  if (pages == MAP_FAILED) return nullptr;
  return {static_cast<char*>(pages) + lead, [=](void* /*first*/) { munmap(pages, length); }};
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

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path) {
  std::error_code error;
  auto file = std::make_unique<OutputFile>();
  file->path_ = std::filesystem::weakly_canonical(path, error);  // Writes through a link.
  if (error) file->path_ = path;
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
  if (replaces) fchmod(file->descriptor_, old.st_mode & 0777);
  return file;
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (named_) unlink(temporary_.c_str());
}

absl::Status OutputFile::Append(std::string_view bytes) const {
  constexpr size_t kBetweenChecks = 8 << 20;
  while (!bytes.empty()) {
    ABSL_RETURN_IF_ERROR(HeldSignals::Check());
    const ssize_t written =
        write(descriptor_, bytes.data(), std::min(bytes.size(), kBetweenChecks));
    if (written < 0 && errno != EINTR) return SystemError("write");
    if (written > 0) bytes.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Close() {
  if (descriptor_ < 0) return absl::OkStatus();
  if (fdatasync(descriptor_) != 0) return SystemError("write");
  const std::string handle = absl::StrCat("/proc/self/fd/", descriptor_);
  if (!named_ &&
      linkat(AT_FDCWD, handle.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return SystemError("write");
  }
  named_ = true;
  return close(std::exchange(descriptor_, -1)) == 0 ? absl::OkStatus() : SystemError("write");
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

// Leaves the old file under the temporary name. Not every file system can.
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

absl::Status FillFolder(const std::string& path,
                        absl::FunctionRef<absl::Status(const std::string&)> fill) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return fill(path);
  const HeldSignals signals;
  const std::string folder = path.substr(0, path.find_last_not_of('/') + 1);
  const std::string hidden = TemporaryBeside(folder);
  if (mkdir(hidden.c_str(), 0777) != 0) return SystemError("create the folder");
  const absl::Cleanup remove = [&] { std::filesystem::remove_all(hidden, error); };
  ABSL_RETURN_IF_ERROR(fill(hidden));
  if (rename(hidden.c_str(), folder.c_str()) != 0) return SystemError("create the folder");
  return absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, std::string_view contents) {
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file,
                        Within(path, OutputFile::Create(path)));
  ABSL_RETURN_IF_ERROR(Within(path, file->Append(contents)));
  return Within(path, file->Commit());
}

std::string Beside(const std::string& origin, const std::string& path) {
  return std::filesystem::path(origin).parent_path() / path;
}

}  // namespace plait::internal
