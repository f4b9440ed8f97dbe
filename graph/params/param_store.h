// Holds the params of a session, as updates replace them.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "plait/graph/io/host_tensor.h"
#include "plait/graph/params/loss_scale.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {

// A run reads one generation of the params, which nothing changes, and writes the next. So readers
// never wait, and a failed run leaves no trace. The memory of two generations alternates, unless a
// reader still holds the older one.
class ParamStore {
 public:
  using Params = std::vector<DevicePieces>;

  // Holds the right to make the next generation, which one run at a time has.
  class Transaction {
   public:
    explicit Transaction(ParamStore& store) : store_(store) {}
    Transaction(const Transaction&) = delete;
    Transaction& operator=(const Transaction&) = delete;
    ~Transaction();

    // Waits for any other transaction, unless interrupted, and finds memory for the updates.
    absl::Status Begin(const RunOptions& options, RunStatus::Clock::time_point start,
                       absl::FunctionRef<absl::StatusOr<Params>(const Params&)> allocate);
    const Params& next() const { return *next_; }
    void Commit(LossScale loss_scale);

   private:
    ParamStore& store_;
    bool begun_ = false;
    std::shared_ptr<Params> next_;
  };

  // Holds a generation of the params, which is not written to while the snapshot lives.
  class Snapshot {
   public:
    explicit Snapshot(const ParamStore& store);
    Snapshot(const Snapshot&) = delete;
    Snapshot& operator=(const Snapshot&) = delete;
    ~Snapshot();

    const Params& params() const { return *params_; }
    LossScale loss_scale() const { return loss_scale_; }

   private:
    const ParamStore& store_;
    std::shared_ptr<const Params> params_;
    LossScale loss_scale_;
  };

  void Load(Params first, LossScale loss_scale) {
    current_ = std::make_shared<Params>(std::move(first));
    loss_scale_ = loss_scale;
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable step_ended_;
  bool stepping_ = false;
  bool first_ = true;  // The first generation may be the user's own memory.
  std::shared_ptr<Params> current_;
  std::shared_ptr<Params> spare_;
  LossScale loss_scale_;  // The step after the current generation starts from this.
};

}  // namespace plait::internal
