// Times a batcher in process, and checks that every answer is the one that its request gets alone.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <latch>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "plait/plait.h"

namespace plait {
namespace {

using Clock = std::chrono::steady_clock;
using Tokens = std::vector<int64_t>;

void Ok(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}
template <class T>
T Ok(absl::StatusOr<T> result) {
  Ok(result.status());
  return *std::move(result);
}

double SecondsOf(const std::function<void()>& work) {
  const auto start = Clock::now();
  work();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[std::lround(share * static_cast<double>(values.size() - 1))];
}

void OnThreads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::jthread(work, i);
}

Tokens RandomTokens(int64_t count, std::mt19937& random) {
  Tokens tokens(count);
  for (int64_t& token : tokens) token = 1000 + static_cast<int64_t>(random() % 20000);
  return tokens;
}

TensorMap Text(int64_t batch, int64_t length, std::mt19937& random) {
  const Shape shape = {batch, length};
  return {{"input_ids", Ok(Tensor::Of(shape, RandomTokens(batch * length, random)))},
          {"attention_mask", Ok(Tensor::Of(shape, Tokens(batch * length, 1)))},
          {"token_type_ids", Ok(Tensor::Of(shape, Tokens(batch * length, 0)))}};
}

class Sentences {
 public:
  Sentences(const Session& session, Batcher batcher)
      : session_(session), batcher_(std::move(batcher)) {
    std::lognormal_distribution<double> length(std::log(30), 0.6);
    for (int i = 0; i < kCount; ++i) {
      texts_.push_back(Text(1, std::clamp(std::lround(length(random_)), 3L, 256L), random_));
      wanted_.push_back(Ok(session.Run(texts_.back())).begin()->second);
    }
  }

  bool right() const { return right_; }

  void Report() {
    for (int i = 0; i < 2; ++i) Rate(16, [&](int text) { Ask(text); });
    const auto bare = [&](int text) { Ok(session_.Run(texts_[text])); };
    std::vector<double> alone;
    std::vector<double> batched;
    const BatcherStats before = batcher_.stats();
    for (int turn = 0; turn < 3; ++turn) {
      alone.push_back(Rate(2, bare));
      batched.push_back(Rate(16, [&](int text) { Ask(text); }));
    }
    const BatcherStats after = batcher_.stats();
    std::printf("2 callers of the session: %.0f requests/s\n", Quantile(alone, 0.5));
    std::printf("16 callers of the batcher: %.0f requests/s, %ld rows in a run\n",
                Quantile(batched, 0.5), (after.rows - before.rows) / (after.runs - before.runs));

    std::vector<double> times;
    std::vector<double> added;
    for (int text = 0; text < kCount / 4; ++text) {
      bare(text);
      times.push_back(SecondsOf([&] { bare(text); }));
      Ask(text);
      added.push_back(SecondsOf([&] { Ask(text); }) - times.back());
    }
    std::printf("1 caller: the batcher adds %.3f ms to %.2f ms\n", Quantile(added, 0.5) * 1e3,
                Quantile(times, 0.5) * 1e3);
    ReportBesideLarge();
  }

 private:
  static constexpr int kCount = 400;

  void Ask(int text) {
    const Tensor got = Ok(batcher_.Run({texts_[text]})).begin()->second;
    if (std::memcmp(got.data(), wanted_[text].data(), got.layout().bytes()) != 0) right_ = false;
  }

  static double Rate(int callers, const std::function<void(int)>& ask) {
    std::atomic<int> next = 0;
    const auto call = [&](int /*caller*/) {
      for (int text = next++; text < kCount; text = next++) ask(text);
    };
    return kCount / SecondsOf([&] { OnThreads(callers, call); });
  }

  void ReportBesideLarge() {
    std::stop_source stop;
    const Batcher::Request large{.inputs = Text(400, 512, random_), .stop = stop.get_token()};
    std::vector<double> times;
    OnThreads(3, [&](int caller) {
      if (caller > 0) {
        while (batcher_.Run(large).ok()) continue;
        return;
      }
      for (int text = 0; text < 50; ++text) times.push_back(SecondsOf([&] { Ask(text); }));
      stop.request_stop();
    });
    std::printf("beside 2 callers with 400x512: a median of %.0f ms, and at most %.0f ms\n",
                Quantile(times, 0.5) * 1e3, Quantile(times, 1) * 1e3);
  }

