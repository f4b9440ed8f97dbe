#include "plait/graph/params/saved_params.h"

#include <algorithm>
#include <map>

#include "plait/graph/ir/attribute.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Adds a param that the program does not train. It may still differ from the stored tensor, if it
// came from a checkpoint or from its own value.
absl::Status AddFrozen(const Declaration& declared, const std::string& name, const Tensor& param,
                       const TensorFile* source, bool weights_only, TensorMap& saved) {
  const auto in_source = [&](const std::string& key) {
    return source != nullptr && source->Has(key);
  };
  const std::string& place = weights_only && !in_source(name) ? declared.key : name;
  const bool occupied = saved.contains(place) || in_source(place);
  if (occupied) {
    ABSL_ASSIGN_OR_RETURN(const Tensor other,
                          saved.contains(place) ? saved.at(place) : source->Read(place));
    if (Restores(other, param)) {
      // Keeping the param in place of an identical tensor takes no more memory.
      saved.emplace(place, other.dtype() == param.dtype() ? param : other);
      return absl::OkStatus();
    }
  }
  bool is_its_value = false;
  if (declared.value) {
    ABSL_ASSIGN_OR_RETURN(const Tensor value, ValueOf(declared, param.shape()));
    is_its_value = Restores(value, param);
  }
  if (is_its_value && !occupied && weights_only && source != nullptr && name == declared.key) {
    return absl::OkStatus();
  }
  const bool displaced = saved.contains(name) || (is_its_value && in_source(name));
  saved[displaced ? kDisplacedPrefix + declared.name : name] = param;
  return absl::OkStatus();
}

// Adds the source's other tensors, and gives the saved ones their stored shapes.
absl::Status AddStored(const TensorFile& source, bool weights_only, TensorMap& saved) {
  const bool drops_state = weights_only && source.metadata().contains(kCheckpointKey);
  for (const std::string& name : source.names()) {
    ABSL_ASSIGN_OR_RETURN(const Shape stored, source.ShapeOf(name));
    if (const auto found = saved.find(name); found != saved.end()) {
      Tensor& tensor = found->second;
      if (tensor.dense() && SplitsAxes(stored, tensor.shape())) {
        tensor = tensor.View(Layout::Dense(tensor.dtype(), stored));
      }
    } else if (!name.starts_with(kDisplacedPrefix) &&
               !(drops_state && name.starts_with("optimiser."))) {
      ABSL_ASSIGN_OR_RETURN(saved[name], source.Read(name));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> SavedNames(const Program& program) {
  std::map<std::string_view, const Declaration*> owners;
  for (const Declaration& param : program.params.declared) {
    const Declaration*& owner = owners[param.key];
    if (owner == nullptr || param.name == param.key) owner = &param;
  }
  std::vector<std::string> names;
  for (const Declaration& param : program.params.declared) {
    const bool owns = owners[param.key] == &param;
    if (!owns && !owners.emplace(param.name, &param).second) {
      return BadInput(param.name,
                      " (param): other params are saved under both its key and its name");
    }
    names.push_back(owns ? param.key : param.name);
  }
  return names;
}

bool SplitsAxes(const Shape& stored, const Shape& shape) {
  auto next = shape.begin();
  for (const int64_t length : stored) {
    if (next == shape.end()) return false;
    int64_t product = *next++;
    while (next != shape.end() && (length == 0 ? product != 0 : product < length)) {
      product *= *next++;
    }
    if (product != length) return false;
  }
  return ElementCount(shape) == ElementCount(stored) && stored.empty() == shape.empty();
}

bool Restores(const Tensor& stored, const Tensor& param) {
  const absl::StatusOr<Tensor> loaded = stored.To(param.dtype());
  return loaded.ok() && SplitsAxes(stored.shape(), param.shape()) &&
         std::equal(param.data(), param.data() + param.layout().bytes(), loaded->data());
}

absl::StatusOr<Tensor> ValueOf(const Declaration& param, const Shape& shape) {
  const Tensor& literal = param.value.value();  // NOLINT(*-optional-access)
  if (literal.size() == 0) return Tensor::Allocate(param.dtype, shape);
  ABSL_ASSIGN_OR_RETURN(const Tensor value, LiteralAs(param.dtype, literal));
  return value.View(value.layout().Broadcast(shape));
}

absl::StatusOr<TensorMap> TensorsToSave(const Program& program, const TensorMap& params,
                                        const TensorFile* source, bool weights_only) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, SavedNames(program));
  const int count = weights_only ? program.own_params() : Count(names);
  std::vector<bool> trained(names.size());
  for (const Program::Update& update : program.updates) trained[update.param] = true;

  // Other graphs read exported weights by key, so a key that params share gets a trained one.
  TensorMap saved;
  for (const bool owners : {true, false}) {
    for (int i = 0; i < count; ++i) {
      const std::string& key = program.params.declared[i].key;
      if (!trained[i] || (names[i] == key) != owners) continue;
      saved[weights_only && !saved.contains(key) ? key : names[i]] = params.at(names[i]);
    }
  }
  for (int i = 0; i < count; ++i) {
    if (trained[i] || !params.contains(names[i])) continue;
    ABSL_RETURN_IF_ERROR(AddFrozen(program.params.declared[i], names[i], params.at(names[i]),
                                   source, weights_only, saved));
  }
  if (source != nullptr) ABSL_RETURN_IF_ERROR(AddStored(*source, weights_only, saved));
  return saved;
}

}  // namespace plait::internal
