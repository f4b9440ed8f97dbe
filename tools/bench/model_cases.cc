#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/bench/peers.h"

namespace plait::bench {
namespace {

using Start = std::function<absl::StatusOr<Trial>()>;

// Returns unpadded text for each of the graph's integer inputs.
absl::StatusOr<TensorMap> Text(const Graph& graph, int64_t batch, int64_t length) {
  TensorMap inputs;
  for (const Declaration& input : graph.inputs()) {
    if (IsFloat(input.dtype)) continue;
    std::vector<int64_t> values(batch * length, input.name == "attention_mask" ? 1 : 0);
    for (int64_t i = 0; input.name == "input_ids" && i < batch * length; ++i) {
      values[i] = 1 + i * 7919 % 30000;
    }
    ABSL_ASSIGN_OR_RETURN(inputs[input.name], Tensor::Of({batch, length}, std::move(values)));
  }
  return inputs;
}

absl::StatusOr<Graph> Imported(Peers& peers, const std::string& model) {
  ABSL_ASSIGN_OR_RETURN(const std::string path, peers.Model(model));
  return LoadGraph(path);
}

Start Inference(Peers& peers, const std::string& model, int64_t batch, int64_t length,
                const std::string& split_over = "") {
  return [=, &peers]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(Graph graph, Imported(peers, model));
    if (!split_over.empty()) {
      graph.SetMeshAxis(split_over, kThreads);
      ABSL_RETURN_IF_ERROR(AutoShard(graph));
    }
    ABSL_ASSIGN_OR_RETURN(TensorMap text, Text(graph, batch, length));
    return TrialOf(graph, {.threads = kThreads}, std::move(text));
  };
}

// Runs a model whose one input is a batch of images or sounds.
Start OnMedia(Peers& peers, const std::string& model, int64_t batch) {
  return [=, &peers]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(const Graph graph, Imported(peers, model));
    const Declaration& input = graph.inputs()[0];
    Shape shape;
    for (const Dim& dim : input.shape) shape.push_back(dim.named() ? batch : dim.size);
    ABSL_ASSIGN_OR_RETURN(const Tensor x, RandomTensor(input.dtype, shape));
    return TrialOf(graph, {.threads = kThreads}, {{input.name, x}});
  };
}

struct TrainingOptions {
  bool recompute = false;
  int64_t dp = 1;
  int64_t tp = 1;
  bool reproducible = false;
};

// Runs the example's encoder, with every weight's gradient as "d.NAME".
Start Training(Peers& peers, int64_t batch, int64_t length, TrainingOptions options = {}) {
  return [=, &peers]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(Graph graph, LoadGraph(peers.root() + "/examples/minilm/graph.json"));
    ABSL_ASSIGN_OR_RETURN(const std::string weights, peers.Model("minilm_weights"));
    graph.SetWeights(weights);
    graph.SetMeshAxis("dp", options.dp);
    graph.SetMeshAxis("tp", options.tp);
    std::vector<Var> params;
    for (const Declaration& param : graph.params()) params.push_back(*graph.Find(param.name));
    const Var seed = graph.Input("seed", DType::kF32, {batch, 384});
    for (int i = 0; const Var& gradient : grad({*graph.Find("embedding")}, params, {seed})) {
      graph.Output("d." + graph.params()[i++].name, gradient);
    }
    Var start = *graph.Find("embeddings.LayerNorm");
    for (int layer = 0; options.recompute && layer < 6; ++layer) {
      const Var end = *graph.Find(absl::StrCat("encoder.layer.", layer, ".output.LayerNorm"));
      graph.Recompute({std::exchange(start, end)}, {end});
    }
    ABSL_ASSIGN_OR_RETURN(TensorMap text, Text(graph, batch, length));
    return TrialOf(graph, {.threads = kThreads, .reproducible = options.reproducible},
                   std::move(text));
  };
}

// The 16 sequences and the 12 heads are uneven on dp=3 and on tp=5.
void AddReproducibleCases(Peers& peers, std::vector<Case>& cases) {
  for (const auto& [dp, tp, target] : {std::tuple{1, 1, 1.05},
                                       {2, 1, 1.1},
                                       {4, 1, 1.1},
                                       {1, 2, 1.1},
                                       {1, 4, 1.1},
                                       {2, 2, 1.1},
                                       {3, 1, 1.25},
                                       {1, 5, 1.25}}) {
    cases.push_back(
        {absl::StrCat("MiniLM forward and backward at 16×64, reproducible on dp=", dp, ",tp=", tp),
         Training(peers, 16, 64, {.dp = dp, .tp = tp, .reproducible = true}),
         {Itself("the default", target, Training(peers, 16, 64, {.dp = dp, .tp = tp}))}});
  }
}

