// Gives a batcher several requests at once.
#pragma once

#include <algorithm>
#include <future>
#include <vector>

#include "plait/plait.h"

namespace plait::test {

using Answer = absl::StatusOr<TensorMap>;
using Request = Batcher::Request;

// With one run at a time, nothing starts while a callback is submitting.
inline constexpr int kOneAtATime = 1;

// Queues the requests all at once, from the callback of one that is refused, and returns their
// answers. `order` gets their indices as they end.
inline std::vector<Answer> Together(const Batcher& batcher, const std::vector<Request>& requests,
                                    std::vector<size_t>* order = nullptr) {
  std::vector<std::promise<Answer>> promises(requests.size());
  std::vector<std::future<Answer>> futures(requests.size());
  std::ranges::transform(promises, futures.begin(), &std::promise<Answer>::get_future);
  std::promise<void> submitted;
  const std::future<void> all_submitted = submitted.get_future();
  batcher.Submit({.outputs = {"none"}}, [&](const Answer& /*refusal*/) {
    for (size_t i = 0; i < requests.size(); ++i) {
      const auto promise = std::make_shared<std::promise<Answer>>(std::move(promises[i]));
      batcher.Submit(requests[i], [promise, order, i](Answer answer) {
        if (order != nullptr) order->push_back(i);
        promise->set_value(std::move(answer));
      });
    }
    std::promise(std::move(submitted)).set_value();
  });
  all_submitted.wait();
  std::vector<Answer> answers(requests.size());
  std::ranges::transform(futures, answers.begin(), &std::future<Answer>::get);
  return answers;
}

}  // namespace plait::test