  const Session session_;
  const Batcher batcher_;
  std::mt19937 random_{1};
  std::vector<TensorMap> texts_;
  std::vector<Tensor> wanted_;
  std::atomic<bool> right_ = true;
};

// Prompts have 10 to 45 tokens, and their time is counted.
class Conversations {
 public:
  Conversations(const Session& session, Batcher batcher)
      : session_(session), batcher_(std::move(batcher)) {
    std::mt19937 random(1);
    for (int i = 0; i < kCount; ++i) {
      prompts_.push_back(RandomTokens(10 + 5 * i, random));
      wanted_.push_back(Ok(Ok(Generator::Create(session, kOptions)).Generate(prompts_[i], {kNew})));
    }
  }

  bool right() const { return right_; }

  void Report() {
    const auto alone = [&] {
      Ok(Ok(Generator::Create(session_, kOptions)).Generate(prompts_[3], {kNew}));
    };
    const auto converse = [&](int i) {
      Generator chat = Ok(Generator::Create(batcher_, kOptions));
      if (Ok(chat.Generate(prompts_[i], {kNew})) != wanted_[i]) right_ = false;
    };
    std::vector<double> rates[4];
    for (int turn = 0; turn < 3; ++turn) {
      rates[0].push_back(kNew / SecondsOf(alone));
      rates[1].push_back(kNew / SecondsOf([&] { converse(3); }));
      rates[2].push_back(kCount * kNew / SecondsOf([&] { OnThreads(kCount, converse); }));
      rates[3].push_back(kCount * kNew / SecondsOf([&] { ByCallbacks(); }));
    }
    for (int i = 0; const char* what : {"1 conversation on the session", "1 on the batcher",
                                        "8 on threads", "8 by callbacks"}) {
      const double rate = Quantile(rates[i++], 0.5);
      std::printf("%s: %.0f tokens/s, %.2f times\n", what, rate, rate / Quantile(rates[0], 0.5));
    }
  }

 private:
  static constexpr int kCount = 8;
  static constexpr int64_t kNew = 96;
  static constexpr GeneratorOptions kOptions{.capacity = 512};

  void ByCallbacks() {
    std::vector<Generator> chats;
    chats.reserve(kCount);
    const auto ended = std::make_shared<std::latch>(kCount);
    const std::function<void(int)> go_on = [&](int i) {
      chats[i].Next({}, {}, [&, i, ended](const absl::StatusOr<int64_t>& token) {
        const int64_t made = std::ssize(chats[i].tokens()) - std::ssize(prompts_[i]);
        if (!token.ok() || *token != wanted_[i][made - 1]) right_ = false;
        token.ok() && made < kNew ? go_on(i) : ended->count_down();
      });
    };
    for (int i = 0; i < kCount; ++i) {
      Ok(chats.emplace_back(Ok(Generator::Create(batcher_, kOptions))).Append(prompts_[i]));
      go_on(i);
    }
    ended->wait();
  }

  const Session session_;
  const Batcher batcher_;
  std::vector<Tokens> prompts_;
  std::vector<Tokens> wanted_;
  std::atomic<bool> right_ = true;
};

// The bare runs have a session of their own, since a batcher's extra worker would compete with
// them.
template <class Case>
bool Measure(const Graph& graph, const SessionOptions& options) {
  Case measured(Ok(Compile(graph, options)), Ok(Batcher::Create(Ok(Compile(graph, options)))));
  measured.Report();
  std::puts(measured.right() ? "every answer is the same as alone" : "SOME ANSWERS DIFFER");
  return measured.right();
}

bool Measure(const std::string& what, const std::string& path, bool int8) {
  Graph graph = Ok(LoadGraph(path));
  if (what == "conversations") Ok(ConvertForGeneration(graph));
  const SessionOptions options{.quantize = int8 ? Quantization::kInt8 : Quantization::kNone};
  return what == "sentences" ? Measure<Sentences>(graph, options)
                             : Measure<Conversations>(graph, options);
}

}  // namespace
}  // namespace plait

int main(int count, char** words) {
  const std::vector<std::string> args(words + 1, words + count);
  const bool int8 = args.size() == 3 && args[2] == "int8";
  if (args.size() != (int8 ? 3 : 2) || (args[0] != "sentences" && args[0] != "conversations")) {
    std::fputs("usage: plait-bench-batching sentences|conversations MODEL [int8]\n", stderr);
    return 2;
  }
  try {
    return plait::Measure(args[0], args[1], int8) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
