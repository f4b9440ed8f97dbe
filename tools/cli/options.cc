#include "plait/tools/cli/options.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "plait/tools/serve/flags.h"

namespace plait::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  plait run graph.json -i inputs.safetensors -o outputs.safetensors
  plait run graph.json -i ids=ids.npy --mesh dp=2,tp=2
  plait run model.onnx -i inputs.npz --mesh tp=2 --auto-shard
  plait run train.json -i pairs.safetensors --batch 256 --save checkpoint.safetensors
  mpirun -n 4 plait --mpi run graph.json -i inputs.npz --mesh dp=4
  plait generate model.onnx -i input_ids=prompt.npy --new-tokens 64
  plait bench graph.json --random 0 --dim batch=8
  plait plan graph.json --dim batch=8 --mesh dp=64

It exits with 2 if the usage or the input is wrong, and with 1 on any other failure.)";

CLI::Validator Positive() {
  return {[](const std::string& text) {
            return std::strtod(text.c_str(), nullptr) > 0
                       ? ""
                       : "expected a positive number, not " + text;
          },
          ""};
}

CLI::Validator NotNegative() {
  return {[](const std::string& text) {
            return text.starts_with('-') ? "expected a count, not " + text : "";
          },
          ""};
}

// An unset shell variable gives an empty path, which must not pass for no option at all.
CLI::Validator NotEmpty() {
  return {[](const std::string& text) { return text.empty() ? "the path is empty" : ""; }, ""};
}

// Turns "1.5GiB" into a number of bytes.
std::string InBytes(const std::string& text) {
  char* end = nullptr;
  double bytes = std::strtod(text.c_str(), &end);
  const std::string unit = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(end));
  const size_t power = unit.empty() ? 0 : std::string_view("KMGT").find(unit[0]) + 1;
  const std::string suffix = unit.substr(power > 0 ? 1 : 0);
  bytes *= std::pow(suffix == "B" ? 1000 : 1024, power);
  if ((suffix.empty() || suffix == "B" || suffix == "IB") && bytes >= 1 && bytes < 0x1p63) {
    return std::to_string(static_cast<int64_t>(bytes));
  }
  throw CLI::ValidationError("expected a size such as 4096, 800MB or 1.5GiB, not " + text);
}

// Each use of the option takes one value, so that GRAPH may follow it.
CLI::Option* AddRepeatable(CLI::App& app, const std::string& name, std::vector<std::string>& values,
                           const std::string& form, const std::string& help) {
  return app.add_option(name, values, help)->allow_extra_args(false)->option_text(form);
}

template <class Choice>
void AddChoice(CLI::App& app, const std::string& name, Choice& choice,
               const std::vector<std::string>& words, const std::string& help) {
  const auto choose = [&choice, words](const std::string& word) {
    choice = static_cast<Choice>(std::ranges::find(words, word) - words.begin());
  };
  app.add_option_function<std::string>(name, choose, help)
      ->check(CLI::IsMember(words))
      ->option_text(absl::StrJoin(words, "|"));
}

void AddGpuOptions(CLI::App& command, CudaOptions& cuda) {
  AddChoice(command, "--transport", cuda.transport, {"auto", "copy", "nccl"},
            "What moves data between GPUs (auto: copies between peers, or else NCCL)");
  AddChoice(command, "--cuda-graph", cuda.capture, {"auto", "on", "off"},
            "Replay a plan's GPU work as CUDA graphs (auto: from its second run)");
  command.add_flag("--tf32", cuda.tf32, "Let f32 matrix products on a GPU use TF32");
  const auto set_margins = [&cuda](const std::string& text) {
    const std::vector<std::string> sizes = absl::StrSplit(text, ',');
    if (sizes.size() != 2 || !absl::SimpleAtoi(sizes[0], &cuda.forward_sm_margin) ||
        !absl::SimpleAtoi(sizes[1], &cuda.backward_sm_margin) ||
        std::min(cuda.forward_sm_margin, cuda.backward_sm_margin) < 0) {
      throw CLI::ValidationError("--sm-margin: expected two counts, such as 8,16, not " + text);
    }
  };
  command
      .add_option_function<std::string>(
          "--sm-margin", set_margins,
          "Keep so many multiprocessors free of the forward and the backward norm kernels")
      ->option_text("F,B");
}

