// A CSV file with a row for each step.
#pragma once

#include <fstream>
#include <map>
#include <string>

#include <absl/status/statusor.h>

namespace plait::cli {

using Scalars = std::map<std::string, double>;

class StepLog {
 public:
  // An empty path keeps no log. The file's rows up to step `kept` stay, for a run that resumes.
  // With `backs_up`, a file that would lose rows is first copied to a new name.
  StepLog(std::string path, int64_t kept, bool backs_up)
      : path_(std::move(path)), kept_(kept), backs_up_(backs_up) {}

  // Checks that a run with these scalars can continue the file. Nothing changes until `Add`.
  absl::Status Check(const Scalars& scalars) const { return KeptBytes(scalars).status(); }
  absl::Status Add(int64_t step, const Scalars& scalars);

 private:
  // Returns how much of the file stays, without the newline that ends it.
  absl::StatusOr<size_t> KeptBytes(const Scalars& scalars) const;
  absl::Status Open(const Scalars& scalars);

  std::string path_;
  int64_t kept_;
  bool backs_up_;
  std::ofstream file_;
};

}  // namespace plait::cli
