// The protocol's endpoints, for one session.
#pragma once

#include <string>

#include "plait/plait.h"
#include "plait/tools/serve/http.h"
#include "plait/tools/serve/metrics.h"
#include "plait/tools/serve/protocol.h"
#include "plait/tools/serve/queue.h"

namespace plait::serve {

class Service final : public Site {
 public:
  Service(Session session, const SessionOptions& settings, RunOptions run_options,
          const Options& options);

  Response Answer(const Request& request) override;
  Response Refusal(int code, std::string_view message) const override;
  void Count(int code) override { metrics_.CountResponse(code); }

 private:
  // Answers a GET. In `route`, "MODEL" stands for the part of the path that names the model.
  std::optional<Response> Get(std::string_view route) const;
  Response Infer(const Request& request);
  absl::StatusOr<Response> Compute(const Request& request, std::string_view body) const;

  const Session session_;
  const RunOptions run_options_;
  const std::string name_;
  const std::string metadata_;
  Queue queue_;
  Metrics metrics_;
};

}  // namespace plait::serve
