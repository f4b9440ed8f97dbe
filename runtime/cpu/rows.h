// Provides the loops that row-wise kernels share.
#pragma once

#include <utility>

#include <hwy/cache_control.h>

#include "plait/runtime/cpu/machine.h"
#include "plait/runtime/cpu/walk.h"
#include "plait/runtime/kernel/kernel.h"

namespace plait::internal::cpu {

// Iterates over the rows, along the last axis, of inputs that have one shape and dense rows.
class Rows {
 public:
  static constexpr int64_t kLargestBlock = 16;

  // One element takes as long as `work` elements do in a kernel that only streams.
  explicit Rows(std::span<const Layout> inputs, int64_t work = 1);

  int64_t count() const { return walk_.size(); }
  int64_t length() const { return length_; }
  // Returns whether an output of this shape should bypass the cache.
  bool stream() const { return stream_; }
  // Returns how many bytes past an address in a row of an input it is worth prefetching.
  int64_t look_ahead(int input) const { return look_ahead_[input]; }

  // Returns the bytes from one row of a block to the next.
  int64_t step(int input) const { return walk_.step()[input]; }

  // Calls `visit(first, count, offsets, lane)` for runs of at most `longest` rows, a step apart.
  template <class Visit>
  void ForEachRun(const KernelContext& context, int64_t longest, const Visit& visit) const {
    context.ParallelFor(count(), grain_, [&](int64_t begin, int64_t end, int lane) {
      walk_.ForEachRun(begin, end, longest, [&](const Walk::Offsets& at, int64_t rows) {
        visit(std::exchange(begin, begin + rows), rows, at, lane);
      });
      if (stream_) hwy::FlushStream();
    });
  }

  // Does the same for blocks that fit in the L1 cache. Each pass over a short row would stall on
  // the one before, unless each pass goes over a whole block.
  template <class Visit>
  void ForEachBlock(const KernelContext& context, const Visit& visit) const {
    ForEachRun(context, block_, visit);
  }

  // Calls `visit(row, offsets, lane)` for each row. Runs of `grain` rows go to one thread.
  template <class Visit>
  void ForEach(const KernelContext& context, int64_t grain, const Visit& visit) const {
    context.ParallelFor(count(), grain, [&](int64_t begin, int64_t end, int lane) {
      walk_.ForEach(begin, end,
                    [&](int64_t row, const Walk::Offsets& at) { visit(row, at, lane); });
      if (stream_) hwy::FlushStream();
    });
  }

  template <class Visit>
  void ForEach(const KernelContext& context, const Visit& visit) const {
    ForEach(context, grain_, visit);
  }

 private:
  Walk walk_;
  int64_t length_;
  int64_t grain_;
  int64_t block_;
  bool stream_;
  Walk::Offsets look_ahead_{};
};

}  // namespace plait::internal::cpu