void AddQuantizeOption(CLI::App& command, Quantization& quantize) {
  const auto choose = [&quantize](const std::string& word) {
    quantize = word == "int8" ? Quantization::kInt8 : Quantization::kInt4;
  };
  command
      .add_option_function<std::string>("--quantize", choose,
                                        "Quantise the weights of matrix products as they load")
      ->check(CLI::IsMember({"int8", "int4"}))
      ->option_text("int8|int4");
}

void AddPrecisionOption(CLI::App& command, std::optional<DType>& precision) {
  const auto choose = [&precision](const std::string& word) {
    precision = word == "bf16" ? DType::kBF16 : DType::kF16;
  };
  command
      .add_option_function<std::string>(
          "--precision", choose, "Compute an f32 graph's products in this type; params stay f32")
      ->check(CLI::IsMember({"bf16", "f16"}))
      ->option_text("bf16|f16");
}

void AddMeshOptions(CLI::App& command, Options& options) {
  AddRepeatable(command, "--dim", options.dims, "NAME=N", "Give a named dim its size; repeatable")
      ->delimiter(',');
  AddRepeatable(command, "--mesh", options.mesh, "AXIS=N,...",
                "Set the sizes of mesh axes, adding those that the graph lacks")
      ->delimiter(',');
  AddRepeatable(
      command, "--shard", options.shards, "GLOB=AXIS:DIM[/UNIT]",
      "Split the matching inputs and params along tensor axis DIM over a mesh axis; repeatable");
  command.add_flag(
      "--auto-shard", options.auto_shard,
      "Split the batch over mesh axis dp, the weights over tp and the sequence over sp");
}

CLI::App& AddGraphCommand(CLI::App& app, const std::string& name, const std::string& help,
                          Options& options) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("GRAPH", options.graph, "A graph file or an ONNX model")
      ->required()
      ->option_text(" ");
  AddRepeatable(
      command, "-i,--input", options.inputs, "[NAME=]FILE",
      "Feed inputs by name from a .safetensors or .npz file, or one from a .npy file; repeatable");
  command.add_option("--weights", options.weights, "Use these weights instead of the graph's")
      ->check(NotEmpty())
      ->option_text("FILE");
  command
      .add_option("--random", options.random_seed,
                  "Fill the inputs and params that were not given with random values")
      ->option_text("SEED");
  AddMeshOptions(command, options);
  AddRepeatable(
      command, "--devices", options.devices, "DEVICE,...",
      "Devices, dealt to the mesh positions in turn (default: a GPU each, or else the CPU)")
      ->delimiter(',');
  command
      .add_option("--threads", options.threads,
                  "CPU threads in all (default: as many as this process may use)")
      ->check(Positive())
      ->option_text("N");
  command.add_option("--timeout", options.timeout, "Stop a run that takes longer")
      ->check(Positive())
      ->option_text("SECONDS");
  command
      .add_option("--max-memory", options.max_memory,
                  "Refuse a run that needs more on a device, such as 512MiB (default: all it has)")
      ->transform(InBytes)
      ->option_text("BYTES");
  command.add_flag("--no-fuse", options.no_fuse, "Run each fused operator as its decomposition");
  command.add_flag("--reproducible", options.reproducible,
                   "Give the bits of one device on any mesh, and in any micro-batches");
  AddQuantizeOption(command, options.quantize);
  AddGpuOptions(command, options.cuda);
  return command;
}

void AddPath(CLI::App& command, const std::string& name, std::string& path, const std::string& form,
             const std::string& help) {
  command.add_option(name, path, help)->check(NotEmpty())->option_text(form);
}

