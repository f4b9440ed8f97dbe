#include "plait/tools/api/generator.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "plait/ops/cache/decoder.h"
#include "plait/runtime/base/status.h"

namespace plait {

using internal::BadInput;
using internal::CatchExceptions;
using internal::Decoder;

namespace {

absl::StatusOr<int64_t> VocabularyOf(const Session& session) {
  for (const Declaration& output : session.output_types()) {
    if (output.name == Decoder::kLogits && output.shape.size() == 2 && output.shape[1].size > 0 &&
        !session.states().empty()) {
      return output.shape[1].size;
    }
  }
  return BadInput(
      "to generate, a graph needs state and the output logits, of shape [1, vocabulary]; call "
      "ConvertForGeneration before Compile");
}

absl::Status CheckToken(int64_t token, std::span<const float> logits) {
  if (token >= 0 && token < std::ssize(logits)) return absl::OkStatus();
  return BadInput("token ", token, " is not in the vocabulary of ", logits.size());
}

}  // namespace

absl::StatusOr<Generator> Generator::WithoutCache(Session session,
                                                  const GeneratorOptions& options) {
  if (options.capacity < 1 || options.chunk < 1) {
    return BadInput("the capacity and the chunk must be positive, not ", options.capacity, " and ",
                    options.chunk);
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t vocabulary, VocabularyOf(session));
  Memory memory;
  ABSL_ASSIGN_OR_RETURN(memory.ids,
                        Tensor::Allocate(DType::kI64, {std::min(options.chunk, options.capacity)}));
  ABSL_ASSIGN_OR_RETURN(memory.length, Tensor::Allocate(DType::kI64, {}));
  ABSL_ASSIGN_OR_RETURN(memory.logits, Tensor::Allocate(DType::kF32, {1, vocabulary}));
  return Generator(std::move(session), options, std::move(memory));
}

absl::StatusOr<Generator> Generator::Create(Session session, const GeneratorOptions& options) {
  return CatchExceptions([&]() -> absl::StatusOr<Generator> {
    ABSL_ASSIGN_OR_RETURN(Generator made, WithoutCache(std::move(session), options));
    ABSL_ASSIGN_OR_RETURN(*made.memory_.state,
                          made.session_.NewState({{Decoder::kCapacity, options.capacity}}));
    ABSL_ASSIGN_OR_RETURN(made.step_, made.BindChunk(0, 1));
    made.tokens_.reserve(options.capacity + 1);
    return made;
  });
}

absl::StatusOr<Generator> Generator::Create(Batcher batcher, const GeneratorOptions& options) {
  return CatchExceptions([&]() -> absl::StatusOr<Generator> {
    ABSL_ASSIGN_OR_RETURN(Generator made, WithoutCache(batcher.session(), options));
    made.batcher_ = std::move(batcher);
    return made;
  });
}

Generator::Generator(Session session, const GeneratorOptions& options, Memory memory)
    : session_(std::move(session)),
      options_(options),
      memory_(std::move(memory)),
      sampler_(memory_.logits.size()) {}

// A chunk's mask has a row of the window for each token, so the window is kept small. Powers of two
// keep the plans few, and one plan serves for every single token.
DimSizes Generator::DimsOfChunk(int64_t begin, int64_t count) const {
  DimSizes dims = {{Decoder::kCapacity, options_.capacity}};
  if (session_.dim_names().contains(Decoder::kWindow)) {
    const auto window = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(begin + count)));
    dims[Decoder::kWindow] = count == 1 ? options_.capacity : std::min(window, options_.capacity);
  }
  return dims;
}

TensorMap Generator::InputsOfChunk(int64_t count) const {
  return {{Decoder::kTokens, memory_.ids.View(internal::Layout::Dense(DType::kI64, {1, count}))},
          {Decoder::kLength, memory_.length}};
}

absl::StatusOr<BoundRun> Generator::BindChunk(int64_t begin, int64_t count) const {
  const TensorMap inputs = InputsOfChunk(count);
  return session_.Bind({inputs.begin(), inputs.end()}, {{Decoder::kLogits, memory_.logits}},
                       DimsOfChunk(begin, count), *memory_.state);
}

int64_t Generator::ChunkAt(int64_t begin) const {
  return std::min(options_.chunk, std::ssize(tokens_) - begin);
}

absl::Status Generator::CheckRoom(int64_t count) const {
  if (count <= options_.capacity) return absl::OkStatus();
  return internal::PastLimit("the cache is full: it has room for ", options_.capacity,
                             " tokens, not for ", count);
}

absl::Status Generator::Append(std::span<const int64_t> tokens) {
  const int64_t before = std::ssize(tokens_);
  absl::Status status = CatchExceptions([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckRoom(before + std::ssize(tokens)));
    for (const int64_t token : tokens) {
      ABSL_RETURN_IF_ERROR(CheckToken(token, logits()));
      tokens_.push_back(token);
    }
    for (int64_t begin = cached_; step_ && ChunkAt(begin) > 1; begin += ChunkAt(begin)) {
      ABSL_RETURN_IF_ERROR(BindChunk(begin, ChunkAt(begin)).status());
    }
    return absl::OkStatus();
  });
  if (!status.ok()) tokens_.resize(before);
  return status;
}

void Generator::LoadChunk() {
  std::copy_n(tokens_.begin() + cached_, ChunkAt(cached_), memory_.ids.data<int64_t>());
  *memory_.length.data<int64_t>() = cached_;
}

