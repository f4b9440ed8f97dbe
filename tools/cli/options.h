// The command line, parsed.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/serve/options.h"

namespace plait::cli {

struct Options {
  std::string command;
  std::string graph;
  std::set<std::string> given;  // These are the long names of the options that were given.
  bool mpi = false;
  std::optional<Processes> processes;  // This is set once they have been joined.

  std::vector<std::string> inputs;
  std::string weights;
  std::optional<uint64_t> random_seed;
  std::vector<std::string> dims;
  std::vector<std::string> mesh;
  std::vector<std::string> shards;
  std::vector<std::string> fetches;
  bool auto_shard = false;
  bool no_fuse = false;
  Quantization quantize = Quantization::kNone;
  std::optional<DType> precision;
  int64_t micro_batch = 0;
  bool fully_shard = false;
  bool reproducible = false;
  std::vector<std::string> devices;
  CudaOptions cuda;
  int threads = 0;
  std::optional<double> timeout;
  int64_t max_memory = 0;

  std::optional<int64_t> steps;
  int64_t batch = 0;
  std::optional<uint64_t> shuffle;
  std::vector<std::string> validation;
  int64_t validate_every = 0;
  std::string save;
  int64_t save_every = 0;
  std::optional<double> save_interval;
  bool overwrite = false;
  std::vector<std::string> exports;
  std::vector<std::string> likes;
  std::string resume;
  std::string log;

  GenerateOptions generation;
  int64_t chunk = GeneratorOptions().chunk;

  std::string output;
  std::string trace;
  std::string svg;
  bool stop_at_nan = false;
  bool profile = false;
  std::optional<double> tolerance;
  int runs = 20;
  bool json = false;
  bool instructions = false;
  std::vector<std::string> more_graphs;
  std::string model_name;
  serve::Options server;
};

inline constexpr int kExitFailure = 1;
inline constexpr int kExitBadInput = 2;

// Returns the options, or else the exit status after printing help, the version or an error.
std::variant<Options, int> ParseOptions(int argc, char** argv, const std::string& version);

}  // namespace plait::cli
