// Answers Triton's requests to generate, in token ids.
#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "plait/tools/serve/calls.h"

namespace plait::serve {
namespace {

struct Prompt {
  Json heading;  // Every response has these members.
  std::vector<int64_t> tokens;
  int64_t max_tokens = 0;
  std::vector<int64_t> stop_tokens;
  Sampling sampling;
};

std::vector<int64_t> TokensAt(const Json& object, const char* key) {
  const Json list = object.value(key, Json::array());
  if (std::ranges::all_of(list, &Json::is_number_integer)) return list.get<std::vector<int64_t>>();
  throw BadRequest("\"", key, "\" must be a flat list of token ids");
}

Prompt ReadPrompt(const std::string& model, std::string_view body) {
  using Type = Json::value_t;
  constexpr int64_t kDefaultTokens = 128, kMostTokens = 1 << 20;
  Json request = ParseDocument(body).tree;
  CheckFields("the request", request, {{"parameters", Type::object}}, /*allow_others=*/true);
  if (request.contains("text_input")) {
    throw BadRequest("Plait has no tokenizer; send \"input_ids\" in place of \"text_input\"");
  }
  // Triton takes a parameter in either place.
  const Json parameters = request.value("parameters", Json::object());
  request.erase("parameters");
  request.update(parameters);
  CheckFields("the request", request,
              {{"input_ids", Type::array, true},
               {"id", Type::string},
               {"max_tokens", Type::number_integer},
               {"stop_tokens", Type::array},
               {"temperature", Type::number_float},
               {"top_k", Type::number_integer},
               {"top_p", Type::number_float},
               {"seed", Type::number_integer},
               {"stream", Type::boolean}});
  Prompt prompt = {.heading = {{"model_name", model}, {"model_version", "1"}},
                   .tokens = TokensAt(request, "input_ids"),
                   .max_tokens = request.value("max_tokens", kDefaultTokens),
                   .stop_tokens = TokensAt(request, "stop_tokens"),
                   .sampling = {.temperature = request.value("temperature", 0.0),
                                .top_k = request.value("top_k", int64_t{0}),
                                .top_p = request.value("top_p", 1.0),
                                .seed = request.value("seed", uint64_t{0})}};
  if (request.contains("id")) prompt.heading["id"] = request["id"];
  if (prompt.max_tokens < 1 || prompt.max_tokens > kMostTokens) {
    throw BadRequest("max_tokens must be from 1 to ", kMostTokens, ", not ", prompt.max_tokens);
  }
  return prompt;
}

// Powers of two keep the plans few. The last token is never read, so it needs no room.
int64_t CacheRoomFor(const Prompt& prompt, const DimSizes& fixed) {
  if (const auto given = fixed.find("capacity"); given != fixed.end()) return given->second;
  constexpr uint64_t kLeast = 128;
  const uint64_t needed = prompt.tokens.size() + prompt.max_tokens - 1;
  return static_cast<int64_t>(std::bit_ceil(std::max(needed, kLeast)));
}

int64_t VocabularySize(const Session& session) {
  for (const Declaration& output : session.output_types()) {
    if (output.name == "logits" && output.shape.size() == 2) return output.shape[1].size;
  }
  return 0;
}

// A conversation takes its steps on the batcher's threads, at its own pace. A client that reads
// slowly therefore neither misses shared steps nor holds the cache.
class Conversation {
 public:
  Conversation(const Call& call, const Prompt& prompt, Generator generator)
      : call_(call),
        prompt_(prompt),
        deadline_(Clock::now() + call.ticket.TimeLeft()),
        stop_(call.exchange.stop()),
        generator_(std::make_unique<Generator>(std::move(generator))) {
    tokens_.reserve(prompt.max_tokens);
  }

  void Step() {
    const RunOptions options = {.timeout = deadline_ - Clock::now(), .stop = stop_};
    generator_->Next(prompt_.sampling, options, [this](absl::StatusOr<int64_t> token) {
      const bool last = !token.ok() || ++made_ == prompt_.max_tokens || Stops(*token);
      call_.exchange.Post([this, token = std::move(token), last] { Note(token, last); });
      if (!last) Step();
    });
  }