void AddStepOptions(CLI::App& run, Options& options) {
  run.add_option("--steps", options.steps,
                 "Run until so many steps are done, applying updates (default: each batch once)")
      ->check(NotNegative())
      ->option_text("N");
  run.add_option("--batch", options.batch, "Walk through the input files, so many rows a step")
      ->check(Positive())
      ->option_text("N");
  run.add_option("--shuffle", options.shuffle, "Train on the rows in a new random order each epoch")
      ->check(NotNegative())
      ->needs("--batch")
      ->option_text("SEED");
  AddRepeatable(run, "--validate", options.validation, "[NAME=]FILE",
                "Score these inputs before the first step and after the last; repeatable");
  run.add_option("--validate-every", options.validate_every, "Score them after every N steps too")
      ->check(Positive())
      ->needs("--validate")
      ->option_text("N");
  AddPath(run, "--save", options.save, "FILE",
          "Save a checkpoint of all params: at the end, by the clock, and if the run is cut short");
  run.add_option("--save-every", options.save_every, "Save it after every N steps too")
      ->check(Positive())
      ->needs("--save")
      ->option_text("N");
  run.add_option("--save-interval", options.save_interval,
                 "Save it this often (default: each minute, or less often if saving is slow)")
      ->check(Positive())
      ->needs("--save")
      ->option_text("SECONDS");
  run.add_flag("--overwrite", options.overwrite,
               "Let a fresh start replace a checkpoint, an export and a log");
  AddPath(run, "--resume", options.resume, "FILE", "Go on from a checkpoint, on any mesh");
  AddRepeatable(run, "--export", options.exports, "[NAME=]FILE",
                "Save the trained weights, or the model NAME, as .safetensors or .onnx")
      ->check(NotEmpty());
  AddRepeatable(run, "--like", options.likes, "[NAME=]FILE",
                "Export under the names and in the layouts of the model's original checkpoint")
      ->check(NotEmpty());
  AddPath(run, "--log", options.log, "FILE", "Write each step's scalar outputs as CSV");
}

void AddMemoryOptions(CLI::App& command, Options& options) {
  command
      .add_option("--micro-batch", options.micro_batch,
                  "Run so many rows at a time, with the results and gradients of the whole batch")
      ->check(Positive())
      ->option_text("N");
  command.add_flag("--fully-shard", options.fully_shard,
                   "Split the params, their gradients and the optimiser's state over mesh axis dp");
}

void AddWorkCommands(CLI::App& app, Options& options) {
  CLI::App& run = AddGraphCommand(app, "run", "Run a graph and summarise its outputs", options);
  AddPath(run, "-o,--output", options.output, "OUT",
          "Save the outputs to a .safetensors file, or as .npy files in a folder");
  AddPath(run, "--trace", options.trace, "FILE", "Save a timeline that Perfetto opens");
  run.add_flag("--stop-at-nan", options.stop_at_nan,
               "Fail at the first node that makes a NaN, or if an input or a param has one");
  AddStepOptions(run, options);

  CLI::App& bench = AddGraphCommand(
      app, "bench", "Time warm runs, with inputs and outputs left on their devices", options);
  bench.add_option("--runs", options.runs, "How many runs to time (default: 20)")
      ->check(Positive())
      ->option_text("N");
  bench.add_flag("--profile", options.profile, "Show the time of each operator too")
      ->excludes(bench.add_flag("--json", options.json, "Print JSON"));

  CLI::App& plan =
      AddGraphCommand(app, "plan", "Show what a run would do, without devices or weights", options);
  plan.add_flag("--instructions", options.instructions, "List every instruction too")
      ->excludes(plan.add_flag("--json", options.json, "Print JSON"));
  AddPath(plan, "--svg", options.svg, "FILE", "Draw the kernels, copies and waits");

  CLI::App& check = AddGraphCommand(
      app, "check", "Compare the mesh with one device, and gradients with finite differences",
      options);
  check
      .add_option("--tolerance", options.tolerance,
                  "The error allowed against one device (default: 1e-4; f16 0.01; bf16 0.05)")
      ->check(CLI::NonNegativeNumber.description(""))
      ->option_text("ERROR")
      ->excludes("--reproducible");

  for (CLI::App* command : {&run, &bench, &plan}) AddPrecisionOption(*command, options.precision);
  for (CLI::App* command : {&run, &bench, &plan, &check}) AddMemoryOptions(*command, options);
  for (CLI::App* command : {&run, &plan, &check}) {
    AddRepeatable(*command, "--fetch", options.fetches, "VAR",
                  "Make an inner var an output too; repeatable");
  }
}

