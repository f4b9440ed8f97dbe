#include "plait/tools/api/checkpoint_places.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <unordered_map>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/dims.h"
#include "plait/graph/params/saved_params.h"

namespace plait::internal {
namespace {

struct Place {
  std::string name;
  bool transposed;
};

using Places = std::vector<Place>;

// Returns a view of a stored tensor, without its axes of one element, in the order of a param's.
Tensor AsParam(const Tensor& stored, bool transposed) {
  Layout layout = stored.layout();
  for (int axis = Count(layout.shape) - 1; axis >= 0; --axis) {
    if (layout.shape[axis] != 1) continue;
    layout.shape.erase(layout.shape.begin() + axis);
    layout.strides.erase(layout.strides.begin() + axis);
  }
  if (transposed) {
    std::ranges::reverse(layout.shape);
    std::ranges::reverse(layout.strides);
  }
  return stored.View(layout);
}

std::string_view BytesOf(const Tensor& dense) {
  return {dense.data<char>(), static_cast<size_t>(dense.layout().bytes())};
}

size_t DigestOf(const Tensor& dense) { return std::hash<std::string_view>()(BytesOf(dense)); }

// Looks a checkpoint's tensors up by their values.
class ValueIndex {
 public:
  explicit ValueIndex(const TensorMap& tensors) : tensors_(tensors) {}

  absl::StatusOr<Places> Find(const Tensor& dense) {
    if (!by_dtype_.contains(dense.dtype())) ABSL_RETURN_IF_ERROR(Add(dense.dtype()));
    Places equal = by_dtype_[dense.dtype()][DigestOf(dense)];
    std::erase_if(equal, [&](const Place& place) {
      return !Restores(AsParam(tensors_.at(place.name), place.transposed), AsParam(dense, false));
    });
    return equal;
  }

 private:
  absl::Status Add(DType dtype) {
    for (const auto& [name, tensor] : tensors_) {
      for (const bool transposed : {false, true}) {
        const Tensor view = AsParam(tensor, transposed);
        if (!IsFloat(tensor.dtype()) || (transposed && view.shape().size() != 2)) continue;
        ABSL_ASSIGN_OR_RETURN(const Tensor dense, view.To(dtype));
        by_dtype_[dtype][DigestOf(dense)].push_back({name, transposed});
      }
    }
    return absl::OkStatus();
  }

