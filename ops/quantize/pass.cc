#include "plait/ops/quantize/pass.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/quantize/kernels.h"
#include "plait/ops/quantize/pack.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal {
namespace {

// Some elements of a param. The layout refers to the param as a dense tensor.
struct ParamView {
  auto operator<=>(const ParamView&) const = default;

  int param;
  Layout layout;
};

std::optional<Shape> NumbersOf(const std::vector<Dim>& dims) {
  if (std::ranges::any_of(dims, &Dim::named)) return std::nullopt;
  Shape shape(dims.size());
  std::ranges::transform(dims, shape.begin(), &Dim::size);
  return shape;
}

// Returns the layout of a node's result, if that is a view of x or x in another float type.
std::optional<Layout> ViewThrough(const Operator& op, const Layout& x, Var result) {
  const std::optional<Shape> shape = NumbersOf(result.shape());
  const Kind kind = op.info().kind;
  if (!shape || !IsFloat(result.dtype())) return std::nullopt;
  if (kind == Kind::kCast) return x;
  if (kind == Kind::kReshape) return x.Reshape(*shape);
  if (kind == Kind::kTranspose) {
    std::vector<int> axes;
    for (const int64_t axis : AttributeOf<std::vector<int64_t>>(op, "perm")) {
      axes.push_back(*ResolveAxis(axis, x.rank()));
    }
    return x.Permute(axes);
  }
  if (kind != Kind::kSlice || AttributeOf<Dim>(op, "start").named()) return std::nullopt;
  const int axis = *ResolveAxis(AttributeOf<int64_t>(op, "axis"), x.rank());
  const int64_t start = AttributeOf<Dim>(op, "start").size;
  const int64_t length = x.shape[axis];
  return x.Slice(axis, std::clamp<int64_t>(start < 0 ? start + length : start, 0, length),
                 (*shape)[axis]);
}

// Returns the placement of the parts of a matrix that is a view of `param`. Both axes are cut
// between multiples of a tile's columns if they can be, so that one product's result is split as
// the next needs it.
Placement PlacementOfParts(const Declaration& param, const Layout& matrix) {
  const Layout whole = Layout::Dense(param.dtype, NumbersOf(param.shape).value_or(Shape()));
  Placement parts{};
  parts.device = param.placement.device;
  for (const auto& [name, how] : param.placement.axes) {
    const auto& shard = std::get<Shard>(how);
    const int from = *ResolveAxis(shard.axis, whole.rank());
    for (const auto [axis, side] : {std::pair(0, kTileRows), {1, kTileColumns}}) {
      const int64_t length = matrix.shape[axis];
      if (matrix.strides[axis] != whole.strides[from] || length != whole.shape[from]) continue;
      Shard tiles{axis};
      const auto in_tiles = [&](int64_t size) { return size % side == 0; };
      if (!shard.sizes.empty() && std::ranges::all_of(shard.sizes, in_tiles)) {
        for (const int64_t size : shard.sizes) tiles.sizes.push_back(size / side);
      } else if (const int64_t unit = std::lcm(shard.unit, kTileColumns); length % unit == 0) {
        tiles.unit = unit / side;
      }
      parts.axes[name] = tiles;
    }
  }
  return parts;
}

class Quantizer {
 public:
  Quantizer(const Graph& graph, const QuantizeRequest& request)
      : graph_(graph), program_(graph.program()), request_(request) {}

  absl::StatusOr<Graph> Run() && {
    FindViews();
    FindReaders();
    Graph copy = graph_.Copy({.replace = [&](Graph& to, Var original, Var copied) {
      const auto reader = readers_.find(original.id());
      const bool replaced = reader != readers_.end() && status_.ok();
      if (replaced || views_.contains(original.id())) unwanted_.insert(copied.id());
      return replaced ? Replace(to, reader->second, copied) : copied;
    }});
    ABSL_RETURN_IF_ERROR(status_);
    DropUnread(copy.program());
    return copy;
  }

 private:
  // Finds the vars that are views of float params, and the params that training changes.
  void FindViews() {
    for (int i = 0; const Declaration& param : program_.params.declared) {
      const ParamView whole{i,
                            Layout::Dense(DType::kF32, NumbersOf(param.shape).value_or(Shape()))};
      if (IsFloat(param.dtype)) views_.emplace(program_.params.vars[i], whole);
      ++i;
    }
    for (const Program::Update& update : program_.updates) trained_.insert(update.param);
    for (const Node& node : program_.nodes) {
      const bool trains = AsGrad(node) != nullptr || node.op->info().kind == Kind::kOptimiser;
      for (const VarId input : node.inputs) {
        const auto x = views_.find(input);
        if (x == views_.end()) continue;
        if (trains) trained_.insert(x->second.param);
        if (auto view = ViewThrough(*node.op, x->second.layout, {&program_, node.outputs[0]})) {
          views_.emplace(node.outputs[0], ParamView{x->second.param, *std::move(view)});
        }
      }
    }
  }

  // Returns the var as a matrix, if it is one of frozen weights that would shrink.
  std::optional<ParamView> MatrixAt(VarId var, bool transposed) const {
    const auto found = views_.find(var);
    if (found == views_.end() || trained_.contains(found->second.param)) return std::nullopt;
    const auto& [param, view] = found->second;
    if (view.rank() != 2) return std::nullopt;
    const Layout matrix = transposed ? view.Transposed() : view;
    const int64_t padded =
        RoundUp(matrix.shape[0], kTileRows) * RoundUp(matrix.shape[1], kTileColumns);
    if (padded >= matrix.size() * SizeOf(program_.vars[var].dtype)) return std::nullopt;
    return ParamView{param, matrix};
  }

