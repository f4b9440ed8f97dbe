#include "plait/tools/cli/serve.h"

#include <filesystem>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/job.h"
#include "plait/tools/cli/terminal.h"
#include "plait/tools/serve/serve.h"

namespace plait::cli {
namespace {

// Only a decoder has the dim "capacity". Its export does not, and nor need the other models.
absl::StatusOr<Job> LoadJob(Options options) {
  absl::StatusOr<Job> job = Job::Load(options);
  const auto is_capacity = [](const std::string& dim) { return dim.starts_with("capacity="); };
  if (job.ok() || options.command == "generate" || std::erase_if(options.dims, is_capacity) == 0) {
    return job;
  }
  return Job::Load(options);
}

// A file whose path has an "=" is taken whole.
serve::ModelSource SourceOf(const std::string& argument, Options options) {
  std::error_code error;
  const size_t equals = argument.find('=');
  const bool named = equals != std::string::npos && !std::filesystem::exists(argument, error);
  options.graph = named ? argument.substr(equals + 1) : argument;
  std::string name = options.given.contains("--name") ? options.model_name
                     : named ? argument.substr(0, equals)
                             : std::filesystem::path(argument).stem().string();
  auto load = [options = std::move(options),
               first = true](bool for_generation) mutable -> absl::StatusOr<serve::LoadedGraph> {
    options.command = for_generation ? "generate" : "serve";
    ABSL_ASSIGN_OR_RETURN(Job job, LoadJob(options));
    if (std::exchange(first, false)) job.Announce("running");
    SessionOptions settings = job.settings();
    return serve::LoadedGraph{std::move(job).TakeGraph(), std::move(settings)};
  };
  return {std::move(name), std::move(load)};
}

}  // namespace

absl::StatusOr<std::string> Serve(const Options& options) {
  for (const char* flag : {"--name", "--weights"}) {
    if (options.more_graphs.empty() || !options.given.contains(flag)) continue;
    return BadUsage(flag, " is for one model, but there are ", options.more_graphs.size() + 1);
  }
  std::vector<serve::ModelSource> sources = {SourceOf(options.graph, options)};
  for (const std::string& more : options.more_graphs) sources.push_back(SourceOf(more, options));
  const std::string names = absl::StrJoin(
      sources, ", ", [](std::string* text, const auto& source) { *text += source.name; });

  serve::Options server = options.server;
  server.threads = options.threads;
  server.max_memory = options.max_memory;
  server.timeout = options.timeout.value_or(server.timeout);
  ABSL_RETURN_IF_ERROR(serve::Serve(sources, server, [&](const std::string& url) {
    Inform(absl::StrCat("serving ", names, " at ", url));
  }));
  return "";
}

}  // namespace plait::cli
