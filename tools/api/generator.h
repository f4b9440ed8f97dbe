// Generates text with a language model. docs/generation.md has an example.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "plait/graph/session/session.h"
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

  // Appends the prompt, and returns the tokens that follow it. If it fails, the conversation keeps
  // the prompt only if a token has come, and then keeps those too.
  absl::StatusOr<std::vector<int64_t>> Generate(std::span<const int64_t> prompt,
                                                const GenerateOptions& options);

  // Adds tokens to the conversation, and makes the plans with which `Next` will read them.
  absl::Status Append(std::span<const int64_t> tokens);
  // Chooses the next token and adds it. After a prompt has been read, this neither plans nor
  // allocates. If it fails, it has changed no token, and may be called again.
  absl::StatusOr<int64_t> Next(const Sampling& sampling = {}, const RunOptions& options = {});
  // Forgets all but the first `count` tokens.
  void Truncate(int64_t count);

  std::span<const int64_t> tokens() const { return tokens_; }
  // Returns the scores from which the last call of `Next` chose, if it succeeded.
  std::span<const float> logits() const;

 private:
  // These are what the runs read and write.
  struct Memory {
    State state;
    Tensor ids;
    Tensor length;
    Tensor logits;
  };

  Generator(Session session, const GeneratorOptions& options, Memory memory, BoundRun step);

  static absl::StatusOr<BoundRun> Bind(const Session& session, const Memory& memory, int64_t count,
                                       int64_t window);
  // Returns the run for a chunk of the prompt.
  absl::StatusOr<BoundRun> BindChunk(int64_t begin, int64_t count) const;
  int64_t ChunkAt(int64_t begin) const;
  absl::Status RunChunk(int64_t count, const RunOptions& options);
  absl::Status CheckRoom(int64_t count) const;

  Session session_;
  GeneratorOptions options_;
  Memory memory_;
  BoundRun step_;  // It takes one token.
  internal::Sampler sampler_;
  std::vector<int64_t> tokens_;
  int64_t cached_ = 0;  // The state holds this many tokens, which never include the last.
};

}  // namespace plait
