#include <utility>

#include <nlohmann/json.hpp>

#include "plait/graph/ir/attribute_json.h"
#include "plait/graph/report/report.h"

namespace plait {
namespace internal {
namespace {

OrderedJson PortsJson(const std::vector<PlanReport::Port>& ports) {
  OrderedJson::object_t by_name;
  for (const PlanReport::Port& port : ports) {
    OrderedJson json = {{"dtype", Name(port.dtype)}, {"shape", port.shape}};
    json[port.placement.device ? "device" : "placement"] = ToJson(port.placement);
    if (!port.placement.device) json["pieces"] = port.pieces;
    by_name.emplace_back(port.name, std::move(json));
  }
  return by_name;
}

OrderedJson PositionsJson(const std::vector<PlanReport::Position>& positions) {
  OrderedJson::array_t list;
  for (const PlanReport::Position& position : positions) {
    list.push_back({{"device", position.device},
                    {"workspace_bytes", position.workspace_bytes},
                    {"param_bytes", position.param_bytes},
                    {"gradient_bytes", position.gradient_bytes},
                    {"input_bytes", position.input_bytes},
                    {"output_bytes", position.output_bytes}});
  }
  return list;
}

OrderedJson MovesJson(const std::vector<PlanReport::Move>& moves) {
  OrderedJson::array_t list;
  for (const PlanReport::Move& move : moves) {
    list.push_back({{"node", move.node}, {"bytes", move.bytes}});
    if (move.var.empty()) continue;
    list.back().update({{"var", move.var}, {"from", ToJson(move.from)}, {"to", ToJson(move.to)}});
  }
  return list;
}

}  // namespace
}  // namespace internal

std::string PlanReport::ToJson() const {
  return internal::FormatJsonDocument({{"moved_bytes", moved_bytes},
                                       {"workspace_bytes", workspace_bytes},
                                       {"memory_bytes", memory_bytes},
                                       {"kernels", kernels},
                                       {"copies", copies},
                                       {"waits", waits},
                                       {"inputs", internal::PortsJson(inputs)},
                                       {"outputs", internal::PortsJson(outputs)},
                                       {"device_bytes", device_bytes},
                                       {"positions", internal::PositionsJson(positions)},
                                       {"moves", internal::MovesJson(moves)}});
}

}  // namespace plait