  const TensorMap& tensors_;
  std::map<DType, std::unordered_map<size_t, Places>> by_dtype_;
};

// A wrapper adds to the front of a module's name, and a checkpoint of a larger model does too.
std::optional<Place> NamedPlace(const Declaration& param, const Places& equal) {
  const bool renamed = !param.alias.empty();
  const std::string name = "." + (renamed ? param.alias : param.key);
  std::optional<Place> best;
  // Both orders suit a symmetric matrix, which was transposed if it was renamed.
  const auto distance = [&](const Place& place) {
    return std::pair(std::abs(std::ssize(place.name) + 1 - std::ssize(name)),
                     place.transposed != renamed);
  };
  for (const Place& place : equal) {
    const std::string other = "." + place.name;
    if (!name.ends_with(other) && !other.ends_with(name)) continue;
    if (!best || distance(place) < distance(*best)) best = place;
  }
  return best;
}

// Returns, for each var, how many nodes that depend on an input read it or what is made of it.
std::vector<int> CountUses(const Program& program) {
  std::vector<bool> varies(program.vars.size());
  for (const VarId input : program.inputs.vars) varies[input] = true;
  for (const Node& node : program.nodes) {
    const bool reads = std::ranges::any_of(node.inputs, [&](VarId var) { return varies[var]; });
    for (const VarId output : node.outputs) varies[output] = reads;
  }
  std::vector<int> uses(program.vars.size());
  for (const Node& node : std::views::reverse(program.nodes)) {
    const int count = varies[node.outputs[0]] ? 1 : uses[node.outputs[0]];
    for (const VarId input : node.inputs) uses[input] = std::min(uses[input] + count, 2);
  }
  return uses;
}

bool IsUniform(const Tensor& dense) {
  const std::string_view bytes = BytesOf(dense);
  return bytes.empty() || bytes.starts_with(bytes.substr(SizeOf(dense.dtype())));
}

// Returns the places that each float param may have come from.
absl::StatusOr<std::map<std::string_view, Places>> FindPlaces(const Program& model,
                                                              const TensorMap& tensors) {
  ValueIndex index(tensors);
  std::map<std::string_view, Places> places;
  std::set<std::string_view> uniform;
  std::set<std::string> claimed;
  for (const Declaration& param : model.params.declared) {
    if (!IsFloat(param.dtype) || !param.value) continue;
    ABSL_ASSIGN_OR_RETURN(const Shape shape, ShapeOf(param.shape, {}));
    ABSL_ASSIGN_OR_RETURN(Tensor value, ValueOf(param, shape));
    ABSL_ASSIGN_OR_RETURN(value, value.To(param.dtype));
    ABSL_ASSIGN_OR_RETURN(places[param.name], index.Find(value));
    if (IsUniform(value)) uniform.insert(param.name);
    const std::optional<Place> named = NamedPlace(param, places[param.name]);
    if (named && (param.alias.empty() || IsUniform(value))) claimed.insert(named->name);
  }
  // An equal tensor that no param is named after was merged with this one, or is tied to it. Only
  // fresh ones and zeros are equal by chance, and a param that is used once was merged with none.
  // An exporter's copy has no name of its own, so it may be of any equal tensor.
  const std::vector<int> uses = CountUses(model);
  for (int i = 0; const Declaration& param : model.params.declared) {
    const bool used_once = uses[model.params.vars[i++]] < 2;
    const bool by_chance = uniform.contains(param.name);
    Places& equal = places[param.name];
    const std::optional<Place> named = NamedPlace(param, equal);
    Places others = equal;
    std::erase_if(others, [&](const Place& place) {
      return (named && place.name == named->name) ||
             (claimed.contains(place.name) && (by_chance || param.alias.empty()));
    });
    if (named && used_once && by_chance) others.clear();
    if (named) others.insert(others.begin(), *named);
    if (!others.empty()) equal = std::move(others);
  }
  return places;
}

// Says, for each param, why a constant that the exporter computed would not follow it if it
// changed.
std::map<std::string, std::string> FindFolds(const Program& model,
                                             const std::map<std::string_view, Places>& places,
                                             const TensorMap& tuned, const std::string& prefix) {
  std::map<std::string, std::string> folds;
  for (const auto& [source, constant] : model.constants_from) {
    folds.try_emplace(source, absl::StrCat("it is also folded into ", prefix, constant));
  }
  const auto [first, last] = model.constants_from.equal_range("");
  const auto unknown = std::find_if(first, last, [&](const auto& fold) {
    const auto own = places.find(fold.second);
    return own == places.end() || own->second.empty();
  });
  if (unknown == last) return folds;
  for (const auto& [param, value] : tuned) {
    folds.try_emplace(param, absl::StrCat("it may be folded into ", prefix, unknown->second));
  }
  return folds;
}

std::string FirstOf(const auto& names) {
  constexpr int kMostNamed = 4;
  const auto first = names | std::views::take(kMostNamed);
  return absl::StrJoin(first.begin(), first.end(), ", ") +
         (Count(names) > kMostNamed ? absl::StrCat(" and ", Count(names) - kMostNamed, " more")
                                    : "");
}

absl::Status CheckPlaces(const std::map<std::string_view, Places>& places, const TensorMap& tuned,
                         const std::map<std::string, std::string>& folds, const std::string& path,
                         const std::string& prefix) {
  std::map<std::string_view, std::vector<std::string>> params_at;
  for (const auto& [param, own] : places) {
    if (own.size() == 1) params_at[own[0].name].push_back(absl::StrCat(prefix, param));
  }
  if (std::ranges::all_of(places, [](const auto& entry) { return entry.second.empty(); })) {
    return BadInput(path, " has none of the model's values, so the model was not made from it");
  }
  std::vector<std::string> faults;
  for (const auto& [param, value] : tuned) {
    const Places& own = places.at(param);
    if (own.empty()) {
      faults.push_back(absl::StrCat(prefix, param, " (no tensor has its values)"));
    } else if (own.size() > 1) {
      const auto name = [](const Place& place) {
        return place.name + (place.transposed ? " transposed" : "");
      };
      std::vector<std::string> names(own.size());
      std::ranges::transform(own, names.begin(), name);
      faults.push_back(absl::StrCat(prefix, param, " (it equals ", FirstOf(names), ")"));
    } else if (const auto& all = params_at[own[0].name]; all.size() > 1) {
      faults.push_back(
          absl::StrCat(prefix, param, " (", own[0].name, " is tied to ", FirstOf(all), ")"));
    } else if (const auto fold = folds.find(param); fold != folds.end()) {
      faults.push_back(absl::StrCat(prefix, param, " (", fold->second, ")"));
    }
  }
  if (faults.empty()) return absl::OkStatus();
  return BadInput(
      path, " has no single place for these tuned params: ", FirstOf(faults),
      ". Exporters fold, merge and copy weights. Export the model again with ",
      "optimize=False, or with dynamo=False, do_constant_folding=False and ",
      "keep_initializers_as_inputs=True; or leave these out of the optimiser's params. ",
      "The checkpoint must have a tied tensor under one name, as from save_pretrained");
}

}  // namespace

absl::StatusOr<TensorMap> PlaceInCheckpoint(const Program& model, const TensorMap& tuned,
                                            const TensorFile& checkpoint, const std::string& path,
                                            const std::string& prefix) {
  TensorMap tensors;
  for (const std::string& name : checkpoint.names()) {
    ABSL_ASSIGN_OR_RETURN(tensors[name], checkpoint.Read(name));
  }
  ABSL_ASSIGN_OR_RETURN(const auto places, FindPlaces(model, tensors));
  ABSL_RETURN_IF_ERROR(
      CheckPlaces(places, tuned, FindFolds(model, places, tuned, prefix), path, prefix));
  for (const auto& [param, value] : tuned) {
    const auto& [name, transposed] = places.at(param)[0];
    Tensor& stored = tensors[name];
    // A half type would round small changes away.
    const DType dtype = IsHalf(stored.dtype()) ? value.dtype() : stored.dtype();
    ABSL_ASSIGN_OR_RETURN(stored, Tensor::Allocate(dtype, stored.shape()));
    const Tensor place = AsParam(stored, transposed);
    CopyElements(value.View(Layout::Dense(value.dtype(), place.shape())), place);
  }
  return tensors;
}

}  // namespace plait::internal