Batcher::Request Generator::RequestForChunk(const RunOptions& options) {
  LoadChunk();
  const int64_t count = ChunkAt(cached_);
  return {.inputs = InputsOfChunk(count),
          .outputs = {Decoder::kLogits},
          .timeout = options.timeout,
          .stop = options.stop,
          .dims = DimsOfChunk(cached_, count),
          .state = memory_.state};
}

absl::Status Generator::TakeAnswer(const absl::StatusOr<TensorMap>& answer) {
  if (!answer.ok()) return answer.status();
  std::copy_n(answer->begin()->second.data<float>(), memory_.logits.size(),
              memory_.logits.data<float>());
  return absl::OkStatus();
}

absl::Status Generator::RunChunk(const RunOptions& options) {
  if (batcher_) return TakeAnswer(batcher_->Run(RequestForChunk(options), options.poll));
  LoadChunk();
  BoundRun& step = *step_;  // NOLINT(*-optional-access)
  if (ChunkAt(cached_) == 1) return step.Run(options);
  step.Wait().IgnoreError();  // A step that was interrupted may still be writing to the state.
  ABSL_ASSIGN_OR_RETURN(BoundRun run, BindChunk(cached_, ChunkAt(cached_)));
  return run.Run(options);
}

absl::StatusOr<std::optional<int64_t>> Generator::EndChunk(const absl::Status& status,
                                                           const Sampling& sampling) {
  const int64_t end = cached_ + ChunkAt(cached_);
  // The tokens have been checked, so what a run finds out of range is a position.
  if (absl::IsInvalidArgument(status)) {
    return BadInput("the model does not have positions for ", end, " tokens: ", status.message());
  }
  ABSL_RETURN_IF_ERROR(status);
  std::optional<int64_t> token;
  if (end == std::ssize(tokens_)) {
    ABSL_ASSIGN_OR_RETURN(const int64_t chosen, sampler_.Choose(logits(), sampling, end));
    token = tokens_.emplace_back(chosen);
  }
  cached_ = end;
  return token;
}

absl::Status Generator::CheckNext(const Sampling& sampling, const RunOptions& options) const {
  if (tokens_.empty()) return BadInput("the prompt needs at least one token");
  if (batcher_ && !options.observers.empty()) {
    return BadInput("a batcher's runs cannot be observed, since conversations share them");
  }
  ABSL_RETURN_IF_ERROR(internal::CheckSampling(sampling));
  return CheckRoom(std::ssize(tokens_));
}

absl::StatusOr<int64_t> Generator::Next(const Sampling& sampling, const RunOptions& options) {
  return CatchExceptions([&]() -> absl::StatusOr<int64_t> {
    ABSL_RETURN_IF_ERROR(CheckNext(sampling, options));
    std::optional<int64_t> token;
    while (!token) {
      ABSL_ASSIGN_OR_RETURN(token, EndChunk(RunChunk(options), sampling));
    }
    return *token;
  });
}

void Generator::Next(const Sampling& sampling, const RunOptions& options,
                     std::function<void(absl::StatusOr<int64_t>)> on_done) {
  const absl::Status status = CatchExceptions([&]() -> absl::Status {
    if (!batcher_) return BadInput("a generator needs a batcher to go on without waiting");
    ABSL_RETURN_IF_ERROR(CheckNext(sampling, options));
    auto go_on = [this, sampling, left = options, on_done,
                  start =
                      std::chrono::steady_clock::now()](absl::StatusOr<TensorMap> answer) mutable {
      const auto token = CatchExceptions([&] { return EndChunk(TakeAnswer(answer), sampling); });
      answer = TensorMap();  // Its bytes go back to the budget before the next run needs them.
      if (!token.ok()) return on_done(token.status());
      if (const std::optional<int64_t> last = *token) return on_done(*last);
      if (left.timeout) *left.timeout -= std::chrono::steady_clock::now() - start;
      Next(sampling, left, std::move(on_done));
    };
    batcher_->Submit(RequestForChunk(options), std::move(go_on));
    return absl::OkStatus();
  });
  if (!status.ok()) on_done(status);
}

absl::StatusOr<std::vector<int64_t>> Generator::Generate(std::span<const int64_t> prompt,
                                                         const GenerateOptions& options) {
  return CatchExceptions([&]() -> absl::StatusOr<std::vector<int64_t>> {
    if (options.new_tokens < 0) return BadInput("new_tokens cannot be ", options.new_tokens);
    for (const int64_t token : options.stop_tokens) {
      ABSL_RETURN_IF_ERROR(CheckToken(token, logits()));
    }
    const int64_t before = std::ssize(tokens_);
    ABSL_RETURN_IF_ERROR(Append(prompt));
    const int64_t first = std::ssize(tokens_);
    for (int64_t made = 0; made < options.new_tokens; ++made) {
      const absl::StatusOr<int64_t> token = Next(options.sampling, options.run);
      if (!token.ok() && made == 0) Truncate(before);
      ABSL_RETURN_IF_ERROR(token.status());
      if (options.on_token && !options.on_token(*token)) break;
      if (std::ranges::count(options.stop_tokens, *token) > 0) break;
    }
    return std::vector(tokens_.begin() + std::min(first, std::ssize(tokens_)), tokens_.end());
  });
}

void Generator::Truncate(int64_t count) {
  tokens_.resize(std::clamp<int64_t>(count, 0, std::ssize(tokens_)));
  cached_ = std::clamp<int64_t>(std::ssize(tokens_) - 1, 0, cached_);
}

std::span<const float> Generator::logits() const {
  return {memory_.logits.data<float>(), static_cast<size_t>(memory_.logits.size())};
}

}  // namespace plait
