// Reading files, and writing them so that they appear complete or not at all.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

namespace plait::internal {

// Errors from both classes leave out the path, which the caller adds with what it knows.
class InputFile {
 public:
  static absl::StatusOr<std::shared_ptr<const InputFile>> Open(const std::string& path);

  InputFile(std::string path, int descriptor, int64_t size)
      : path_(std::move(path)), descriptor_(descriptor), size_(size) {}
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  // An error if the file ends before `end`.
  absl::Status Require(int64_t end) const;
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const;
  absl::StatusOr<std::string> ReadText(int64_t offset, int64_t bytes) const;

 private:
  std::string path_;
  int descriptor_;
  int64_t size_;
};

// Takes the place of `path` only at `Commit`. While it is open it has no name where the file system
// allows that, so not even a killed process leaves debris.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path);

  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Append(std::string_view bytes) const;
  // Ends the writing and frees the descriptor, for a caller that commits many files at once.
  absl::Status Close();
  absl::Status Commit();

 private:
  std::string path_;
  std::string temporary_;
  bool named_ = false;
  int descriptor_ = -1;
};

// Replaces the file at `path` with `contents`. Errors name the path.
absl::Status WriteFile(const std::string& path, std::string_view contents);

// `path` as seen from the folder that holds the file `origin`.
std::string Beside(const std::string& origin, const std::string& path);

}  // namespace plait::internal
