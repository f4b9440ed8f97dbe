// Works out how a request of some shape is to be run, and caches the plans of stages.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "plait/graph/batch/joined_run.h"

namespace plait::internal {

// Describes all the requests with one PlanKey.
struct RequestPlan {
  struct Output : TensorType {
    std::string name;
    std::optional<int> axis;  // Each piece gives a slice along this axis, or else all of it.
  };

  // Says how a large request is cut along a dim that is the first axis of some inputs.
  struct Pieces {
    std::string dim;
    std::set<std::string> inputs;
    int64_t count;  // This is the dim's size, of which a piece takes `step`.
    int64_t step;
  };

  PlanKey key;
  std::vector<Output> outputs;
  int64_t state_bytes = 0;  // It counts only those on the host.

  // These three are for one run, which is one piece if there are pieces.
  int64_t rows = 1;
  double load = 0;       // This is its estimated work, as a share of a full run's.
  bool is_long = false;  // Others would wait too long if it took its turn with them.

  std::optional<Pieces> pieces;
  // Requests may be joined if this is set and the same. It has only the shared stages.
  std::shared_ptr<const Stages> shared;
  OwnPlans own;
};

// Any thread may use it.
class Planner {
 public:
  Planner(Engine& engine, int64_t max_rows);

  absl::StatusOr<std::shared_ptr<const RequestPlan>> PlanFor(const PlanKey& key);
  // `rows` has the total for each joined value.
  absl::StatusOr<std::shared_ptr<const SharedPlans>> PlansFor(
      const std::shared_ptr<const Stages>& shared, const std::vector<int64_t>& rows);

  // Checks that a run with this workspace stays within the session's memory limit.
  absl::Status CheckMemory(int64_t bytes) const;

 private:
  void FindPieces(RequestPlan& plan) const;
  absl::Status AddStages(RequestPlan& plan, Stages stages);

  Engine& engine_;
  const int64_t max_rows_;
  int64_t weight_bytes_ = 0;
  bool spend_memory_ = true;
  LruCache<PlanKey, RequestPlan> requests_;
  LruCache<std::pair<std::shared_ptr<const Stages>, std::vector<int64_t>>, SharedPlans> runs_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Stages>> by_signature_;
};

}  // namespace plait::internal