// Each call binds a length that the session has not seen.
absl::StatusOr<Trial> NewShapes(Peers& peers) {
  ABSL_ASSIGN_OR_RETURN(Graph loaded, Imported(peers, "minilm"));
  const auto graph = std::make_shared<Graph>(std::move(loaded));
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(*graph, {.threads = kThreads}));
  ABSL_RETURN_IF_ERROR(session.WarmUp({{"batch_size", 8}, {"sequence_length", 128}}));
  return Trial{Repeating([=, serial = 0]() mutable -> absl::Status {
    ++serial;
    ABSL_ASSIGN_OR_RETURN(const TensorMap text, Text(*graph, 1 + serial % 7, 1 + serial % 127));
    return session.Bind(text).status();
  })};
}

Case FirstResult(Peers& peers, const std::string& name, const std::string& figure) {
  const auto of = [=, &peers](const char* program) {
    return peers.Asking("Processes", absl::StrCat(figure, " ", program));
  };
  return {name,
          [=] { return Trial{of("plait")}; },
          {{"ONNX Runtime's C library", 1, [=](const Trial&) { return of("onnxruntime"); }}},
          7,
          figure == "bytes"};
}

constexpr int64_t kNewTokens = 128;
constexpr int64_t kCapacity = 512;  // llama.cpp's peer has the same.

// Each call starts a conversation afresh, reads the prompt, and chooses tokens greedily.
Start Generation(Peers& peers, const std::string& model, int64_t length, int64_t new_tokens) {
  return [=, &peers]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(Graph graph, Imported(peers, model));
    ABSL_ASSIGN_OR_RETURN(TensorMap text, Text(graph, 1, length));
    ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> prompt, text["input_ids"].Values<int64_t>());
    ABSL_RETURN_IF_ERROR(ConvertForGeneration(graph));
    ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, {.threads = kThreads}));
    ABSL_ASSIGN_OR_RETURN(Generator made, Generator::Create(session, {.capacity = kCapacity}));
    const auto generate = [=, generator = std::make_shared<Generator>(std::move(made))] {
      generator->Truncate(0);
      return generator->Generate(prompt, {.new_tokens = new_tokens});
    };
    ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> tokens, generate());
    ABSL_ASSIGN_OR_RETURN(text["tokens"], Tensor::Of({std::ssize(tokens)}, tokens));
    return Trial{Repeating([=] { return generate().status(); }), std::move(text)};
  };
}

absl::StatusOr<int64_t> WeightBytes(Peers& peers, const std::string& model) {
  ABSL_ASSIGN_OR_RETURN(const Graph graph, Imported(peers, model));
  int64_t total = 0;
  for (const Declaration& param : graph.params()) {
    int64_t bytes = SizeOf(param.dtype);
    for (const Dim& dim : param.shape) bytes *= dim.size;
    total += bytes;
  }
  return total;
}

// Each new token reads every weight once.
Rival ReadingWeights(Peers& peers, const std::string& model, std::optional<double> target) {
  return {"the limit", target, [=, &peers](const Trial&) -> absl::StatusOr<Timer> {
            ABSL_ASSIGN_OR_RETURN(const int64_t bytes, WeightBytes(peers, model));
            ABSL_ASSIGN_OR_RETURN(const Timer once, ReadLimit(bytes));
            return [=]() -> absl::StatusOr<double> {
              ABSL_ASSIGN_OR_RETURN(const double seconds, once());
              return seconds * kNewTokens;
            };
          }};
}

// The process is `plait generate`, which peer.py has fill a cache of kCapacity tokens.
Case GenerationMemory(Peers& peers, const std::string& model) {
  constexpr int64_t kCacheBytes = kCapacity * 30 * 2 * 3 * 64 * 4;
  const auto needed = [=, &peers](const Trial&) -> absl::StatusOr<Timer> {
    ABSL_ASSIGN_OR_RETURN(const int64_t bytes, WeightBytes(peers, model));
    return [=] { return static_cast<double>(bytes + kCacheBytes); };
  };
  return {"SmolLM2 in int8, peak memory",
          [=, &peers] { return Trial{peers.Asking("Processes", "bytes " + model)}; },
          {{"its weights and cache", 1.5, needed}},
          1,
          true};
}

}  // namespace

