// A running sum keeps the order of sum_order.h across the pieces of a split axis. Each piece goes
// on from where the one before it stopped, whether that was another position or an earlier
// micro-batch.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Some of a piece's terms, which are either whole leaves or a part of one leaf.
struct Stretch {
  int64_t begin;
  int64_t length;
  bool resumes;  // An earlier piece began its leaf.
  bool closes;   // Its last leaf ends with it.
};

// The operands stay on the comp node that wrote them, until a later piece fetches them.
struct RunningSum {
  // Counts the terms of the next piece, and cuts them into at most three stretches. If the piece
  // finishes the sum, there is at least one, and they all close.
  std::vector<Stretch> Advance(int64_t count, int64_t leaf, bool finishes);

  int64_t terms = 0;
  std::vector<Operand> closed;  // These are the sums of the finished leaves, or their total.
  Operand open;                 // This is the state of the leaf that is not finished.
};

// One piece's part in the running sums of a node. By default, the piece has all the terms.
class Relay {
 public:
  using Sums = std::shared_ptr<std::deque<RunningSum>>;

  Relay() = default;
  Relay(Sums sums, int positions, int finisher, bool finishes)
      : sums_(std::move(sums)),
        positions_(positions),
        finisher_(finisher),
        finishes_(finishes),
        shared_(true) {}

  // Returns whether other pieces have terms too.
  bool shared() const { return shared_; }
  // The sums pass through this many positions, and end at the `finisher`.
  int positions() const { return positions_; }
  int finisher() const { return finisher_; }
  // Only the piece that finishes the sums writes their results.
  bool finishes() const { return finishes_; }

  // Returns another sum at each call. All the pieces must ask for theirs in the same order.
  RunningSum& Next();
  // Returns the relay of one of several parts, into which the piece cuts its own terms.
  Relay Part(bool last);

 private:
  Sums sums_;
  int next_ = 0;
  int positions_ = 1;
  int finisher_ = kNone;
  bool finishes_ = true;
  bool shared_ = false;
};

}  // namespace plait::internal
