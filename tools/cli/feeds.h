// Which tensor of which file feeds each input: the meaning of -i and --validate.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::cli {

struct Feed {
  std::shared_ptr<const TensorFile> file;
  std::string tensor;
  std::string path;
};

using Feeds = std::map<std::string, Feed>;

// Reads only the files' headers. An optional input that is fed becomes one of the graph's inputs.
// Errors name the `flag` that these `options` were given with.
absl::StatusOr<Feeds> OpenFeeds(std::string_view flag, const std::vector<std::string>& options,
                                Graph& graph);

}  // namespace plait::cli
