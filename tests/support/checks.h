// Declares what most tests use to run a graph and to judge the result.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <utility>

#include "plait/tests/support/array.h"

namespace plait::test {

// Each fails the test on an error, from any thread that catches the exception.
inline void Ok(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <class T>
T Ok(absl::StatusOr<T> result) {
  Ok(result.status());
  return *std::move(result);
}

// Checks that this is an error of the given kind, whose message has all the words.
void CheckError(const absl::Status& status, const std::vector<std::string>& words,
                absl::StatusCode code = absl::StatusCode::kInvalidArgument);

// Checks each value to within `tolerance` of the larger of 1 and the largest expected magnitude.
// NaNs and infinities must match.
void CheckClose(const Tensor& got, const Array& want, double tolerance = 1e-6);

bool SameBits(const Tensor& a, const Tensor& b);

// Returns the devices and CUDA options of the command line. Tests tagged [anywhere] run on these.
SessionOptions& Hardware();

// Returns `options` with no more devices than the graph's mesh has positions.
SessionOptions Fitted(SessionOptions options, const Graph& graph);

// These compile or run a graph on `Hardware()`.
Session SessionOf(const Graph& graph, int threads = 2);
TensorMap RunOnce(const Graph& graph, const TensorMap& inputs = {}, int threads = 2);

// Makes a new folder, and removes it when it is destroyed.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();

  std::string operator/(const std::string& name) const { return path_ / name; }
  // Returns the file's path.
  std::string Write(const std::string& name, const std::string& contents) const;
  std::string Read(const std::string& name) const;
  int64_t entries() const;

 private:
  std::filesystem::path path_;
};

}  // namespace plait::test
