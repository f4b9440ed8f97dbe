// Answers Triton's requests to generate, in token ids.
#include <algorithm>
#include <bit>
#include <memory>
#include <new>
#include <utility>

#include <absl/status/status_macros.h>

#include "plait/tools/serve/calls.h"

namespace plait::serve {
namespace {

constexpr int64_t kBytesPerToken = 32;  // This is for a token's id and its text.

struct Prompt {
  Json heading;  // Every response has these members.
  std::vector<int64_t> tokens;
  int64_t max_tokens = 0;
  std::vector<int64_t> stop_tokens;
  Sampling sampling;
};

std::vector<int64_t> TokensAt(const Json& object, const char* key) {
  const Json list = object.value(key, Json::array());
  const auto other = std::ranges::find_if_not(list, IsInt64);
  if (other == list.end()) return list.get<std::vector<int64_t>>();
  throw BadRequest("\"", key, "\" must be a flat list of token ids, but has ",
                   other->is_array() ? "a list" : Quote(*other));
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
               {"seed", Type::number_unsigned},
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

// Most conversations stop long before a large `max_tokens`, so a cache has room for only some of
// them at first. Powers of two keep the plans few. The last token is never read, and needs no room.
int64_t CacheRoomFor(const Prompt& prompt) {
  constexpr int64_t kLeast = 128, kMostAhead = 512;
  const int64_t needed = std::ssize(prompt.tokens) + std::min(prompt.max_tokens, kMostAhead) - 1;
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(needed, kLeast)));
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
  // If `grows` is set, a cache of `capacity` tokens is replaced when it is full.
  Conversation(const Call& call, const Prompt& prompt, int64_t capacity, bool grows)
      : call_(call),
        prompt_(prompt),
        deadline_(Clock::now() + call.ticket.TimeLeft()),
        stop_(call.exchange.stop()),
        grows_(grows),
        capacity_(capacity) {}

  // Reads the prompt and the tokens so far into a new cache, and goes on from there. The old cache
  // goes first, so that conversations never hold memory while they wait for more.
  absl::Status Start() {
    generator_.reset();
    ABSL_ASSIGN_OR_RETURN(Generator generator,
                          Generator::Create(call_.model.ForGeneration(), {.capacity = capacity_}));
    ABSL_RETURN_IF_ERROR(generator.Append(prompt_.tokens));
    ABSL_RETURN_IF_ERROR(generator.Append(tokens_));
    tokens_.reserve(std::min(capacity_, prompt_.max_tokens));
    generator_ = std::make_unique<Generator>(std::move(generator));
    Step();
    return absl::OkStatus();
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

  void Step() {
    const RunOptions options = {.timeout = deadline_ - Clock::now(), .stop = stop_};
    generator_->Next(prompt_.sampling, options, [this](absl::StatusOr<int64_t> token) {
      const bool last = !token.ok() || ++made_ == prompt_.max_tokens || Stops(*token);
      const bool full = !last && grows_ && std::ssize(generator_->tokens()) > capacity_;
      call_.exchange.Post([this, token = std::move(token), last, full] {
        if (token.ok()) tokens_.push_back(*token);
        if (last) End(token.status());
        if (full) Grow();
      });
      if (!last && !full) Step();
    });
  }

  // Nothing catches what a posted step throws.
  void Grow() {
    try {
      if (!call_.ticket.TryReserve(kBytesPerToken * capacity_)) throw std::bad_alloc();
      capacity_ *= 2;
      if (const absl::Status status = Start(); !status.ok()) End(status);
    } catch (const std::bad_alloc&) {
      End(absl::ResourceExhaustedError("out of memory for more tokens"));
    }
  }

  void End(const absl::Status& status) {
    status_ = status;
    generator_.reset();
    if (status_.ok()) call_.on_success();
  }

  const Call& call_;
  const Prompt& prompt_;
  const std::chrono::time_point<Clock, Seconds> deadline_;
  const std::stop_token stop_;
  const bool grows_;
  int64_t capacity_;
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
  const DimSizes& fixed = call.model.decoder_dims();
  const bool grows = !fixed.contains("capacity");
  const int64_t capacity = grows ? CacheRoomFor(prompt) : fixed.at("capacity");
  // The batcher reserves the cache. This is for the tokens and a step's scores.
  co_await call.ticket.Reserve(kBytesPerToken * capacity + 12 * VocabularySize(batcher.session()));

  Conversation conversation(call, prompt, capacity, grows);
  if (const absl::Status status = conversation.Start(); !status.ok()) throw Refusal(status);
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
