// Generation over state must equal running the exported model on the whole text at every token.
#include <algorithm>
#include <array>
#include <cmath>
#include <future>
#include <limits>
#include <stop_token>

#include <catch2/catch_test_macros.hpp>

#include "plait/c_api.h"
#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/allocations.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

using Tokens = std::vector<int64_t>;

constexpr int64_t kWords = 50;
constexpr int64_t kHeadSize = 8;
constexpr int64_t kWidth = 6 * kHeadSize;

enum class Spelling : uint8_t {
  kSpelledOut,     // The heads are repeated, and a softmax has the mask added, as from Optimum.
  kSlidingWindow,  // The same, except that a token sees only the four before it.
  kOperator,       // A causal `attention` reads the caches, and positions come from the mask's sum.
};

// Builds a small Llama that is fed its past, as an exporter would write it.
class ExportedLlama {
 public:
  explicit ExportedLlama(Spelling spelling) : spelling_(spelling) {
    Var x = gather(Weight({kWords, kWidth}), graph_.Input("input_ids", DType::kI64, {"b", "new"}));
    const Var mask = graph_.Input("attention_mask", DType::kI64, {"b", "past + new"});
    const Var keys = arange(graph_, "=past+new");
    const Var queries = spelling == Spelling::kOperator
                            ? arange(graph_, "new") + (sum(mask) - size(graph_, "new"))
                            : slice(keys, {0, "past"});
    const Var column = reshape(queries, {"new", 1});
    const Var angles = cast(column, DType::kF32) * Weight({kHeadSize / 2});
    cos_ = cos(concat({angles, angles}, -1));
    sin_ = sin(concat({angles, angles}, -1));
    Var hidden = maximum(less(column, keys), logical_not(reshape(mask, {"b", 1, 1, "past + new"})));
    if (spelling == Spelling::kSlidingWindow) hidden = maximum(hidden, less(keys + 4, column));
    bias_ = where(hidden, constant(graph_, std::numeric_limits<float>::lowest()), 0);
    for (const char* layer : {"0", "1"}) {
      x = x + Linear(Attend(Normal(x), layer), kWidth);
      const Var normal = Normal(x);
      const Var gate = silu(Linear(normal, 60));
      x = x + Linear(gate * Linear(normal, 60), kWidth);
    }
    graph_.Output("logits", Linear(Normal(x), kWords));
  }

  Graph Take() && { return std::move(graph_); }

 private:
  Var Weight(const Shape& shape) {
    const auto serial = static_cast<unsigned>(graph_.params().size());
    return graph_.Param("w" + std::to_string(serial), DType::kF32, shape,
                        {.value = Random(shape, serial, -0.7, 0.7).ToTensor()});
  }
  Var Linear(Var x, int64_t width) { return matmul(x, Weight({x.shape().back().size, width})); }
  Var Normal(Var x) { return rms_norm(x, Weight({kWidth})); }

  Var Heads(Var x, int64_t count) {
    const Var all = reshape(Linear(x, count * kHeadSize), {"b", "new", count, kHeadSize});
    return transpose(all, {0, 2, 1, 3});
  }

  Var Rotated(Var x) const {
    const Var turned = concat({-slice(x, {3, kHeadSize / 2}), slice(x, {3, 0, kHeadSize / 2})}, -1);
    return x * cos_ + turned * sin_;
  }

  Var AfterPast(Var rows, const std::string& name) {
    const Var past =
        graph_.Input("past_key_values." + name, DType::kF32, {"b", 3, "past", kHeadSize});
    const Var present = concat({past, rows}, -2);
    graph_.Output("present." + name, present);
    if (spelling_ == Spelling::kOperator) return present;
    const Var repeated = expand(reshape(present, {"b", 3, 1, "=past+new", kHeadSize}), {2, 1, 1});
    return reshape(repeated, {"b", 6, "=past+new", kHeadSize});
  }

  Var Attend(Var x, const std::string& layer) {
    const Var q = Rotated(Heads(x, 6));
    const Var k = AfterPast(Rotated(Heads(x, 3)), layer + ".key");
    const Var v = AfterPast(Heads(x, 3), layer + ".value");
    const Var y = spelling_ == Spelling::kOperator
                      ? attention(q, k, v, {.causal = Causal::kBottomRight})
                      : matmul(softmax(matmul(q, transpose(k, {0, 1, 3, 2})) * 0.25 + bias_), v);
    return reshape(transpose(y, {0, 2, 1, 3}), {"b", "new", kWidth});
  }

  Spelling spelling_;
  Graph graph_;
  Var cos_, sin_, bias_;
};

