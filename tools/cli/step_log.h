// A CSV file with a row for each step.
#pragma once

#include <fstream>
#include <map>
#include <string>

#include <absl/status/status.h>

namespace plait::cli {

class StepLog {
 public:
  // An empty path keeps no log. The file's rows up to step `kept` stay, for a run that resumes.
  StepLog(std::string path, int64_t kept) : path_(std::move(path)), kept_(kept) {}

  absl::Status Add(int64_t step, const std::map<std::string, double>& scalars);

 private:
  absl::Status Open(const std::map<std::string, double>& scalars);

  std::string path_;
  int64_t kept_;
  std::ofstream file_;
};

}  // namespace plait::cli
