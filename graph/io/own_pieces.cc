#include "plait/graph/io/own_pieces.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/json.h"

namespace plait::internal {
namespace {

absl::StatusOr<Distribution> DistributionOfPieces(const std::vector<Shape>& pieces,
                                                  const Declaration& input,
                                                  const std::vector<std::string>& partial,
                                                  const Mesh& mesh) {
  if (Count(pieces) != mesh.size()) {
    return BadInput("it has ", pieces.size(), " pieces in all, but the mesh has ", mesh.size(),
                    " positions");
  }
  // Any sizes will do, so the placement only says which axes are cut.
  Placement cut = input.placement;
  for (auto& [axis, how] : cut.axes) how = Shard{std::get<Shard>(how).axis};
  for (const std::string& axis : partial) {
    if (cut.axes.emplace(axis, Partial{}).second && IsFloat(input.dtype)) continue;
    return BadInput("it cannot be partial on \"", axis, "\": it is split there, or not a float");
  }
  ABSL_ASSIGN_OR_RETURN(Distribution sharding,
                        Distribution::Resolve(cut, mesh, Shape(input.shape.size())));
  for (int axis = 0; Split& split : sharding.splits) {
    for (int piece = 0; piece < split.pieces(); ++piece) {
      const Shape& shape = pieces[sharding.device.value_or(mesh.Peer(split.over, 0, piece))];
      split.bounds[piece + 1] = split.bounds[piece] + (axis < Count(shape) ? shape[axis] : 0);
    }
    ++axis;
  }
  for (int position = 0; position < mesh.size(); ++position) {
    const Shape fitting = sharding.BoxAt(mesh, position).shape;
    if (!sharding.Includes(position) || pieces[position] == fitting) continue;
    return BadInput("position ", position, " has a piece of shape ", ToString(pieces[position]),
                    " where the others leave room for ", ToString(fitting));
  }
  return sharding;
}

}  // namespace

absl::StatusOr<std::map<std::string, Distribution>> MeasureOwnPieces(
    const std::vector<Declaration>& declared, const TensorRefs& inputs, const Mesh& mesh,
    Coordinator& coordinator) {
  std::map<std::string, Distribution> measured;
  if (std::ranges::none_of(inputs,
                           [](const auto& fed) { return fed.second.partial().has_value(); })) {
    return measured;
  }
  Json own = Json::object();
  for (int i = 0; i < Count(declared); ++i) {
    const auto fed = inputs.find(declared[i].name);
    if (fed == inputs.end()) continue;
    const auto& partial = fed->second.partial();
    if (!partial) continue;
    Json& entry = own[absl::StrCat(i)] = {{"partial", *partial}};
    entry["shapes"] = Json::array();
    for (const Tensor& piece : fed->second.tensors()) entry["shapes"].push_back(piece.shape());
  }

  ABSL_ASSIGN_OR_RETURN(const auto texts, coordinator.Gather("binding its own pieces", own.dump()));
  std::vector<Json> all;
  all.reserve(texts.size());
  for (const std::string& text : texts) all.push_back(Json::parse(text));
  for (int i = 0; i < Count(declared); ++i) {
    const std::string key = absl::StrCat(i);
    const std::string where = declared[i].name + " (input)";
    std::vector<Shape> pieces;
    for (const Json& one : all) {
      if (one.contains(key) != all[0].contains(key) ||
          (one.contains(key) && one[key]["partial"] != all[0][key]["partial"])) {
        return BadInput(where, ": ranks 0 and ", &one - all.data(), " feed it in different ways");
      }
      if (!one.contains(key)) continue;
      for (const Json& shape : one[key]["shapes"]) pieces.push_back(shape.get<Shape>());
    }
    if (!own.contains(key)) continue;
    ABSL_ASSIGN_OR_RETURN(
        measured[declared[i].name],
        Annotate(where, DistributionOfPieces(pieces, declared[i], own[key]["partial"], mesh)));
  }
  return measured;
}

}  // namespace plait::internal
