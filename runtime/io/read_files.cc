#include "plait/runtime/io/read_files.h"

#include <utility>

namespace plait {
namespace {

thread_local ReadFiles* innermost_collector = nullptr;

}  // namespace

ReadFiles::ReadFiles() : outer_(std::exchange(innermost_collector, this)) {}

ReadFiles::~ReadFiles() { innermost_collector = outer_; }

void ReadFiles::Note(const std::string& path) {
  for (ReadFiles* files = innermost_collector; files != nullptr; files = files->outer_) {
    files->paths_.insert(path);
  }
}

}  // namespace plait