Graph Decoder(Spelling spelling = Spelling::kSpelledOut, int64_t tp = 1) {
  Graph graph = ExportedLlama(spelling).Take();
  Ok(ConvertForGeneration(graph));
  graph.SetMeshAxis("tp", tp);
  Ok(AutoShard(graph));
  return graph;
}

// Returns the logits of every token, from one unfused run on the CPU with an empty past.
Array LogitsOfAll(Spelling spelling, std::span<const int64_t> text) {
  const Session session = Ok(Compile(ExportedLlama(spelling).Take(), {.fuse = false}));
  const Shape shape = {1, std::ssize(text)};
  TensorMap inputs = {{"input_ids", Ok(Tensor::Of(shape, Tokens(text.begin(), text.end())))},
                      {"attention_mask", Ok(Tensor::Of(shape, Tokens(text.size(), 1)))}};
  for (const Declaration& input : session.inputs()) {
    inputs.emplace(input.name, Ok(Tensor::Allocate(DType::kF32, {1, 3, 0, kHeadSize})));
  }
  return Array::Of(Ok(session.Run(inputs)).at("logits"));
}

Tokens Prompt() { return {3, 41, 7, 7, 0, 49, 18, 25, 11}; }

TEST_CASE("each generated token is the exported model's likeliest", "[anywhere]") {
  for (const auto& [spelling, tp] : {std::pair{Spelling::kSpelledOut, 3},
                                     {Spelling::kSlidingWindow, 2},
                                     {Spelling::kOperator, 1}}) {
    Generator generator =
        Ok(Generator::Create(SessionOf(Decoder(spelling, tp)), {.capacity = 300, .chunk = 4}));
    std::vector<std::vector<float>> logits;
    const auto keep = [&](int64_t /*token*/) {
      logits.emplace_back(generator.logits().begin(), generator.logits().end());
      return true;
    };
    const Tokens made = Ok(generator.Generate(Prompt(), {.new_tokens = 8, .on_token = keep}));
    REQUIRE(made.size() == 8);
    const Array all = LogitsOfAll(spelling, generator.tokens());
    for (int64_t i = 0; i < std::ssize(made); ++i) {
      const auto first = all.values.begin() + (std::ssize(Prompt()) - 1 + i) * kWords;
      CheckClose(Ok(Tensor::Of({kWords}, logits[i])), {{kWords}, {first, first + kWords}}, 1e-4);
      CHECK(made[i] == std::max_element(first, first + kWords) - first);
    }
  }
}

TEST_CASE("a step has grouped heads and split caches, and moves only its sums") {
  const DimSizes dims = {{"sequence", 5}, {"window", 8}, {"capacity", 16}};
  const Graph graph = Decoder(Spelling::kSpelledOut, 3);
  CHECK(graph.states().at(0).placement == Placement{{"tp", Shard{1}}});
  const PlanReport report = Ok(Explain(graph, {.dims = dims}, Listings::kNodes));
  for (const char* op : {"attention(", "rotary("}) {
    CHECK(report.nodes.find(op) != std::string::npos);
  }
  CHECK(report.nodes.find("[1, 6, 8, 8]") == std::string::npos);
  // The last layer's two sums are of one token.
  CHECK(report.moved_bytes == (5 + 5 + 1 + 1) * kWidth * 4 * 4);
}

TEST_CASE("a token has the same logits, bit for bit, in a prompt of any chunks and generated") {
  const Session session = Ok(Compile(Decoder()));
  Generator stepwise = Ok(Generator::Create(session, {.capacity = 700}));
  Ok(stepwise.Generate(Prompt(), {.new_tokens = 270, .sampling = {2}}));
  for (const int64_t chunk : {256, 100}) {
    Generator at_once = Ok(Generator::Create(session, {.capacity = 278, .chunk = chunk}));
    Ok(at_once.Generate(stepwise.tokens().first(278), {.new_tokens = 1}));
    CHECK(std::ranges::equal(at_once.logits(), stepwise.logits()));
  }
}

TEST_CASE("after the prompt no step plans or allocates") {
  for (const int64_t tp : {1, 3}) {
    const Session session = Ok(Compile(Decoder(Spelling::kSpelledOut, tp), {.threads = 2}));
    Generator generator = Ok(Generator::Create(session, {.capacity = 200}));
    Ok(generator.Append(Prompt()));
    const int plans = session.cache_stats().plans;
    Ok(generator.Next());
    const int64_t before = AllocationCount();
    for (int i = 0; i < 150; ++i) Ok(generator.Next({.temperature = i % 2 * 0.7, .top_p = 0.9}));
    CHECK(AllocationCount() == before);
    CHECK(session.cache_stats().plans == plans);
  }
}

