#include "plait/tools/cli/generate.h"

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <limits>

#include <absl/status/status_macros.h>
#include <nlohmann/json.hpp>

#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/ignored_options.h"
#include "plait/tools/cli/job.h"
#include "plait/tools/cli/profile.h"
#include "plait/tools/cli/results.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

absl::StatusOr<std::vector<int64_t>> ReadPrompt(const Job& job) {
  const auto feed = job.feeds().find("input_ids");
  if (feed == job.feeds().end() || job.feeds().size() > 1) {
    return BadUsage("give the prompt, and no other input, as -i input_ids=FILE");
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor ids, feed->second.file->Read(feed->second.tensor));
  const Shape& shape = ids.shape();
  if (shape.size() != 2 || shape[0] != 1 || shape[1] == 0 || IsFloat(ids.dtype()) ||
      ids.dtype() == DType::kBool) {
    return BadUsage("input_ids (input): the prompt must be integers of shape [1, L], with L at ",
                    "least 1, not ", Name(ids.dtype()), ToString(shape));
  }
  return ids.Values<int64_t>();
}

// The last token is never read, so it needs no room.
int64_t CapacityFor(const Job& job, int64_t prompt, int64_t new_tokens) {
  const DimSizes& dims = job.settings().dims;
  if (const auto given = dims.find("capacity"); given != dims.end()) return given->second;
  return prompt + std::clamp<int64_t>(new_tokens - 1, 0, std::numeric_limits<int64_t>::max() / 2);
}

// The first token comes from the run that reads the prompt, and each other from a step of its own.
class TokenTimes {
 public:
  void NoteToken() {
    last_ = Clock::now();
    if (tokens_++ == 0) first_ = last_;
  }

  double PromptRate(int64_t prompt) const { return Rate(tokens_ > 0 ? prompt : 0, start_, first_); }
  double StepRate() const { return Rate(tokens_ - 1, first_, last_); }

 private:
  using Clock = std::chrono::steady_clock;

  static double Rate(int64_t count, Clock::time_point from, Clock::time_point to) {
    if (count <= 0) return 0;
    return static_cast<double>(count) / std::chrono::duration<double>(to - from).count();
  }

  Clock::time_point start_ = Clock::now();
  Clock::time_point first_, last_;
  int64_t tokens_ = 0;
};

}  // namespace

absl::StatusOr<std::string> Generate(const Options& options, const RunOptions& run) {
  GenerateOptions generation = options.generation;
  generation.run = run;
  if (generation.sampling.temperature == 0) {
    WarnIfGiven(options, {"--top-k", "--top-p", "--seed"}, "there is no --temperature");
  }
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(options));
  ABSL_RETURN_IF_ERROR(CheckDestinations(job, options));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> prompt, ReadPrompt(job));
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(job.graph(), job.settings()));
  const int64_t capacity = CapacityFor(job, std::ssize(prompt), generation.new_tokens);
  ABSL_ASSIGN_OR_RETURN(Generator generator, Generator::Create(session, {capacity, options.chunk}));
  ABSL_RETURN_IF_ERROR(generator.Append(prompt));
  job.Announce("generating");

  TokenTimes times;
  Profile prompt_profile, step_profile;
  if (options.profile) generation.run.observers = {&prompt_profile};
  std::vector<int64_t> tokens;
  tokens.reserve(std::min(capacity, generation.new_tokens));
  generation.on_token = [&](int64_t token) {
    tokens.push_back(token);
    times.NoteToken();
    if (options.profile) generation.run.observers = {&step_profile};
    if (options.json) return true;
    std::printf("%s%" PRId64, tokens.size() > 1 ? " " : "", token);
    return std::fflush(stdout) == 0 || !options.output.empty();
  };
  // If a later step fails, the tokens so far are still saved and printed.
  absl::Status status = generator.Generate({}, generation).status();
  if (tokens.empty()) ABSL_RETURN_IF_ERROR(status);
  ABSL_ASSIGN_OR_RETURN(const Tensor row, Tensor::Of({1, std::ssize(tokens)}, tokens));
  ABSL_ASSIGN_OR_RETURN(Results results, Results::Whole(options.output, {{"tokens", row}}));
  ABSL_RETURN_IF_ERROR(std::move(results).Commit({"tokens"}).status());
  std::string report = "\n";
  if (options.profile) {
    const auto steps = static_cast<int>(std::ssize(tokens) - 1);
    absl::StrAppend(&report, "\nthe prompt\n", prompt_profile.Format(1), "\neach later token\n",
                    step_profile.Format(steps));
  } else if (options.json) {
    const nlohmann::json rates = {{"tokens", tokens},
                                  {"prompt_tokens_per_s", times.PromptRate(std::ssize(prompt))},
                                  {"new_tokens_per_s", times.StepRate()}};
    report = rates.dump() + "\n";
  }
  if (status.ok()) return report;
  std::fputs(report.c_str(), stdout);
  std::fflush(stdout);
  return status;
}

}  // namespace plait::cli
