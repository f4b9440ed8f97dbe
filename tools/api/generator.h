// Generates text with a language model. docs/generation.md has an example.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "plait/graph/batch/batcher.h"
#include "plait/tools/api/sampler.h"

namespace plait {

struct GeneratorOptions {
  int64_t capacity = 2048;  // The cache has room for this many tokens.
  int64_t chunk = 256;      // One run takes at most this many tokens of a prompt.
};

struct GenerateOptions {
  int64_t new_tokens = 0;
  std::vector<int64_t> stop_tokens;  // Any of these is the last token.
  Sampling sampling;
  RunOptions run;  // Its timeout is for each step.
  // This is given each token as it comes, and returns whether to go on.
  std::function<bool(int64_t)> on_token;
};

// A generator is one conversation: its tokens, and their cache on the session's devices. Any number
// may share a session, and one thread at a time may use each.
class Generator {
 public:
  // The session's graph must be a decoder, such as `ConvertForGeneration` makes.
  static absl::StatusOr<Generator> Create(Session session, const GeneratorOptions& options = {});
  // This conversation shares its steps with the others that are waiting for one, and gets the same
  // tokens. The batcher makes its plans and its cache when they are first needed. Its runs cannot
  // be observed.
  static absl::StatusOr<Generator> Create(Batcher batcher, const GeneratorOptions& options = {});

  // Appends the prompt, and returns the tokens that follow it. If it fails, the conversation keeps
  // the prompt only if a token has come, and then keeps those too.
  absl::StatusOr<std::vector<int64_t>> Generate(std::span<const int64_t> prompt,
                                                const GenerateOptions& options);

  // Adds tokens to the conversation, and makes the plans with which `Next` will read them.
  absl::Status Append(std::span<const int64_t> tokens);
  // Chooses the next token and adds it. After a prompt has been read, this neither plans nor
  // allocates. If it fails, it has changed no token, and may be called again.
  absl::StatusOr<int64_t> Next(const Sampling& sampling = {}, const RunOptions& options = {});
  // Does the same through the batcher without waiting, and calls `on_done` as `Batcher::Submit`
  // does. The timeout counts from now. Until that call, nothing may use, move or destroy the
  // generator.
  void Next(const Sampling& sampling, const RunOptions& options,
            std::function<void(absl::StatusOr<int64_t>)> on_done);
  // Forgets all but the first `count` tokens.
  void Truncate(int64_t count);

  std::span<const int64_t> tokens() const { return tokens_; }
  // Returns the scores from which the last call of `Next` chose, if it succeeded.
  std::span<const float> logits() const;

 private:
  // These are what the runs read and write.
  struct Memory {
    std::shared_ptr<State> state = std::make_shared<State>();
    Tensor ids;
    Tensor length;
    Tensor logits;
  };

  Generator(Session session, const GeneratorOptions& options, Memory memory);

  static absl::StatusOr<Generator> WithoutCache(Session session, const GeneratorOptions& options);

  // A chunk is the `count` tokens from `begin` on that one run reads.
  int64_t ChunkAt(int64_t begin) const;
  DimSizes DimsOfChunk(int64_t begin, int64_t count) const;
  TensorMap InputsOfChunk(int64_t count) const;
  absl::StatusOr<BoundRun> BindChunk(int64_t begin, int64_t count) const;

  // These work on the first chunk that is not in the cache.
  void LoadChunk();
  Batcher::Request RequestForChunk(const RunOptions& options);
  absl::Status TakeAnswer(const absl::StatusOr<TensorMap>& answer);
  absl::Status RunChunk(const RunOptions& options);
  // Takes the status of its run, and returns the next token if it was the last chunk.
  absl::StatusOr<std::optional<int64_t>> EndChunk(const absl::Status& status,
                                                  const Sampling& sampling);

  absl::Status CheckNext(const Sampling& sampling, const RunOptions& options) const;
  absl::Status CheckRoom(int64_t count) const;

  Session session_;
  GeneratorOptions options_;
  Memory memory_;
  // Exactly one of these two is set. The run takes one token.
  std::optional<Batcher> batcher_;
  std::optional<BoundRun> step_;
  internal::Sampler sampler_;
  std::vector<int64_t> tokens_;
  int64_t cached_ = 0;  // The state holds this many tokens, which never include the last.
};

}  // namespace plait
