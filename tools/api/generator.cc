#include "plait/tools/api/generator.h"

#include <algorithm>
#include <bit>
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

absl::StatusOr<Generator> Generator::Create(Session session, const GeneratorOptions& options) {
  return CatchExceptions([&]() -> absl::StatusOr<Generator> {
    if (options.capacity < 1 || options.chunk < 1) {
      return BadInput("the capacity and the chunk must be positive, not ", options.capacity,
                      " and ", options.chunk);
    }
    ABSL_ASSIGN_OR_RETURN(const int64_t vocabulary, VocabularyOf(session));
    Memory memory;
    ABSL_ASSIGN_OR_RETURN(memory.state, session.NewState({{Decoder::kCapacity, options.capacity}}));
    ABSL_ASSIGN_OR_RETURN(
        memory.ids, Tensor::Allocate(DType::kI64, {std::min(options.chunk, options.capacity)}));
    ABSL_ASSIGN_OR_RETURN(memory.length, Tensor::Allocate(DType::kI64, {}));
    ABSL_ASSIGN_OR_RETURN(memory.logits, Tensor::Allocate(DType::kF32, {1, vocabulary}));
    ABSL_ASSIGN_OR_RETURN(BoundRun step, Bind(session, memory, 1, options.capacity));
    return Generator(std::move(session), options, std::move(memory), std::move(step));
  });
}

Generator::Generator(Session session, const GeneratorOptions& options, Memory memory, BoundRun step)
    : session_(std::move(session)),
      options_(options),
      memory_(std::move(memory)),
      step_(std::move(step)),
      sampler_(memory_.logits.size()) {
  tokens_.reserve(options.capacity + 1);
}

absl::StatusOr<BoundRun> Generator::Bind(const Session& session, const Memory& memory,
                                         int64_t count, int64_t window) {
  DimSizes dims;
  if (session.dim_names().contains(Decoder::kWindow)) dims[Decoder::kWindow] = window;
  const Tensor ids = memory.ids.View(internal::Layout::Dense(DType::kI64, {1, count}));
  return session.Bind({{Decoder::kTokens, ids}, {Decoder::kLength, memory.length}},
                      {{Decoder::kLogits, memory.logits}}, dims, memory.state);
}

// A chunk's mask has a row of the window for each token, so the window is kept small. Powers of two
// keep the plans few.
absl::StatusOr<BoundRun> Generator::BindChunk(int64_t begin, int64_t count) const {
  const auto window = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(begin + count)));
  return Bind(session_, memory_, count, std::min(window, options_.capacity));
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
    for (int64_t begin = cached_; ChunkAt(begin) > 1; begin += ChunkAt(begin)) {
      ABSL_RETURN_IF_ERROR(BindChunk(begin, ChunkAt(begin)).status());
    }
    return absl::OkStatus();
  });
  if (!status.ok()) tokens_.resize(before);
  return status;
}

absl::Status Generator::RunChunk(int64_t count, const RunOptions& options) {
  std::copy_n(tokens_.begin() + cached_, count, memory_.ids.data<int64_t>());
  *memory_.length.data<int64_t>() = cached_;
  // The tokens have been checked, so what a run finds out of range is a position.
  const auto explain = [&](const absl::Status& status) {
    if (!absl::IsInvalidArgument(status)) return status;
    return BadInput("the model does not have positions for ", cached_ + count,
                    " tokens: ", status.message());
  };
  if (count == 1) return explain(step_.Run(options));
  step_.Wait().IgnoreError();  // A step that was interrupted may still be writing to the state.
  ABSL_ASSIGN_OR_RETURN(BoundRun run, BindChunk(cached_, count));
  return explain(run.Run(options));
}

absl::StatusOr<int64_t> Generator::Next(const Sampling& sampling, const RunOptions& options) {
  return CatchExceptions([&]() -> absl::StatusOr<int64_t> {
    const int64_t position = std::ssize(tokens_);
    if (position == 0) return BadInput("the prompt needs at least one token");
    ABSL_RETURN_IF_ERROR(internal::CheckSampling(sampling));
    ABSL_RETURN_IF_ERROR(CheckRoom(position));
    for (; cached_ + ChunkAt(cached_) < position; cached_ += ChunkAt(cached_)) {
      ABSL_RETURN_IF_ERROR(RunChunk(ChunkAt(cached_), options));
    }
    ABSL_RETURN_IF_ERROR(RunChunk(position - cached_, options));
    ABSL_ASSIGN_OR_RETURN(const int64_t token, sampler_.Choose(logits(), sampling, position));
    cached_ = position;
    return tokens_.emplace_back(token);
  });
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