TEST_CASE("a conversation goes on as before after a cancelled step, a full cache or a cut",
          "[anywhere]") {
  const Session session = SessionOf(Decoder());
  const GenerateOptions six{.new_tokens = 6, .sampling = {.temperature = 1, .seed = 5}};
  const Tokens want = Ok(Ok(Generator::Create(session, {14})).Generate(Prompt(), six));

  Generator generator = Ok(Generator::Create(session, {.capacity = 14, .chunk = 5}));
  Ok(generator.Append(Prompt()));
  for (const int64_t token : want) {
    std::stop_source stop;
    Hook cancel([&](const Step& step) {
      if (step.kernel == "attention") stop.request_stop();
    });
    const RunOptions options{.observers = {&cancel}, .stop = stop.get_token()};
    CHECK(absl::IsCancelled(generator.Next({}, options).status()));
    CHECK(Ok(generator.Next(six.sampling)) == token);
  }
  CheckError(generator.Next().status(), {"the cache is full", "room for 14 tokens, not for 15"},
             absl::StatusCode::kResourceExhausted);

  generator.Truncate(4);
  CheckError(generator.Generate(Tokens{1, kWords}, six).status(), {"token 50", "vocabulary of 50"});
  const Tokens prompt = Prompt();
  GenerateOptions until = six;
  until.stop_tokens = {want[2]};
  CHECK(Ok(generator.Generate(std::span(prompt).subspan(4), until)) ==
        Tokens(want.begin(), std::ranges::find(want, want[2]) + 1));
}

TEST_CASE("conversations that share steps get the tokens that they would get alone",
          "[anywhere][threads]") {
  for (const auto& [spelling, tp] : {std::pair{Spelling::kSpelledOut, 1},
                                     {Spelling::kOperator, 1},
                                     {Spelling::kSlidingWindow, 2}}) {
    // Emulated GPUs are slow.
    if (spelling == Spelling::kSpelledOut && !Hardware().devices.empty()) continue;
    const Session session = SessionOf(Decoder(spelling, tp));
    const MemoryBudget budget(64 << 20);
    const Batcher batcher = Ok(Batcher::Create(session, {.budget = budget, .max_running = 1}));
    const Sampling sampling{.temperature = 1, .seed = 3};
    std::vector<Generator> alone;
    std::vector<Generator> chats;
    for (int64_t i = 0; i < 4; ++i) {
      const GeneratorOptions options{.capacity = 30 + i, .chunk = 3};
      const Tokens prompt = Prompt();
      const auto first = std::span(prompt).first(7 - 2 * i);
      Ok(alone.emplace_back(Ok(Generator::Create(session, options))).Append(first));
      Ok(alone.back().Generate({}, {.new_tokens = 4 + i, .sampling = sampling}));
      Ok(chats.emplace_back(Ok(Generator::Create(batcher, options))).Append(first));
    }
    // Each conversation starts when the one before it has its first token.
    std::vector<std::promise<void>> ends(chats.size());
    std::vector<std::future<void>> ended(chats.size());
    std::ranges::transform(ends, ended.begin(), &std::promise<void>::get_future);
    const std::function<void(size_t, bool)> go_on = [&](size_t i, bool first) {
      chats[i].Next(sampling, {}, [&, i, first](const absl::StatusOr<int64_t>& token) {
        if (first && i + 1 < chats.size()) go_on(i + 1, true);
        if (token.ok() && chats[i].tokens().size() < alone[i].tokens().size()) {
          return go_on(i, false);
        }
        std::promise(std::move(ends[i])).set_value();
      });
    };
    go_on(0, true);
    for (const std::future<void>& end : ended) end.wait();
    for (size_t i = 0; i < chats.size(); ++i) {
      CHECK(std::ranges::equal(chats[i].tokens(), alone[i].tokens()));
      const std::span<const float> got = chats[i].logits(), want = alone[i].logits();
      if (Hardware().devices.empty()) {
        CHECK(std::ranges::equal(got, want));
      } else {  // A GPU's products of other sizes may round differently.
        CheckClose(Ok(Tensor::Of<float>({kWords}, {got.begin(), got.end()})),
                   {{kWords}, {want.begin(), want.end()}}, 1e-4);
      }
    }
    CHECK(Ok(chats[0].Next()) == Ok(alone[0].Next()));
    CHECK(batcher.stats().joined > 0);
    if (Hardware().devices.empty()) {
      CHECK(budget.used() == kHeadSize * 3 * (30 + 31 + 32 + 33) * 4 * 4);
    }
    chats.clear();
    CHECK(budget.used() == 0);
  }
}

