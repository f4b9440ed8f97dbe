// Reading files, and writing them so that they appear complete or not at all.
#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/runtime/io/held_signals.h"
#include "plait/runtime/io/on_link.h"

namespace plait::internal {

// A source is a file or an entry of an archive. Errors from the classes here leave out the path,
// which the caller adds.
class ByteSource {
 public:
  ByteSource(std::string path, int64_t size) : path_(std::move(path)), size_(size) {}
  ByteSource(const ByteSource&) = delete;
  ByteSource& operator=(const ByteSource&) = delete;
  virtual ~ByteSource() = default;

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  // Returns an error if the file ends before `end`.
  absl::Status Require(int64_t end) const;
  virtual absl::Status Read(int64_t offset, int64_t bytes, void* to) const = 0;
  absl::StatusOr<std::string> ReadText(int64_t offset, int64_t bytes) const;
  // This is true if a read costs only its own bytes, wherever it starts.
  virtual bool seekable() const { return false; }
  // Reads enough to tell the format, and for `DiagnoseWrongFileType`.
  absl::StatusOr<std::string> ReadStart() const;

 private:
  std::string path_;
  int64_t size_;
};

// Reads fail once the file has been changed in place, since they would mix old contents with new.
class InputFile final : public ByteSource {
 public:
  static absl::StatusOr<std::shared_ptr<const InputFile>> Open(const std::string& path);

  InputFile(std::string path, int descriptor, int64_t size, timespec modified)
      : ByteSource(std::move(path), size), descriptor_(descriptor), modified_(modified) {}
  ~InputFile() override;

  absl::Status Read(int64_t offset, int64_t bytes, void* to) const override;
  bool seekable() const override { return true; }

 private:
  bool Changed() const;

  int descriptor_;
  timespec modified_;
};

// The file replaces `path` only at `Commit`. Until then it has no name if the file system allows
// that, so not even a killed process leaves it behind. Otherwise, Ctrl-C waits for its removal. It
// must stay on one thread.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path,
                                                            OnLink on_link = OnLink::kFollow);

  // If one file cannot be committed, those before it are rolled back.
  static absl::Status CommitAll(std::span<const std::unique_ptr<OutputFile>> files);

  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Append(std::string_view bytes);
  absl::Status WriteAt(int64_t offset, std::string_view bytes);
  // Allocates so many bytes of the disk now, if the file system can.
  absl::Status Reserve(int64_t bytes);
  // Frees the descriptor until the next write, for a caller that has many files.
  absl::Status Suspend();
  absl::Status Commit();

 private:
  absl::Status Resume();
  absl::Status Close();
  absl::Status Rename();
  bool Exchange() const;

  HeldSignals signals_;
  std::string path_;
  std::string temporary_;
  bool named_ = false;
  bool replaces_ = false;
  int descriptor_ = -1;
  int64_t end_ = 0;               // This is the end of what has been written.
  std::optional<uint32_t> mode_;  // These are the permissions of the file that it replaces.
};

// If there is no folder at `path` yet, files go into a hidden one, which is renamed at `Commit`.
// The object must stay on one thread.
class OutputFolder {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFolder>> Create(const std::string& path);

  OutputFolder() = default;
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  // Its files are to be written here.
  const std::string& location() const { return hidden_.empty() ? path_ : hidden_; }
  absl::Status Commit();

 private:
  HeldSignals signals_;
  std::string path_;
  std::string hidden_;
};

// Replaces the file at `path` with `contents`. Errors name the path.
absl::Status WriteFile(const std::string& path, std::string_view contents);

// Resolves `path` relative to the folder that holds the file `origin`.
std::string Beside(const std::string& origin, const std::string& path);

}  // namespace plait::internal
