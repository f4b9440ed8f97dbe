#include "plait/ops/conv/halo.h"

#include <algorithm>
#include <array>

namespace plait::internal::sliding {
namespace {

Box BoxWithChannelsLast(const Distribution& distribution, const Mesh& mesh, int position) {
  const Box box = distribution.BoxAt(mesh, position);
  return {ChannelsLast(box.begin, 0), ChannelsLast(box.shape)};
}

// Returns the first output whose first tap is at `input` or after it.
int64_t FirstOutputFrom(const WindowAxis& a, int64_t input) {
  return std::min(CeilDiv(std::max<int64_t>(input - a.offset, 0), a.stride), a.out);
}

// Returns `own` with the spatial extent that it takes to compute `other`.
Box Needed(const Window& window, Direction direction, Box own, const Box& other) {
  for (int axis = 1; const WindowAxis& a : window.axes) {
    const int64_t first = other.begin[axis];
    const int64_t last = first + other.shape[axis] - 1;
    const bool forwards = direction == Direction::kForwards;
    const int64_t begin = forwards ? std::clamp<int64_t>(a.At(first, 0), 0, a.in)
                                   : FirstOutputFrom(a, first - a.reach());
    const int64_t end = forwards ? std::clamp<int64_t>(a.At(last, a.taps - 1) + 1, 0, a.in)
                                 : FirstOutputFrom(a, last + 1);
    own.begin[axis] = begin;
    own.shape[axis++] = last < first ? 0 : end - begin;
  }
  return own;
}

Window Relative(Window window, const Box& in, const Box& out) {
  for (int axis = 1; WindowAxis& a : window.axes) {
    a.offset = a.At(out.begin[axis], 0) - in.begin[axis];
    a.in = in.shape[axis];
    a.out = out.shape[axis++];
  }
  return window;
}

}  // namespace

Labels SourceLabels(int batch, int channels, int rank) {
  Labels labels = Consecutive(rank, kFirstSpatial - 2);
  labels[0] = batch;
  labels[1] = channels;
  return labels;
}

Labels OuterLabels(int first, int second, int rank) {
  Labels labels(rank, kWhole);
  labels[0] = first;
  labels[1] = second;
  return labels;
}

void FollowWindows(const Window& window, Direction direction, const Distribution& source,
                   Distribution& other) {
  for (int back = 1; back <= Count(source.splits) - 2; ++back) {
    const WindowAxis& a = window.axes.end()[-back];
    Split split = source.splits.end()[-back];
    if (split.over == 0) continue;
    const int64_t length = other.splits.end()[-back].length();
    const int64_t end = split.length();
    for (int64_t& bound : split.bounds) {
      if (bound == 0) continue;
      bound = bound == end ? length
              : direction == Direction::kForwards
                  ? FirstOutputFrom(a, bound - a.reach() / 2)
                  : std::clamp<int64_t>(a.At(bound, 0) + a.reach() / 2, 0, length);
    }
    split.bounds.back() = length;
    other.partial &= ~split.over;
    other.splits.end()[-back] = std::move(split);
  }
}

Shape ChannelsLast(const Shape& entries, int64_t missing) {
  Shape result(2 + kSpatial, missing);
  result.front() = entries[0];
  std::copy_backward(entries.begin() + 2, entries.end(), result.end() - 1);
  result.back() = entries[1];
  return result;
}

Operand ChannelsLast(const Operand& x) {
  const auto& [dtype, shape, strides, offset] = x.layout;
  return x.With({dtype, ChannelsLast(shape), ChannelsLast(strides, 0), offset});
}

Operand ChannelsFirst(const Operand& x, int rank) {
  std::vector<int> axes = Consecutive(rank, 1 + kSpatial - rank);
  axes[0] = 0;
  axes[1] = 1 + kSpatial;
  return x.With(x.layout.Permute(axes));
}

std::vector<Region> FetchRegions(Lowering& node, int input, const Window& window,
                                 Direction direction, const Distribution& other) {
  const Mesh& mesh = node.mesh;
  const Pieces& source = *node.inputs[input];
  MeshAxes neighbours = 0;
  for (const Split& split : std::span(source.distribution.splits).subspan(2)) {
    neighbours |= split.over;
  }
  std::vector<Region> regions;
  std::vector<PlanBuilder::Transfer> transfers;
  for (const Piece& piece : node.pieces()) {
    const Box far = BoxWithChannelsLast(other, mesh, piece.position());
    const Box own = BoxWithChannelsLast(source.distribution, mesh, piece.position());
    Box held = Needed(window, direction, own, far);
    Operand image = ChannelsLast(piece.input(input));
    if (ElementCount(held.Intersect(own).shape) == ElementCount(held.shape)) {
      held = own;
    } else {
      image = piece.Temporary(image.dtype(), held.shape);
      for (int rank = 0; rank < mesh.SizeOf(neighbours); ++rank) {
        const int peer = mesh.Peer(neighbours, piece.position(), rank);
        const Box theirs = BoxWithChannelsLast(source.distribution, mesh, peer);
        const Box shared = held.Intersect(theirs);
        if (ElementCount(shared.shape) == 0) continue;
        transfers.push_back({ChannelsLast(source.at[peer]).Slice(shared.Within(theirs)),
                             image.Slice(shared.Within(held))});
      }
    }
    regions.push_back({image, direction == Direction::kForwards ? Relative(window, held, far)
                                                                : Relative(window, far, held)});
  }
  node.plan.Exchange(transfers);
  return regions;
}

}  // namespace plait::internal::sliding
