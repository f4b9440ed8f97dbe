// Works out how a request of some shape is to be run, and caches the plans of stages.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "plait/graph/batch/stage_plans.h"

namespace plait::internal {

// The requests of one group can share a run. Without shared stages, they differ only in their
// batch, and are stacked into one larger request.
struct Group {
  Stages stages;  // It has only the shared ones.
};

// Describes all the requests with one PlanKey.
struct RequestPlan {
  struct Output : TensorType {
    std::string name;
    std::optional<int> axis;  // The batch is along this axis. Without one, it has no effect here.
  };

  // A batch is a dim that is the first axis of some inputs, and whose items are independent. Its
  // size is 0 if there is none.
  struct Batch {
    std::string dim;
    std::set<std::string> inputs;
    int64_t size = 0;
    // A batch with few items leaves positions idle, and could lie in this many places on the mesh.
    int places = 1;
    std::map<std::string, Distribution> split_inputs;
  };

  PlanKey key;
  std::vector<Output> outputs;
  int64_t state_bytes = 0;  // It counts only those on the host.
  // Fusion and partitioning depend on sizes, and where this differs they may give other bits.
  size_t arithmetic = 0;

  // These three are for one run, which is one piece if there are pieces.
  int64_t rows = 1;
  double load = 0;       // This is its estimated work, as a share of a full run's.
  bool is_long = false;  // Others would wait too long if it took its turn with them.

  Batch batch;        // It is looked for only where it could be of use.
  int64_t piece = 0;  // If this is set, a run takes only so many of the batch's items.
  std::shared_ptr<const Group> group;  // It is `stack` if the request has no stages.
  std::shared_ptr<const Group> stack;
  StagePlans own;
};

// Any thread may use it.
class Planner {
 public:
  Planner(Engine& engine, int64_t max_rows);

  int64_t max_rows() const { return max_rows_; }

  absl::StatusOr<std::shared_ptr<const RequestPlan>> PlanFor(const PlanKey& key);
  // Returns the plan with its batch in another of its places, or else the plan itself.
  std::shared_ptr<const RequestPlan> Moved(const std::shared_ptr<const RequestPlan>& plan,
                                           int place);
  // `rows` has the total for each piece of the joined values.
  absl::StatusOr<std::shared_ptr<const SharedPlans>> PlansFor(
      const std::shared_ptr<const Group>& group, const std::vector<int64_t>& rows);

  // Checks that a run with this workspace stays within the session's memory limit.
  absl::Status CheckMemory(MemoryUsage workspace) const;

 private:
  void FindBatch(RequestPlan& plan) const;
  void CutIntoPieces(RequestPlan& plan) const;
  absl::Status AllowJoining(RequestPlan& plan, Program program, bool mostly_unshared);
  void AllowStacking(RequestPlan& plan);
  absl::StatusOr<std::shared_ptr<const SharedPlans>> PlanShared(
      const std::shared_ptr<const Group>& group, const std::vector<int64_t>& rows);
  std::shared_ptr<const Group> GroupFor(std::string signature, Group group);

  Engine& engine_;
  const int64_t max_rows_;
  MemoryUsage weights_;
  bool spend_memory_ = true;
  LruCache<PlanKey, RequestPlan> requests_;
  LruCache<std::pair<std::shared_ptr<const Group>, std::vector<int64_t>>, SharedPlans> runs_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Group>> groups_;  // The keys are their signatures.
};

}  // namespace plait::internal
