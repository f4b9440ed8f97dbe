// Runs PyTorch, Gloo, ONNX Runtime, OpenVINO and llama.cpp, each in a process of peer.py.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <map>
#include <string>

#include "plait/tools/bench/cases.h"

namespace plait::bench {

// A peer is stopped between requests, or its idle threads would spin while Plait is timed.
class Peers {
 public:
  // `scratch` is a folder for models and tensors. With a `device`, the peers do the GPU cases on
  // it.
  Peers(std::string root, std::string scratch, std::string device = "")
      : root_(std::move(root)), scratch_(std::move(scratch)), device_(std::move(device)) {}
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers();

  const std::string& root() const { return root_; }

  // Returns a rival that does what peer.py calls `work`, once its results agree with the trial's.
  Rival Doing(const std::string& peer, const std::string& work, double target);

  absl::StatusOr<Timer> Load(const std::string& peer, const std::string& work, const Trial& trial);

  Timer Asking(const std::string& peer, const std::string& request);

  // Returns the path of a model that peer.py fetches or exports.
  absl::StatusOr<std::string> Model(const std::string& name) {
    return Ask("PyTorch", "model " + name);
  }

 private:
  struct Child {
    pid_t id = 0;
    FILE* line = nullptr;
  };

  absl::StatusOr<Child> Launch(const std::string& peer) const;
  static void End(const Child& child);
  absl::StatusOr<std::string> Ask(const std::string& peer, const std::string& request);

  std::string root_;
  std::string scratch_;
  std::string device_;
  std::map<std::string, Child> children_;
};

}  // namespace plait::bench
