// Generates text.

#include "plait/tools/api/c/handles.h"

namespace plait::internal {
namespace {

template <class Element>
const Element* ElementsAndCount(std::span<const Element> elements, size_t* count) {
  if (count != nullptr) *count = elements.size();
  return elements.data();
}

}  // namespace

extern "C" {

plait_status* plait_generator_new(const plait_session* session,
                                  const plait_generator_options* options,
                                  plait_generator** generator) {
  return Making(__func__, {session}, generator, [&]() -> absl::StatusOr<plait_generator*> {
    ABSL_ASSIGN_OR_RETURN(const plait_generator_options given, ReadOptions(options));
    GeneratorOptions sizes;
    if (given.capacity != 0) sizes.capacity = given.capacity;
    if (given.chunk != 0) sizes.chunk = given.chunk;
    ABSL_ASSIGN_OR_RETURN(Generator made, given.batcher != nullptr
                                              ? Generator::Create(given.batcher->batcher, sizes)
                                              : Generator::Create(session->session, sizes));
    return new plait_generator{{}, std::move(made)};
  });
}

void plait_generator_free(plait_generator* generator) { delete generator; }

plait_status* plait_generator_append(plait_generator* generator, const int64_t* tokens,
                                     size_t count) {
  return Boundary(__func__, {generator}, [&] {
    if (tokens == nullptr && count > 0) return BadInput("a list of ", count, " tokens is null");
    return generator->generator.Append({tokens, count});
  });
}

plait_status* plait_generator_next(plait_generator* generator, const plait_next_options* options,
                                   int64_t* token) {
  return Boundary(__func__, {generator, token}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const plait_next_options given, ReadOptions(options));
    ABSL_RETURN_IF_ERROR(
        generator->Begin(given.timeout_seconds, given.check_nan != 0, given.trace));
    const absl::StatusOr<int64_t> next = generator->generator.Next(
        {given.temperature, given.top_k, given.top_p == 0 ? 1 : given.top_p, given.seed},
        generator->options);
    if (next.ok()) *token = *next;
    return generator->Ended(next.status());
  });
}

void plait_generator_cancel(plait_generator* generator) {
  if (generator != nullptr) generator->Cancel();
}

void plait_generator_truncate(plait_generator* generator, size_t count) {
  if (generator == nullptr) return;
  const size_t kept = std::min(count, generator->generator.tokens().size());
  generator->generator.Truncate(static_cast<int64_t>(kept));
}

const int64_t* plait_generator_tokens(const plait_generator* generator, size_t* count) {
  return ElementsAndCount(
      generator == nullptr ? std::span<const int64_t>() : generator->generator.tokens(), count);
}

const float* plait_generator_logits(const plait_generator* generator, size_t* count) {
  return ElementsAndCount(
      generator == nullptr ? std::span<const float>() : generator->generator.logits(), count);
}

}  // extern "C"
}  // namespace plait::internal