TEST_CASE("sampling follows the probabilities that the temperature, top_k and top_p leave") {
  const std::array logits = {std::log(0.1F), std::log(0.4F), -INFINITY, std::log(0.2F),
                             std::log(0.3F)};
  internal::Sampler sampler(logits.size());
  const auto shares = [&](const Sampling& sampling) {
    constexpr int kDraws = 20000;
    std::vector<double> counts(logits.size());
    for (int i = 0; i < kDraws; ++i) {
      counts[Ok(sampler.Choose(logits, sampling, i))] += 1.0 / kDraws;
    }
    return Array{{5}, counts}.ToTensor();
  };
  CheckClose(shares({}), {{5}, {0, 1, 0, 0, 0}});
  CheckClose(shares({1}), {{5}, {0.1, 0.4, 0, 0.2, 0.3}}, 0.01);
  CheckClose(shares({0.5}), {{5}, {1.0 / 30, 16.0 / 30, 0, 4.0 / 30, 9.0 / 30}}, 0.01);
  CheckClose(shares({1, 3}), {{5}, {0, 4.0 / 9, 0, 2.0 / 9, 3.0 / 9}}, 0.01);
  CheckClose(shares({1, 0, 0.6}), {{5}, {0, 4.0 / 7, 0, 0, 3.0 / 7}}, 0.01);
  CHECK_FALSE(SameBits(shares({.temperature = 1, .seed = 1}), shares({1})));
  CheckError(sampler.Choose(std::array{1.0F, NAN, 2.0F}, {}, 0).status(), {"token 1 the logit nan"},
             absl::StatusCode::kAborted);
}

TEST_CASE("a model that cannot keep its cache as state is refused, with the reason") {
  const auto refuses = [](const auto& change, const std::vector<std::string>& words) {
    Graph graph;
    const Var ids = cast(graph.Input("input_ids", DType::kI64, {1, "new"}), DType::kF32);
    const Var rows = reshape(ids, {1, "new", 1});
    const Var past = graph.Input("past_key_values.0", DType::kF32, {1, "past", 1});
    graph.Output("logits", rows + change(graph, past, concat({past, rows}, 1)).Named("odd"));
    CheckError(ConvertForGeneration(graph), words);
  };
  refuses([](Graph&, Var, Var all) { return mean(all); }, {"odd (mean", "length of the past"});
  refuses([](Graph&, Var past, Var all) { return max(concat({-past, all}, 1)); },
          {"reads past_key_values.0"});
  refuses([](Graph& g, Var, Var) { return g.Input("style", DType::kF32, {}); },
          {"style (input)", "nothing to feed it"});
  Graph plain;
  plain.Output("logits", plain.Input("input_ids", DType::kI64, {1, "new"}));
  CheckError(ConvertForGeneration(plain), {"export the model with its cache"});
  CheckError(Generator::Create(SessionOf(plain)).status(), {"call ConvertForGeneration"});
}

TEST_CASE("a C generator gives the tokens of a C++ one, and can be cancelled") {
  const GenerateOptions four{.new_tokens = 4, .sampling = {.temperature = 1.5, .seed = 3}};
  const Tokens prompt = Prompt();
  const Tokens want = Ok(Ok(Generator::Create(SessionOf(Decoder()), {20})).Generate(prompt, four));

  const std::string text = Ok(FormatGraph(ExportedLlama(Spelling::kSpelledOut).Take()));
  const plait_dim tp = {"tp", 3};
  const plait_session_options options = {.struct_size = sizeof(options),
                                         .mesh = &tp,
                                         .mesh_count = 1,
                                         .for_generation = 1,
                                         .auto_shard = 1};
  plait_session* session = nullptr;
  plait_generator* generator = nullptr;
  REQUIRE(plait_session_open_text(text.data(), text.size(), &options, &session) == nullptr);
  REQUIRE(plait_generator_new(session, nullptr, &generator) == nullptr);
  plait_session_free(session);
  CHECK(plait_generator_append(generator, prompt.data(), prompt.size()) == nullptr);
  const plait_next_options next = {.struct_size = sizeof(next), .temperature = 1.5, .seed = 3};
  Tokens made(want.size());
  plait_generator_cancel(generator);
  plait_status* cancelled = plait_generator_next(generator, &next, made.data());
  CHECK(plait_status_code(cancelled) == PLAIT_CANCELLED);
  plait_status_free(cancelled);
  for (int64_t& token : made) CHECK(plait_generator_next(generator, &next, &token) == nullptr);
  plait_generator_truncate(generator, prompt.size() + 3);
  CHECK(plait_generator_next(generator, &next, &made.back()) == nullptr);
  CHECK(made == want);
  plait_generator_free(generator);
}

}  // namespace
}  // namespace plait::test
