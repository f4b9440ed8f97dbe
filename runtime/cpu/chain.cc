#include "plait/runtime/cpu/chain.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {

Tiling Tiling::Pointwise(const Signature& signature) {
  std::vector<int> axes(signature.outputs[0].rank());
  std::iota(axes.begin(), axes.end(), 0);
  Tiling tiling{std::vector(signature.inputs.size(), axes), Shape(axes.size(), 1)};
  if (!axes.empty()) tiling.units.back() = kAlignment;
  return tiling;
}

namespace cpu {
namespace {

using Stage = ChainKernel::Stage;

const Layout& LayoutOf(const Stage& stage, int operand) {
  const Signature& signature = stage.signature;
  return operand < Count(signature.inputs) ? signature.inputs[operand] : signature.outputs[0];
}

// Returns the axis of the tiles along which an operand's axis is cut.
int TileAxis(const Stage& stage, int operand, int axis) {
  return operand < Count(stage.tiling.inputs) ? stage.tiling.inputs[operand][axis] : axis;
}

class ChainFn {
 public:
  struct Operand {
    ChainKernel::Place place;
    int64_t offset = 0;                     // It is an offset into the scratch.
    std::array<int64_t, kMaxRank> steps{};  // These are the bytes between tiles along each axis.
  };

  void operator()(const KernelContext& context) const {
    context.ParallelFor(ElementCount(counts), grain, [&](int64_t begin, int64_t end, int lane) {
      for (int64_t tile = begin; tile < end; ++tile) RunTile(context, tile, lane);
    });
  }

  void RunTile(const KernelContext& context, int64_t tile, int lane) const {
    std::array<int64_t, kMaxRank> index{};
    int kind = 0;
    for (int axis = Count(counts) - 1; axis >= 0; tile /= counts[axis--]) {
      index[axis] = tile % counts[axis];
      if (index[axis] == counts[axis] - 1) kind |= short_bits[axis];
    }
    const auto in_scratch = [&](int64_t offset) {
      return Address{context.scratch_address->slot,
                     context.scratch_address->offset + lane * context.scratch_bytes + offset};
    };
    const Address own_scratch = in_scratch(own_scratch_at);
    std::array<Address, ChainKernel::kMaxOperands> addresses{};
    KernelContext part = context;
    part.team = 1;
    part.inputs = addresses.data();
    part.scratch_address = &own_scratch;
    for (size_t stage = 0; stage < stages.size(); ++stage) {
      for (size_t k = 0; const auto& [place, offset, steps] : stages[stage]) {
        Address& address = addresses[k++];
        if (place.kind == ChainKernel::Place::kScratch) {
          address = in_scratch(offset);
          continue;
        }
        address = (place.kind == ChainKernel::Place::kInput ? context.inputs
                                                            : context.outputs)[place.index];
        address.offset += std::inner_product(index.begin(), index.end(), steps.begin(), int64_t{0});
      }
      part.outputs = &addresses[stages[stage].size() - 1];
      fns[kind * stages.size() + stage](part);
    }
  }

  Shape counts;  // It has the number of tiles along each axis.
  // Each axis whose last tile is short has a bit, and the bits give a tile's kind.
  std::array<int, kMaxRank> short_bits{};
  std::vector<std::vector<Operand>> stages;
  std::vector<KernelFn> fns;  // Indexed by kind, then by stage.
  int64_t own_scratch_at = 0;
  int64_t grain = 1;
};

}  // namespace

ChainKernel::ChainKernel(std::vector<Stage> stages, const Shape& units, int team)
    : stages_(std::move(stages)), tile_(whole()) {
  for (const Stage& stage : stages_) {
    absl::StrAppend(&name_, name_.empty() ? "" : "+", stage.kernel.name());
    work_ += stage.signature.outputs[0].size() * stage.tiling.work;
  }
  // A product needs large tiles, to reuse its inputs. Other kernels' tiles stay in the L1 cache.
  const bool streams =
      std::ranges::all_of(stages_, [](const Stage& s) { return s.tiling.work == 1; });
  const int64_t most_elements = streams ? 1 << 12 : 1 << 15;
  const int64_t least_tiles = team == 1 ? 1 : std::min(work_ / GrainFor(1), int64_t{4} * team);
  const auto too_large = [&](const Stage& stage) {
    return SizeIn(stage, Count(stage.places) - 1, tile_) > most_elements;
  };
  while (tiles() < least_tiles || std::ranges::any_of(stages_, too_large)) {
    const int axis = CheapestCut(units);
    if (axis == Tiling::kAll) break;
    const int64_t half = RoundUp(CeilDiv(tile_[axis], 2), units[axis]);
    tile_[axis] = RoundUp(CeilDiv(whole()[axis], CeilDiv(whole()[axis], half)), units[axis]);
  }

  scratch_at_ = {0};
  for (const Stage& stage : stages_) {
    const int64_t bytes =
        SizeIn(stage, Count(stage.places) - 1, tile_) * SizeOf(stage.signature.outputs[0].dtype);
    const bool kept = stage.places.back().kind == Place::kScratch;
    scratch_at_.push_back(scratch_at_.back() + (kept ? RoundUp(bytes, kAlignment) : 0));
  }
}

int64_t ChainKernel::tiles() const {
  return std::transform_reduce(whole().begin(), whole().end(), tile_.begin(), int64_t{1},
                               std::multiplies(), CeilDiv);
}

int64_t ChainKernel::SizeIn(const Stage& stage, int operand, const Shape& tile) const {
  int64_t size = 1;
  for (int axis = 0; const int64_t length : LayoutOf(stage, operand).shape) {
    const int along = TileAxis(stage, operand, axis++);
    size *= along == Tiling::kAll || tile[along] == whole()[along] ? length : tile[along];
  }
  return size;
}

// Returns the first axis whose cut rereads the least. Each cut rereads inputs that lack the axis.
int ChainKernel::CheapestCut(const Shape& units) const {
  int best = Tiling::kAll;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int axis = 0; axis < Count(units); ++axis) {
    if (units[axis] == 0 || tile_[axis] <= units[axis]) continue;
    int64_t repeated = 0;
    for (const Stage& stage : stages_) {
      for (int input = 0; input < Count(stage.tiling.inputs); ++input) {
        if (std::ranges::count(stage.tiling.inputs[input], axis) == 0) {
          repeated += SizeIn(stage, input, tile_);
        }
      }
    }
    if (repeated < least) best = axis;
    least = std::min(least, repeated);
  }
  return best;
}