void AddGenerateCommand(CLI::App& app, Options& options) {
  CLI::App& command =
      AddGraphCommand(app, "generate", "Continue a prompt with a language model", options);
  GenerateOptions& generation = options.generation;
  Sampling& sampling = generation.sampling;
  command.add_option("--new-tokens", generation.new_tokens, "Make at most so many tokens")
      ->required()
      ->check(NotNegative())
      ->option_text("N");
  command.add_option("--stop-token", generation.stop_tokens, "End after this token; repeatable")
      ->allow_extra_args(false)
      ->check(NotNegative())
      ->option_text("ID");
  command
      .add_option("--temperature", sampling.temperature,
                  "Sample at this temperature (default: take the likeliest token)")
      ->option_text("T");
  command.add_option("--top-k", sampling.top_k, "Sample from the K likeliest tokens")
      ->option_text("K");
  command
      .add_option("--top-p", sampling.top_p, "Sample from the likeliest tokens that add up to P")
      ->option_text("P");
  command.add_option("--seed", sampling.seed, "The seed for sampling (default: 0)")
      ->option_text("N");
  command
      .add_option("--chunk", options.chunk, "Read the prompt so many tokens a run (default: 256)")
      ->check(Positive())
      ->option_text("N");
  AddPath(command, "-o,--output", options.output, "OUT",
          "Save the new tokens to a .safetensors file, or as tokens.npy in a folder");
  command.add_flag("--profile", options.profile, "Show the time of each operator too")
      ->excludes(command.add_flag("--json", options.json, "Print the tokens and rates as JSON"));
}

void AddServeCommand(CLI::App& app, Options& options) {
  CLI::App& command = AddGraphCommand(app, "serve", "Serve graphs over HTTP", options);
  command.remove_option(command.get_option("--input"));
  command.get_option("GRAPH")->description("A graph file or an ONNX model; NAME=GRAPH names it");
  command.add_option("MORE", options.more_graphs, "Further models, in the same form")
      ->option_text("...");
  command
      .add_option("--name", options.model_name,
                  "A single model's name in URLs (default: the graph file's)")
      ->option_text("NAME");
  serve::AddFlags(command, options.server, InBytes);
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv, const std::string& version) {
  Options options;
  CLI::App app("Plait runs a dataflow graph, forward and backward, on a mesh of devices.", "plait");
  app.set_version_flag("--version", "plait " + version);
  app.add_flag("--mpi", options.mpi, "Share the mesh with the other processes that mpirun started");
  app.require_subcommand(0, 1);

  AddWorkCommands(app, options);
  AddGenerateCommand(app, options);
  AddServeCommand(app, options);

  CLI::App& import =
      *app.add_subcommand("import", "Write an ONNX model as a graph file and its weights");
  import.add_option("MODEL", options.graph, "An ONNX model")->required()->option_text(" ");
  import
      .add_option("-o,--output", options.output,
                  "The graph file; a .safetensors file goes beside it")
      ->required()
      ->check(NotEmpty())
      ->option_text("GRAPH");
  import.add_flag("--overwrite", options.overwrite, "Replace a graph file that has been edited");
  AddMeshOptions(import, options);
  AddQuantizeOption(import, options.quantize);
  AddPath(import, "--weights", options.weights, "FILE",
          "Quantise these weights instead of the model's");
  import.get_option("--weights")->needs("--quantize");
  import.get_option("--dim")->needs("--auto-shard");  // The graph file keeps its dims' names.

  app.add_subcommand("ops", "List the operators");
  app.add_subcommand("schema", "Print a JSON Schema for graph files");
  app.add_subcommand("devices", "List the devices");
  app.footer(kFooter);
  app.get_formatter()->enable_footer_formatting(false);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitBadInput;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kExitBadInput;
  }
  const CLI::App& command = *app.get_subcommands()[0];
  options.command = command.get_name();
  for (const CLI::Option* option : command.parse_order()) options.given.insert(option->get_name());
  return options;
}

}  // namespace plait::cli
