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

// Runs the example's encoder, with every weight's gradient as "d.NAME".
Start Training(Peers& peers, int64_t batch, int64_t length, bool recompute = false) {
  return [=, &peers]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(Graph graph, LoadGraph(peers.root() + "/examples/minilm/graph.json"));
    ABSL_ASSIGN_OR_RETURN(const std::string weights, peers.Model("minilm_weights"));
    graph.SetWeights(weights);
    std::vector<Var> params;
    for (const Declaration& param : graph.params()) params.push_back(*graph.Find(param.name));
    const Var seed = graph.Input("seed", DType::kF32, {batch, 384});
    for (int i = 0; const Var& gradient : grad({*graph.Find("embedding")}, params, {seed})) {
      graph.Output("d." + graph.params()[i++].name, gradient);
    }
    Var start = *graph.Find("embeddings.LayerNorm");
    for (int layer = 0; recompute && layer < 6; ++layer) {
      const Var end = *graph.Find(absl::StrCat("encoder.layer.", layer, ".output.LayerNorm"));
      graph.Recompute({std::exchange(start, end)}, {end});
    }
    ABSL_ASSIGN_OR_RETURN(TensorMap text, Text(graph, batch, length));
    return TrialOf(graph, {.threads = kThreads}, std::move(text));
  };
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

}  // namespace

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
  cases.insert(
      cases.end(),
      {{"MiniLM forward and backward at 64×128, recomputing",
        Training(peers, 64, 128, true),
        {Itself("keeping all values", 1.4, Training(peers, 64, 128))},
        3},
       FirstResult(peers, "MiniLM, process start to first result", "seconds"),
       FirstResult(peers, "MiniLM, peak memory", "bytes"),
       {"planning MiniLM for a new shape", [&] { return NewShapes(peers); }, {Budget(0.01)}}});
  return cases;
}

}  // namespace plait::bench
