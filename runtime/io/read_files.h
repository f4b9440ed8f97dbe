// Finding out which files some work has read.
#pragma once

#include <set>
#include <string>

namespace plait {

// This object collects the path of every file that Plait opens for reading on this thread,
// such as the external data of a model and the shards that an index names. A program can then
// avoid writing over them.
class ReadFiles {
 public:
  ReadFiles();
  ReadFiles(const ReadFiles&) = delete;
  ReadFiles& operator=(const ReadFiles&) = delete;
  ~ReadFiles();

  const std::set<std::string>& paths() const { return paths_; }

  // This is internal.
  static void Note(const std::string& path);

 private:
  ReadFiles* outer_;
  std::set<std::string> paths_;
};

}  // namespace plait
