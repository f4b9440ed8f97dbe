#include "plait/graph/session/fingerprint.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "plait/graph/ir/attribute.h"

namespace plait::internal {
namespace {

// Returns a short list in full, and a long one as its length and a digest.
std::string Brief(const std::vector<std::string>& items, std::string_view what) {
  constexpr size_t kLongest = 400;
  const std::string all = absl::StrJoin(items, ", ");
  if (all.size() <= kLongest) return absl::StrCat("{", all, "}");
  return absl::StrCat(items.size(), " ", what, " with the digest ",
                      absl::Hex(std::hash<std::string>()(all)));
}

std::vector<std::string> Described(const std::vector<Declaration>& sources) {
  std::vector<std::string> items;
  items.reserve(sources.size());
  for (const Declaration& source : sources) {
    items.push_back(absl::StrCat(source.name, " ", source.dtype, Format(source.shape), " (",
                                 ToString(source.placement), ")"));
  }
  return items;
}

}  // namespace

Fingerprint FingerprintOf(const Program& program, const Target& target,
                          const SessionOptions& options) {
  std::vector<std::string> axes;
  axes.reserve(program.mesh.size());
  for (const auto& [name, size] : program.mesh) axes.push_back(absl::StrCat(name, "=", size));
  std::vector<std::string> devices;
  devices.reserve(target.topology.size());
  for (const Device& device : target.topology.devices) devices.push_back(device.name());
  std::vector<std::string> nodes = absl::StrSplit(Listing(program), '\n', absl::SkipEmpty());
  std::vector<std::string> results;
  for (const VarId var : program.Results()) results.push_back(program.NameOf(var));
  return {{"their versions of Plait", PLAIT_VERSION},
          {"their meshes", Brief(axes, "axes")},
          {"their devices", Brief(devices, "devices")},
          {"their graphs' inputs", Brief(Described(program.inputs.declared), "inputs")},
          {"their graphs' params", Brief(Described(program.params.declared), "params")},
          {"their graphs' states", Brief(Described(program.states.declared), "states")},
          {"their graphs' nodes", Brief(nodes, "nodes")},
          {"their graphs' outputs and updates", Brief(results, "vars")},
          {"whether they resume", options.checkpoint.empty() ? "no checkpoint" : "a checkpoint"},
          {"their precision", std::string(Name(options.precision.value_or(DType::kF32)))},
          {"their micro-batches", absl::StrCat(options.micro_batch, " rows")},
          {"full sharding", options.fully_shard ? "it on" : "it off"},
          {"reproducibility", options.reproducible ? "it on" : "it off"},
          {"fusion", target.optimisations.fuse ? "it on" : "it off"}};
}

Fingerprint FingerprintOf(int session, const PlanKey& key, const Compiled& compiled,
                          const std::vector<std::string>& fetched) {
  Fingerprint fingerprint = {{"the session that they run", absl::StrCat("number ", session)}};
  for (const Port& input : compiled.ports.inputs) {
    fingerprint.emplace_back("the shape of " + input.name, ToString(input.distribution.shape()));
  }
  std::vector<std::string> outputs;
  outputs.reserve(compiled.ports.outputs.size());
  for (const Port& output : compiled.ports.outputs) outputs.push_back(output.name);
  fingerprint.insert(
      fingerprint.end(),
      {{"their dims", absl::StrJoin(key.sizes, ", ", absl::PairFormatter("="))},
       {"the outputs that they ask for", Brief(outputs, "outputs")},
       {"the outputs that they fetch whole", Brief(fetched, "outputs")},
       {"updates", key.updates ? "them on" : "them off"},
       {"the messages of their plans",
        absl::StrCat("the digest ", absl::Hex(compiled.executable->plan().traffic_digest))}});
  return fingerprint;
}

}  // namespace plait::internal
