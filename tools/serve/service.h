// The protocol's endpoints.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "plait/tools/serve/admission.h"
#include "plait/tools/serve/http.h"
#include "plait/tools/serve/memory.h"
#include "plait/tools/serve/metrics.h"
#include "plait/tools/serve/model.h"

namespace plait::serve {

class Service final : public Site {
 public:
  Service(std::vector<Model> models, const Options& options, const MemoryLimit& limit,
          const MemoryBudget& budget);

  Task<> Answer(Exchange& exchange) override;
  void Count(int code) override { metrics_.CountResponse(code); }
  void Tick() override;

 private:
  struct Page {
    ResponseHead head;
    std::string body;
  };

  // Finds the model that a path names, if any, and leaves in `path` what follows that part.
  Model* Route(std::string_view& path);
  std::optional<Page> Get(std::string_view path) const;
  static std::optional<Page> Get(const Model& model, std::string_view path);
  Task<> Index(Exchange& exchange);
  Task<> Compute(Exchange& exchange, Model& model, std::string_view path);

  std::vector<Model> models_;
  const std::optional<int> most_submitted_;
  const MemoryLimit limit_;
  Admission admission_;
  Metrics metrics_;
};

}  // namespace plait::serve
