#include <nlohmann/json.hpp>

#include "plait/graph/file/graph_file.h"
#include "plait/graph/ir/attribute_json.h"
#include "plait/graph/ir/core_operators.h"

namespace plait::internal {
namespace {

// This part does not depend on the operators. It uses draft 7, which editors support best.
constexpr std::string_view kFixedSchema = R"({
"$schema": "http://json-schema.org/draft-07/schema#",
"title": "Plait graph file",
"allowComments": true,
"type": "object",
"required": ["plait", "outputs"],
"properties": {
  "plait": {"description": "The format's version."},
  "mesh": {"description": "The axes of the mesh. Without it there is one position.", "type": "array",
    "items": {"type": "object", "required": ["name", "size"], "properties": {
      "name": {"$ref": "#/definitions/name"}, "size": {"type": "integer", "minimum": 1}}}},
  "dims": {"description": "Bounds on named dims.", "type": "object",
    "additionalProperties": {"type": "object", "properties": {"max": {"$ref": "#/definitions/size"}}}},
  "weights": {"description": "A checkpoint or its index, from this file's folder.", "type": "string"},
  "models": {"description": "The files that these nodes and params came from, for exports.",
    "type": "array", "items": {"type": "object", "properties": {
      "name": {"$ref": "#/definitions/name"}, "file": {"$ref": "#/definitions/name"}}}},
  "inputs": {"description": "Vars that each run is fed.", "type": "array",
    "items": {"type": "object", "required": ["name", "dtype", "shape"], "properties": {
      "name": {"$ref": "#/definitions/name"}, "dtype": {"$ref": "#/definitions/dtype"},
      "shape": {"type": "array", "items": {"$ref": "#/definitions/dim"}},
      "placement": {"$ref": "#/definitions/placement"}, "device": {"type": ["integer", "null"]}}}},
  "params": {"description": "Vars that are loaded once.", "type": "array",
    "items": {"type": "object", "required": ["name", "dtype", "shape"], "properties": {
      "name": {"$ref": "#/definitions/name"}, "dtype": {"$ref": "#/definitions/dtype"},
      "shape": {"type": "array", "items": {"$ref": "#/definitions/size"}},
      "placement": {"$ref": "#/definitions/placement"}, "device": {"type": ["integer", "null"]},
      "alias": {"$ref": "#/definitions/name"}, "buffer": {"type": "boolean"},
      "key": {"$ref": "#/definitions/name"}, "value": {"$ref": "#/definitions/literal"}}}},
  "optional_inputs": {"description": "Params that a run may be fed instead.", "type": "array",
    "items": {"$ref": "#/definitions/name"}},
  "folded": {"description": "Constants of an imported model, which weights cannot change.",
    "type": "object", "additionalProperties": {"$ref": "#/definitions/literal"}},
  "nodes": {"description": "Operators, each after those that it reads.", "type": "array",
    "items": {"$ref": "#/definitions/node"}},
  "outputs": {"description": "The vars that a run returns.", "type": "array", "minItems": 1,
    "items": {"anyOf": [{"$ref": "#/definitions/name"},
      {"type": "object", "required": ["name", "var"], "properties": {
        "name": {"$ref": "#/definitions/name"}, "var": {"$ref": "#/definitions/name"}}}]}},
  "updates": {"description": "For params, the vars whose values they take after a run.",
    "type": "object", "additionalProperties": {"$ref": "#/definitions/name"}},
  "recompute": {"description": "Spans whose inner values the backward pass computes again.",
    "type": "array", "items": {"type": "object", "required": ["from", "to"], "properties": {
      "from": {"$ref": "#/definitions/names"}, "to": {"$ref": "#/definitions/names"}}}}},
"definitions": {
  "names": {"type": "array", "minItems": 1, "items": {"$ref": "#/definitions/name"}},
  "name": {"type": "string", "minLength": 1},
  "size": {"type": "integer", "minimum": 0},
  "dim": {"type": ["integer", "string"], "minLength": 1},
  "number": {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]},
  "literal": {"anyOf": [{"$ref": "#/definitions/number"}, {"type": "boolean"},
    {"type": "array", "items": {"$ref": "#/definitions/literal"}}]},
  "placement": {"description": "How a var is placed along each mesh axis.", "type": "object",
    "additionalProperties": {"anyOf": [{"const": "partial"},
      {"type": "object", "required": ["shard"], "properties": {
        "shard": {"type": "integer"}, "unit": {"type": "integer", "minimum": 1},
        "sizes": {"type": "array", "minItems": 1, "items": {"$ref": "#/definitions/size"}}}}]}}}
})";

Json Defined(std::string_view name) { return {{"$ref", absl::StrCat("#/definitions/", name)}}; }
Json ListOf(Json items) { return {{"type", "array"}, {"items", std::move(items)}}; }

struct FieldSchema {
  Json operator()(const bool* /*field*/) const { return {{"type", "boolean"}}; }
  Json operator()(const int64_t* /*field*/) const { return {{"type", "integer"}}; }
  Json operator()(const double* /*field*/) const { return Defined("number"); }
  Json operator()(const std::string* /*field*/) const { return Defined("name"); }
  Json operator()(const DType* /*field*/) const { return Defined("dtype"); }
  Json operator()(const Dim* /*field*/) const { return Defined("dim"); }
  Json operator()(const Placement* /*field*/) const { return Defined("placement"); }
  Json operator()(const Tensor* /*field*/) const { return Defined("literal"); }