Signature ChainKernel::SignatureFor(const Stage& stage, const Shape& tile) const {
  Signature part;
  for (int operand = 0; operand < Count(stage.places); ++operand) {
    Layout layout = LayoutOf(stage, operand);
    for (int axis = 0; axis < layout.rank(); ++axis) {
      const int along = TileAxis(stage, operand, axis);
      if (along != Tiling::kAll && tile[along] != whole()[along]) layout.shape[axis] = tile[along];
    }
    if (stage.places[operand].kind == Place::kScratch) {
      layout = Layout::Dense(layout.dtype, std::move(layout.shape));
    }
    (operand < Count(stage.signature.inputs) ? part.inputs : part.outputs)
        .push_back(std::move(layout));
  }
  return part;
}

// Returns the shape of each kind of tile.
std::vector<Shape> ChainKernel::TileShapes() const {
  std::vector<Shape> kinds = {tile_};
  for (int axis = 0; axis < Count(tile_); ++axis) {
    const int64_t rest = whole()[axis] % tile_[axis];
    for (int kind = 0, longer = Count(kinds); rest != 0 && kind < longer; ++kind) {
      kinds.push_back(kinds[kind]);
      kinds.back()[axis] = rest;
    }
  }
  return kinds;
}

int64_t ChainKernel::ScratchBytes(const Signature& /*signature*/) const {
  int64_t own = kAlignment;
  for (const Shape& tile : TileShapes()) {
    for (const Stage& stage : stages_) {
      own = std::max(own, stage.kernel.ScratchBytes(SignatureFor(stage, tile)));
    }
  }
  return scratch_at_.back() + own;
}

absl::StatusOr<KernelFn> ChainKernel::ForCpu(const Signature& /*signature*/) const {
  ChainFn chain{.own_scratch_at = scratch_at_.back(), .grain = GrainFor(work_ / tiles())};
  for (int axis = 0, bit = 1; axis < Count(tile_); ++axis) {
    chain.counts.push_back(CeilDiv(whole()[axis], tile_[axis]));
    if (whole()[axis] % tile_[axis] != 0) chain.short_bits[axis] = std::exchange(bit, 2 * bit);
  }
  for (const Shape& tile : TileShapes()) {
    for (const Stage& stage : stages_) {
      ABSL_ASSIGN_OR_RETURN(chain.fns.emplace_back(),
                            stage.kernel.ForCpu(SignatureFor(stage, tile)));
    }
  }
  for (const Stage& stage : stages_) {
    std::vector<ChainFn::Operand>& operands = chain.stages.emplace_back();
    for (int k = 0; k < Count(stage.places); ++k) {
      ChainFn::Operand& operand = operands.emplace_back(stage.places[k]);
      if (operand.place.kind == Place::kScratch) operand.offset = scratch_at_[operand.place.index];
      const Layout& layout = LayoutOf(stage, k);
      for (int axis = 0; axis < layout.rank(); ++axis) {
        const int along = TileAxis(stage, k, axis);
        if (along == Tiling::kAll) continue;
        operand.steps[along] = tile_[along] * layout.strides[axis] * SizeOf(layout.dtype);
      }
    }
  }
  return chain;
}

}  // namespace cpu
}  // namespace plait::internal
