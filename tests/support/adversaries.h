// Provides ways to make a run, or a plan, go wrong if it can.
#pragma once

#include <functional>
#include <utility>

#include "plait/plait.h"

namespace plait::test {

// Calls a function before each step.
class Hook final : public Observer {
 public:
  explicit Hook(std::function<void(const Step&)> before) : before_(std::move(before)) {}
  void Before(const Step& step) override { before_(step); }

 private:
  std::function<void(const Step&)> before_;
};

// Delays steps, and one comp node from its start, so that the others overtake them. It also fills
// each of the CPU's buffers with NaNs just before its first use.
Hook Shaker(unsigned seed);

struct Mutations {
  int waits = 0;
  int confirmed = 0;  // This many of a sample of those are also needed byte by byte.
  int overlaps = 0;
};

// Drops each wait of the graph's plan in turn, and puts each buffer on others that are alive with
// it. The verifier must refuse all but the loss of a wait that, byte by byte, orders nothing.
void CheckMutationsAreCaught(const Graph& graph, const SessionOptions& options, Mutations& caught);

}  // namespace plait::test
