#include "plait/tools/cli/reference_graphs.h"

#include <algorithm>
#include <array>
#include <set>

#include <absl/status/status_macros.h>
#include <nlohmann/json.hpp>

namespace plait::cli {
namespace {

using Json = nlohmann::json;
using Names = std::vector<std::string>;

constexpr std::array kEntryLists = {"inputs", "params", "nodes"};
constexpr std::array kReadLists = {"in", "of", "wrt", "seed"};

Names NamesAt(const Json& entry, const char* key) { return entry.value(key, Names()); }

Names DefinedBy(const Json& entry) {
  return entry.contains("op") ? NamesAt(entry, "out") : Names{entry["name"].get<std::string>()};
}

// f32, f16 or bf16, which are in that order from fine to coarse.
DType HalfOrF32(const Json& entry) {
  const absl::StatusOr<DType> dtype = ParseDType(entry.value("dtype", "f32"));
  return dtype.ok() && IsHalf(*dtype) ? *dtype : DType::kF32;
}

Json InF32(Json file) {
  for (const char* list : kEntryLists) {
    for (Json& entry : file[list]) {
      if (IsHalf(HalfOrF32(entry))) entry["dtype"] = "f32";
    }
  }
  return file;
}

Json InputLike(const std::string& name, const Tensor& value) {
  return {{"name", name}, {"dtype", Name(value.dtype())}, {"shape", value.shape()}};
}

}  // namespace

absl::StatusOr<ReferenceGraphs> ReferenceGraphs::Of(const Graph& graph) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, FormatGraph(graph));
  Json file = Json::parse(text);
  file.erase("mesh");
  if (!file.contains("params")) file["params"] = Json::array();

  ReferenceGraphs references;
  std::map<std::string, DType> coarsest;
  for (const char* list : kEntryLists) {
    for (Json& entry : file[list]) {
      if (entry.contains("placement")) entry["placement"] = Json::object();
      entry.erase("state_placement");
      if (entry.contains("device")) entry["device"] = 0;
      if (entry.value("op", "") == "grad") {
        references.requests_.push_back({NamesAt(entry, "of"), NamesAt(entry, "seed"),
                                        NamesAt(entry, "wrt"), NamesAt(entry, "out")});
      }
      DType dtype = HalfOrF32(entry);
      for (const char* key : kReadLists) {
        for (const std::string& var : NamesAt(entry, key)) dtype = std::max(dtype, coarsest[var]);
      }
      for (const std::string& var : DefinedBy(entry)) coarsest[var] = dtype;
    }
  }
  for (const Json& output : file["outputs"]) {
    references.coarsest_[output.is_string() ? output : output["name"]] =
        coarsest[output.is_string() ? output : output["var"]];
  }
  references.file_ = std::make_shared<const Json>(std::move(file));
  return references;
}

absl::StatusOr<Graph> ReferenceGraphs::Plain() const { return ParseGraph(file_->dump()); }

absl::StatusOr<Graph> ReferenceGraphs::Widened(const GradientRequest& request) const {
  Json file = InF32(*file_);
  std::set<std::string> outputs;
  for (const Names* names : {&request.of, &request.seeds, &request.wrt, &request.out}) {
    outputs.insert(names->begin(), names->end());
  }
  for (const Json& node : file["nodes"]) {
    if (node["op"] == "stop_grad") outputs.insert(DefinedBy(node)[0]);
  }
  file["outputs"] = outputs;
  return ParseGraph(file.dump());
}

absl::StatusOr<Graph> ReferenceGraphs::Nudged(const GradientRequest& request,
                                              const TensorMap& values) const {
  const Json original = InF32(*file_);
  Json file = original;
  file["nodes"] = Json::array();
  file.erase("updates");
  file.erase("recompute");
  std::map<std::string, std::string> renamed;
  const auto current = [&](const std::string& var) {
    return renamed.contains(var) ? renamed[var] : var;
  };
  for (const char* list : kEntryLists) {
    for (Json entry : original[list]) {
      for (const char* key : kReadLists) {
        if (!entry.contains(key)) continue;
        for (Json& var : entry[key]) var = current(var);
      }
      const Names defined = DefinedBy(entry);
      if (entry.value("op", "") == "stop_grad") {
        // Some operators take only pinned vars, and with one position all take them.
        file["inputs"].emplace_back(InputLike(defined[0], values.at(defined[0])))["device"] = 0;
      } else if (entry.contains("op") && !entry.contains("lr")) {  // Optimisers are left out.
        file["nodes"].push_back(std::move(entry));
      }
      for (const std::string& var : defined) {
        if (std::ranges::count(request.wrt, var) == 0) continue;
        file["inputs"].push_back(InputLike(NudgeOf(var), values.at(var)));
        file["nodes"].push_back({{"op", "add"},
                                 {"in", Names{var, NudgeOf(var)}},
                                 {"out", Names{renamed[var] = var + " (nudged)"}}});
      }
    }
  }
  file["outputs"] = Json::array();
  for (const std::string& var : std::set(request.of.begin(), request.of.end())) {
    file["outputs"].push_back({{"name", var}, {"var", current(var)}});
  }
  return ParseGraph(file.dump());
}

}  // namespace plait::cli