  void FindReaders() {
    std::set<ParamView> multiplied;
    for (const Node& node : program_.nodes) {
      if (node.op->info().kind != Kind::kMatMul) continue;
      const auto matrix = MatrixAt(node.inputs[1], !AttributeOf<bool>(*node.op, "transpose_b"));
      if (!matrix) continue;
      multiplied.insert(readers_[node.outputs[0]] = *matrix);
      replaced_.insert(matrix->param);
    }
    for (const Node& node : program_.nodes) {
      if (node.op->info().kind != Kind::kGather) continue;
      const auto table = MatrixAt(node.inputs[0], /*transposed=*/false);
      if (!table || *ResolveAxis(AttributeOf<int64_t>(*node.op, "axis"), 2) != 0) continue;
      // Exporters store a table that is tied to a product twice.
      const auto twin = multiplied.contains(*table)
                            ? multiplied.find(*table)
                            : std::ranges::find_if(multiplied, [&](const ParamView& matrix) {
                                return HaveSameWeights(matrix, *table);
                              });
      if (twin == multiplied.end()) continue;
      tied_.insert(readers_[node.outputs[0]] = *twin);
      replaced_.insert(table->param);
    }
  }

  absl::StatusOr<Tensor> Read(const ParamView& matrix) const {
    ABSL_ASSIGN_OR_RETURN(const Tensor whole, request_.read(matrix.param));
    Layout view = matrix.layout;
    view.dtype = whole.dtype();
    view.offset += whole.layout().offset;
    return whole.View(view);
  }

  // A param that cannot be read is reported when it is quantised or loaded.
  bool HaveSameWeights(const ParamView& a, const ParamView& b) const {
    if (a.layout.shape != b.layout.shape) return false;
    const absl::StatusOr<Tensor> first = Read(a);
    const absl::StatusOr<Tensor> second = Read(b);
    return first.ok() && second.ok() && AreEqualMatrices(*first, *second);
  }

  absl::StatusOr<Quantized<Var>> Declare(Graph& copy, const ParamView& matrix) {
    const Declaration& param = program_.params.declared[matrix.param];
    // Every token passes through a tied table twice, and 4 bits cost much of the accuracy there.
    const int bits = tied_.contains(matrix) ? 8 : request_.bits;
    Quantized<Tensor> parts;
    if (request_.shapes_only) {
      ABSL_ASSIGN_OR_RETURN(parts, AllocateQuantized(matrix.layout.shape, bits));
    } else {
      ABSL_ASSIGN_OR_RETURN(const Tensor weights, Read(matrix));
      ABSL_ASSIGN_OR_RETURN(parts, QuantizeMatrix(weights, bits));
    }
    std::string name = absl::StrCat(param.name, ".int", bits);
    if (const int earlier = matrices_of_[matrix.param]++) absl::StrAppend(&name, ".", earlier);
    return QuantizedParam(copy, name, parts, PlacementOfParts(param, matrix.layout));
  }

  // `result` is that of the last node of the copy.
  Var Replace(Graph& copy, const ParamView& matrix, Var result) {
    Program& program = copy.program();
    const Node node = program.nodes.back();
    if (!declared_.contains(matrix)) {
      const absl::StatusOr<Quantized<Var>> declared = Declare(copy, matrix);
      status_.Update(declared.status());
      if (!declared.ok()) return result;
      declared_[matrix] = *declared;
    }
    const Quantized<Var>& w = declared_[matrix];
    const std::string name = std::exchange(program.vars[result.id()].name, "");
    if (node.op->info().kind == Kind::kGather) {
      return dequantize(w, {{&program, node.inputs[1]}, node.where}, {result.dtype()}).Named(name);
    }
    Arg x({&program, node.inputs[0]}, node.where);
    if (x.dtype() != result.dtype()) x = {cast(x, result.dtype()), node.where};
    if (AttributeOf<bool>(*node.op, "transpose_a")) {
      std::vector<int64_t> perm(x.shape().size());
      std::iota(perm.begin(), perm.end(), 0);
      std::swap(perm.end()[-2], perm.back());
      x = {transpose(x, perm), node.where};
    }
    return quantized_matmul(x, w, {.round_x = true}).Named(name);
  }

  void DropUnread(Program& copy) const {
    std::set<VarId> read;
    for (const VarId var : copy.Results()) read.insert(var);
    for (const auto& [from, to] : copy.recomputed) {
      read.insert(from.begin(), from.end());
      read.insert(to.begin(), to.end());
    }
    const auto unread = [&](VarId var) { return unwanted_.contains(var) && !read.contains(var); };
    for (const Node& node : std::views::reverse(copy.nodes)) {
      if (!unread(node.outputs[0])) read.insert(node.inputs.begin(), node.inputs.end());
    }
    for (const VarId var : unwanted_) {
      if (unread(var) && copy.ParamOf(var) == kNone) copy.vars[var].name.clear();
    }
    std::erase_if(copy.nodes, [&](const Node& node) { return unread(node.outputs[0]); });
    for (const int param : std::views::reverse(replaced_)) {
      if (unread(copy.params.vars[param])) copy.RemoveParam(param);
    }
  }

  const Graph& graph_;
  Program& program_;
  const QuantizeRequest& request_;

  std::map<VarId, ParamView> views_;
  std::set<int> trained_;
  std::map<VarId, ParamView> readers_;  // These results are computed from a quantised matrix.
  std::set<ParamView> tied_;
  std::set<int> replaced_;  // Those results read these params before.

  // These describe the copy.
  std::map<ParamView, Quantized<Var>> declared_;
  std::map<int, int> matrices_of_;
  std::set<VarId> unwanted_;  // These vars are dropped unless something still reads them.
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Graph> QuantizeProducts(const Graph& graph, const QuantizeRequest& request) {
  return Quantizer(graph, request).Run();
}

}  // namespace plait::internal