  Json operator()(const Choice& choice) const {
    Json values = Json::array();
    for (const std::string_view name : choice.names) {
      values.push_back(name == "true" || name == "false" ? Json(name == "true") : Json(name));
    }
    return {{"enum", values}};
  }

  template <class T>
  Json operator()(const std::vector<T>* /*field*/) const {
    return ListOf((*this)(static_cast<const T*>(nullptr)));
  }

  template <class T>
  Json operator()(const std::optional<T>* /*field*/) const {
    return {{"anyOf", {(*this)(static_cast<const T*>(nullptr)), {{"type", "null"}}}}};
  }

  template <class T>
  Json operator()(const std::map<std::string, T>* /*field*/) const {
    return {{"type", "object"}, {"additionalProperties", (*this)(static_cast<const T*>(nullptr))}};
  }
};

Json ModelSchema() {
  const Json names = ListOf(Defined("name"));
  return {{"type", "object"},
          {"required", {"file", "name"}},
          {"properties",
           {{"op", {{"description", "An ONNX model or a graph file, as a part of this graph."}}},
            {"in", names},
            {"out", names},
            {"file", Defined("name")},
            {"name", Defined("name")}}}};
}

Json InputsSchema(const OperatorInfo& info) {
  constexpr int kMany = 64;
  Json schema = ListOf(Defined("name"));
  schema["description"] = info.inputs;
  int count = 0;
  while (!info.CheckInputCount(count).ok()) ++count;
  schema["minItems"] = count;
  while (count < kMany && info.CheckInputCount(count + 1).ok()) ++count;
  if (count < kMany) schema["maxItems"] = count;
  return schema;
}

Json OperatorSchema(Operator& op) {
  const Json names = ListOf(Defined("name"));
  Json keys = {{"op", {{"description", op.info().summary}}}, {"out", names}};
  if (op.info().outputs > 0) keys["out"]["maxItems"] = op.info().outputs;
  Json required = Json::array();
  if (dynamic_cast<Grad*>(&op) != nullptr) {
    keys["of"] = keys["wrt"] = keys["seed"] = names;
    required = Json::array({"of", "wrt"});
  } else {
    keys["in"] = InputsSchema(op.info());
    if (!op.info().CheckInputCount(0).ok()) required.push_back("in");
  }
  if (op.info().kind == Kind::kOptimiser) {
    keys["in"]["minItems"] = 1;
    keys["params"] = names;
    keys["params"]["description"] = "Shell patterns that choose more params to train.";
  }
  for (const Attribute& attribute : op.attributes()) {
    Json& schema = keys[attribute.name] = std::visit(FieldSchema{}, attribute.field);
    if (attribute.presence == Attribute::kRequired) {
      required.push_back(attribute.name);
      continue;
    }
    // In draft 7, a reference makes a validator ignore the keys beside it.
    if (schema.contains("$ref")) schema = {{"allOf", Json::array({schema})}};
    schema["default"] = Json(ToJson(attribute));
  }
  return {{"type", "object"}, {"required", required}, {"properties", keys}};
}

// Allows remarks in every object, and forbids any other key that its schema does not list.
void CloseObjects(Json& schema) {
  if (!schema.is_structured()) return;
  for (Json& part : schema) CloseObjects(part);
  if (!schema.is_object() || schema.value("type", Json()) != "object") return;
  schema["properties"]["doc"] = schema["properties"]["$schema"] = Json::object();
  if (!schema.contains("additionalProperties")) schema["additionalProperties"] = false;
}

}  // namespace

std::string GraphFileSchema(const Registry& registry) {
  Json schema = *ParseJson(std::string(kFixedSchema));
  Json& keys = schema["properties"];
  keys["plait"]["const"] = kFormatVersion;
  keys["nodes"]["maxItems"] = Program::kMaxNodes;
  for (const char* sources : {"inputs", "params"}) {
    keys[sources]["items"]["properties"]["shape"]["maxItems"] = kMaxRank;
  }
  keys["states"] = keys["inputs"];
  keys["states"]["description"] = "Vars that stay on their devices between runs.";
  for (uint8_t dtype = 0; IsGraphType(DType{dtype}); ++dtype) {
    schema["definitions"]["dtype"]["enum"].push_back(Name(DType{dtype}));
  }

  Json node = {{"type", "object"}, {"additionalProperties", true}};
  node["required"] = Json::array({"op", "out"});
  const auto allow = [&](const std::string& op, Json keys_of_node) {
    node["properties"]["op"]["enum"].push_back(op);
    Json rule = {{"then", std::move(keys_of_node)}};
    rule["if"]["required"].push_back("op");
    rule["if"]["properties"]["op"]["const"] = op;
    node["allOf"].push_back(std::move(rule));
  };
  for (const OperatorDescription& op : registry.Describe()) {
    allow(op.name, OperatorSchema(**registry.Make(op.name)));
  }
  allow("model", ModelSchema());
  schema["definitions"]["node"] = std::move(node);
  CloseObjects(schema);
  return schema.dump(2) + "\n";
}

}  // namespace plait::internal
