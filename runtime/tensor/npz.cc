#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#define MINIZ_NO_ZLIB_COMPATIBLE_NAMES
#include <miniz.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/tensor/formats.h"

namespace plait::internal {
namespace {

class ZipArchive {
 public:
  explicit ZipArchive(std::shared_ptr<const InputFile> file) : file_(std::move(file)) {
    zip_.m_pIO_opaque = this;
    zip_.m_pRead = [](void* opaque, mz_uint64 offset, void* to, size_t bytes) -> size_t {
      auto& self = *static_cast<ZipArchive*>(opaque);
      const auto size = static_cast<mz_uint64>(self.file_->size());
      if (offset > size || bytes > size - offset) return 0;
      self.disk_ = self.file_->Read(static_cast<int64_t>(offset), static_cast<int64_t>(bytes), to);
      return self.disk_.ok() ? bytes : 0;
    };
  }
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;
  ~ZipArchive() { mz_zip_reader_end(&zip_); }

  // Reads the directory, and returns how many entries it has.
  absl::StatusOr<mz_uint> Open() {
    if (mz_zip_reader_init(&zip_, file_->size(), MZ_ZIP_FLAG_DO_NOT_SORT_CENTRAL_DIRECTORY)) {
      return mz_zip_reader_get_num_files(&zip_);
    }
    const mz_zip_error error = mz_zip_peek_last_error(&zip_);
    if (disk_.ok() &&
        (error == MZ_ZIP_FAILED_FINDING_CENTRAL_DIR || error == MZ_ZIP_NOT_AN_ARCHIVE)) {
      return BadInput("the file is truncated: it is a zip archive with no directory at its end");
    }
    return Failure();
  }

  std::string NameOf(mz_uint entry) {
    std::string name(mz_zip_reader_get_filename(&zip_, entry, nullptr, 0), '\0');
    mz_zip_reader_get_filename(&zip_, entry, name.data(), name.size());
    if (!name.empty()) name.pop_back();
    return name;
  }

  absl::StatusOr<int64_t> UnpackedSize(mz_uint entry) {
    constexpr mz_uint64 kBestRatio = 1032;  // Deflate compresses no better than this.
    mz_zip_archive_file_stat info;
    if (!mz_zip_reader_file_stat(&zip_, entry, &info)) return Failure();
    if (!info.m_is_supported) {
      return BadInput("it is encrypted, or compressed by a method other than deflate");
    }
    if (std::cmp_greater(info.m_comp_size, file_->size()) ||
        info.m_uncomp_size > info.m_comp_size * (info.m_method == 0 ? 1 : kBestRatio)) {
      return BadInput("the zip archive is damaged: ", info.m_comp_size, " bytes cannot unpack to ",
                      info.m_uncomp_size);
    }
    return static_cast<int64_t>(info.m_uncomp_size);
  }

  // This selects some bytes of an entry.
  struct Range {
    int64_t begin;
    int64_t end;
    char* to;
    bool to_the_end;  // If set, the rest of the entry is read too, to verify its checksum.
    int64_t reached = 0;
  };

  absl::Status Unpack(mz_uint entry, Range range) {
    const auto take = [](void* opaque, mz_uint64 offset, const void* from, size_t bytes) -> size_t {
      auto& wanted = *static_cast<Range*>(opaque);
      const auto at = static_cast<int64_t>(offset);
      wanted.reached = at + static_cast<int64_t>(bytes);
      const int64_t begin = std::max(at, wanted.begin);
      if (const int64_t end = std::min(wanted.reached, wanted.end); begin < end) {
        std::memcpy(wanted.to + (begin - wanted.begin),
                    static_cast<const char*>(from) + (begin - at), end - begin);
      }
      return wanted.reached < wanted.end || wanted.to_the_end ? bytes : 0;
    };
    const std::scoped_lock lock(mutex_);
    const bool whole = mz_zip_reader_extract_to_callback(&zip_, entry, take, &range, 0);
    return range.reached >= range.end && (whole || !range.to_the_end) ? absl::OkStatus()
                                                                      : Failure();
  }

 private:
  absl::Status Failure() {
    if (!disk_.ok()) return disk_;
    const mz_zip_error error = mz_zip_get_last_error(&zip_);
    if (error == MZ_ZIP_ALLOC_FAILED) return PastLimit("out of memory");
    return BadInput("the zip archive is damaged: ", mz_zip_get_error_string(error));
  }

  std::shared_ptr<const InputFile> file_;
  std::mutex mutex_;
  mz_zip_archive zip_{};
  absl::Status disk_;  // This is the status of the last read.
};

class ZipEntry final : public ByteSource {
 public:
  ZipEntry(std::string path, int64_t size, std::shared_ptr<ZipArchive> archive, mz_uint entry)
      : ByteSource(std::move(path), size), archive_(std::move(archive)), entry_(entry) {}

  absl::Status Read(int64_t offset, int64_t bytes, void* to) const override {
    const int64_t end = offset + bytes;
    return archive_->Unpack(entry_, {offset, end, static_cast<char*>(to), end == size()});
  }

 private:
  std::shared_ptr<ZipArchive> archive_;
  mz_uint entry_;
};

absl::StatusOr<StoredTensor> LocateEntry(const std::string& path,
                                         const std::shared_ptr<ZipArchive>& archive,
                                         mz_uint entry) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, archive->UnpackedSize(entry));
  return LocateNpy(std::make_shared<const ZipEntry>(path, size, archive, entry));
}

}  // namespace

absl::StatusOr<StoredTensors> ListNpz(const std::shared_ptr<const InputFile>& file) {
  constexpr std::string_view kSuffix = ".npy";
  const auto archive = std::make_shared<ZipArchive>(file);
  ABSL_ASSIGN_OR_RETURN(const mz_uint entries, archive->Open());
  StoredTensors tensors;
  for (mz_uint entry = 0; entry < entries; ++entry) {
    std::string name = archive->NameOf(entry);
    if (!name.ends_with(kSuffix)) continue;
    name.resize(name.size() - kSuffix.size());
    const absl::StatusOr<StoredTensor> stored =
        LocateEntry(absl::StrCat(file->path(), ": ", name), archive, entry);
    tensors[name] = stored.ok() ? *stored : StoredTensor{.layout = stored.status()};
  }
  if (tensors.empty() && entries > 0) return BadInput("this zip archive holds no .npy files");
  return tensors;
}

}  // namespace plait::internal