std::vector<Case> QuantizedCases(Peers& peers) {
  std::vector<Case> cases;
  for (const auto& [name, model, speed] :
       {std::tuple{"the published int8 MiniLM", "minilm-int8", 1.15},
        {"MiniLM in int8", "minilm:int8", 1.0}}) {
    for (const auto& [batch, length] : {std::pair{1, 16}, {1, 128}, {8, 128}, {3, 37}, {2, 512}}) {
      cases.push_back({absl::StrCat(name, " at ", batch, "×", length),
                       Inference(peers, model, batch, length),
                       {peers.Doing("ONNX Runtime", "minilm-int8", 1 / speed)}});
    }
  }
  for (const auto& [name, model, kind] :
       {std::tuple{"SmolLM2 in int8", "smollm2-optimum:int8", "Q8_0"},
        {"SmolLM2 in int4", "smollm2-optimum:int4", "Q4_0"},
        {"genai's int4 SmolLM2", "smollm2-genai-int4", "Q4_0"}}) {
    Rival llama = peers.Doing("llama.cpp", kind, 1 / 1.25);
    absl::StrAppend(&llama.name, " at ", kind);
    const auto share = std::string_view(kind) == "Q8_0" ? std::optional(1 / 0.7) : std::nullopt;
    cases.push_back({absl::StrCat(name, ", ", kNewTokens, " new tokens"),
                     Generation(peers, model, 1, kNewTokens),
                     {llama, ReadingWeights(peers, model, share)},
                     7});
    cases.push_back({absl::StrCat(name, ", a prompt of 256 tokens"),
                     Generation(peers, model, 256, 1),
                     {llama},
                     9});
  }
  cases.push_back(GenerationMemory(peers, "smollm2-optimum:int8"));
  return cases;
}

std::vector<Case> ModelCases(Peers& peers) {
  std::vector<Case> cases;
  for (const auto& [batch, length] :
       {std::pair{1, 16}, {1, 128}, {8, 128}, {16, 128}, {2, 512}, {3, 37}, {3, 400}}) {
    cases.push_back({absl::StrCat("MiniLM at ", batch, "×", length),
                     Inference(peers, "minilm", batch, length),
                     {peers.Doing("ONNX Runtime", "minilm", 1 / 1.1),
                      peers.Doing("OpenVINO", "minilm", 1 / 1.1)}});
  }
  cases.push_back({"distilgpt2 on 256 tokens",
                   Inference(peers, "distilgpt2", 1, 256),
                   {peers.Doing("ONNX Runtime", "distilgpt2", 1 / 1.1)},
                   9});
  for (const auto& [name, model, batch] : {std::tuple{"ResNet-50", "resnet", 1},
                                           {"ResNet-50", "resnet", 8},
                                           {"MobileNetV2", "mobilenet", 1},
                                           {"Whisper-tiny's encoder", "whisper", 1}}) {
    cases.push_back({absl::StrCat(name, " at batch ", batch),
                     OnMedia(peers, model, batch),
                     {peers.Doing("ONNX Runtime", model, 1), peers.Doing("OpenVINO", model, 1)}});
  }
  for (const char* axis : {"dp", "tp"}) {
    cases.push_back({absl::StrCat("MiniLM at 8×128 on ", axis, "=2"),
                     Inference(peers, "minilm", 8, 128, axis),
                     {Itself("one comp node", 1.1, Inference(peers, "minilm", 8, 128))}});
  }
  for (const auto& [batch, length] : {std::pair{16, 64}, {4, 512}, {7, 99}}) {
    cases.push_back({absl::StrCat("MiniLM forward and backward at ", batch, "×", length),
                     Training(peers, batch, length),
                     {peers.Doing("PyTorch", "minilm_backward", 1 / 1.25)},
                     9});
  }
  AddReproducibleCases(peers, cases);
  cases.insert(
      cases.end(),
      {{"MiniLM forward and backward at 64×128, recomputing",
        Training(peers, 64, 128, {.recompute = true}),
        {Itself("keeping all values", 1.4, Training(peers, 64, 128))},
        3},
       FirstResult(peers, "MiniLM, process start to first result", "seconds"),
       FirstResult(peers, "MiniLM, peak memory", "bytes"),
       {"planning MiniLM for a new shape", [&] { return NewShapes(peers); }, {Budget(0.01)}}});
  return cases;
}

}  // namespace plait::bench
