// What the server has done, in Prometheus's text format.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "plait/tools/serve/admission.h"
#include "plait/tools/serve/model.h"

namespace plait::serve {

class Metrics {
 public:
  void CountResponse(int code);
  void CountInference(std::chrono::duration<double> took);

  std::string Format(std::span<const Model> models, const Admission& admission) const;

 private:
  static constexpr std::array kBounds = {0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
                                         0.1,    0.25,  0.5,    1.0,   2.5,  5.0,   10.0};

  std::map<int, int64_t> responses_;
  std::array<int64_t, kBounds.size()> within_bound_ = {};
  int64_t inferences_ = 0;
  double seconds_ = 0;
};

}  // namespace plait::serve
