// Defines the order in which the CPU adds floats. In a reproducible run, a GPU's products,
// reductions and running sums follow it too.
//
// A sum is cut into leaves of a fixed length, counted from its first term. Only the last leaf may
// be short. Each leaf is added up from zero in f32, and the leaves' sums are added first to last.
// The order therefore follows from a term's index alone. It does not depend on the threads, on the
// vector width, on the layout, or on which other sums are computed at the same time. A kernel may
// share its work in any way that keeps this order.
#pragma once

#include <cstdint>

namespace plait::internal {

// In a reduction, term i of a leaf is added to running sum i % kSumLanes. The upper half of the
// running sums is then added to the lower half until one is left. Leaves are added in f64, so the
// error does not grow with the length. Norms, softmax and the losses sum their rows in this way.
inline constexpr int64_t kSumLeaf = 1024;
inline constexpr int64_t kSumLanes = 16;

// In a matrix product, a leaf is one chain of multiply-adds, and leaves are added in f32. A product
// that accumulates adds its first leaf to the old value.
inline constexpr int64_t kProductLeaf = 384;

// A kernel that sums over rows while it works on them, as for a norm's gamma, adds a leaf's rows
// one after another. The leaves are then the terms of a reduction. The gradient of a gather has one
// leaf for each id, of any length.
inline constexpr int64_t kRowLeaf = 32;

// The norm that clips gradients reduces each part of a tensor, and then the parts' sums.
inline constexpr int64_t kSquaresLeaf = 32 * kSumLeaf;

// A loss that never holds all its logits folds them in parts, which it merges first to last. The
// contrastive loss has square tiles, and the loss of a linear layer has chunks of classes.
inline constexpr int64_t kLogitLeaf = 256;
inline constexpr int64_t kClassLeaf = 4096;

// Attention sums a query's keys in leaves of kKeyLeaf, and rescales the running sum between leaves.
// A key's gradients sum its queries in leaves of kQueryLeaf, which are first added in blocks that
// fit the cache. Each leaf is one chain in f32, to which a hidden entry adds exactly nothing.
inline constexpr int64_t kKeyLeaf = 128;
inline constexpr int64_t kQueryLeaf = 64;
constexpr int64_t QueryBlockFor(int64_t features) { return (features <= 32 ? 8 : 4) * kQueryLeaf; }

// The pieces of a partial tensor are added in the order of their positions, in teams of at most
// this many where their number has such a factor. The teams' sums are added in the same way.
inline constexpr int kPieceLeaf = 8;

}  // namespace plait::internal
