// A model that is being served.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/serve/admission.h"
#include "plait/tools/serve/document.h"
#include "plait/tools/serve/memory.h"
#include "plait/tools/serve/request.h"
#include "plait/tools/serve/serve.h"

namespace plait::serve {

// A model may be several graphs. An exported language model generates as a decoder, but takes its
// past for inference, and each set of optional inputs that is fed needs a graph of its own. Few
// clients want any but the first, so the others are compiled only when one asks.
class Model {
 public:
  struct Tally {
    int64_t count = 0;
    Seconds time{};
  };

  static absl::StatusOr<Model> Load(const ModelSource& source, const SharedThreads& threads,
                                    int64_t cache_bytes);
  const SessionMemory& memory() const { return first_.memory; }
  absl::Status Start(const BatcherOptions& options);

  const std::string& name() const { return source_.name; }
  const Signature& signature() const { return signature_; }
  const DimSizes& decoder_dims() const { return first_.settings.dims; }

  Task<Batcher> ForInference(const std::set<std::string>& optional, Exchange& exchange,
                             Ticket& ticket);
  // Refuses if the model is not a decoder.
  Batcher ForGeneration() const;

  // These are sums over the model's graphs.
  BatcherStats load() const;
  CacheStats cache() const;
  bool ready() const { return !load().device_lost; }

  void Count(bool succeeded, Seconds took);

  // These are the protocol's descriptions.
  Json Metadata() const;
  Json Config() const;
  Json Statistics() const;
  Json IndexEntry() const;

  int submitted = 0;  // So many requests are with its batchers.

 private:
  struct Compiled {
    static absl::StatusOr<Compiled> Of(LoadedGraph loaded, const SharedThreads& threads,
                                       int64_t cache_bytes);

    Session session;
    SessionOptions settings;
    SessionMemory memory;
  };

  Model(ModelSource source, const SharedThreads& threads, Compiled first)
      : source_(std::move(source)), threads_(threads), first_(std::move(first)) {}

  ModelSource source_;
  SharedThreads threads_;
  Compiled first_;
  Signature signature_;
  absl::Status generates_;
  BatcherOptions batching_;
  std::vector<Batcher> batchers_;  // There is one for each graph that has been compiled.
  std::map<std::set<std::string>, Batcher> for_inference_;  // The keys are optional inputs.
  bool converted_ = false;  // The first graph is an export's decoder.
  bool compiling_ = false;

  Tally successes_, failures_;
  std::chrono::system_clock::time_point last_request_;
};

}  // namespace plait::serve