  // These are for the exchange's thread.
  const std::vector<int64_t>& tokens() const { return tokens_; }
  bool ended() const { return !generator_; }
  const absl::Status& status() const { return status_; }

  // Describes the tokens from `begin` up to `end`.
  std::string Describe(size_t begin, size_t end) const {
    Json response = prompt_.heading;
    response["output_ids"] = std::vector(&tokens_[begin], &tokens_[end - 1] + 1);
    if (ended() && status_.ok() && end == tokens_.size()) {
      response["finish_reason"] = Stops(tokens_.back()) ? "stop" : "length";
    }
    return Dump(response);
  }

 private:
  bool Stops(int64_t token) const { return std::ranges::count(prompt_.stop_tokens, token) > 0; }

  void Note(const absl::StatusOr<int64_t>& token, bool last) {
    if (token.ok()) tokens_.push_back(*token);
    if (!last) return;
    status_ = token.status();
    generator_.reset();
    if (status_.ok()) call_.on_success();
  }

  const Call& call_;
  const Prompt& prompt_;
  const std::chrono::time_point<Clock, Seconds> deadline_;
  const std::stop_token stop_;
  std::unique_ptr<Generator> generator_;
  int64_t made_ = 0;
  std::vector<int64_t> tokens_;
  absl::Status status_;
};

// Sends each token as it comes. The response begins with the first, so that an error before that
// has its own status.
Task<> StreamTokens(Exchange& exchange, const Conversation& conversation) {
  for (size_t sent = 0; sent < conversation.tokens().size() || !conversation.ended();) {
    if (sent == conversation.tokens().size()) {
      co_await exchange.Pause(std::nullopt);
      continue;
    }
    if (sent == 0) exchange.Begin({.content_type = "text/event-stream; charset=utf-8"});
    const std::string event = "data: " + conversation.Describe(sent, sent + 1) + "\n\n";
    ++sent;
    if (!co_await exchange.Write(event, false)) break;
  }
}

}  // namespace

Task<> Generate(const Call& call, bool stream) {
  Exchange& exchange = call.exchange;
  const Batcher batcher = call.model.ForGeneration();
  Prompt prompt;
  co_await RunWork(exchange, call.body.size(),
                   [&] { prompt = ReadPrompt(call.model.name(), call.body); });
  const GeneratorOptions options = {.capacity = CacheRoomFor(prompt, call.model.decoder_dims())};
  // The batcher reserves the cache. This is for the tokens, their text, and a step's scores.
  co_await call.ticket.Reserve(32 * options.capacity + 12 * VocabularySize(batcher.session()));
  Generator generator = ValueOrRefuse(Generator::Create(batcher, options));
  if (const absl::Status status = generator.Append(prompt.tokens); !status.ok()) {
    throw Refusal(status);
  }

  Conversation conversation(call, prompt, std::move(generator));
  conversation.Step();
  // Nothing may unwind this frame while the steps go on.
  try {
    if (stream) co_await StreamTokens(exchange, conversation);
  } catch (const std::exception& error) {
    exchange.Interrupt(Refusal(503, error.what()));
  }
  while (!conversation.ended()) co_await exchange.Pause(std::nullopt);

  const absl::Status& status = conversation.status();
  const size_t count = conversation.tokens().size();
  if (stream && count > 0) {
    const std::string ending =
        status.ok() ? "" : "data: " + call.ticket.RefusalFor(status).ToJson() + "\n\n";
    if (!exchange.stop().stop_requested()) co_await exchange.Write(ending, true);
    co_return;
  }
  exchange.ThrowIfInterrupted();
  if (!status.ok()) throw call.ticket.RefusalFor(status);
  co_await exchange.Respond({}, conversation.Describe(0, count));
}

}  // namespace plait::serve
