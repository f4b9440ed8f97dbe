/* Plait's C API runs graph files. docs/embedding.md has the rules for threads and memory.
 *
 * A function that can fail returns NULL if it succeeds, and otherwise a status for you to free.
 * In a struct of options, zero is the default of every field. Set `struct_size` and zero the rest,
 * and the program will work with later versions, whose structs only grow. */
#ifndef PLAIT_C_API_H
#define PLAIT_C_API_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming, performance-enum-size) */
#ifdef __cplusplus
extern "C" {
#endif

typedef struct plait_status plait_status;
typedef struct plait_session plait_session;
typedef struct plait_run plait_run;
typedef struct plait_generator plait_generator;

const char* plait_version(void);

/* The codes are numbered as in gRPC. Later versions may use more of its codes. */
typedef enum {
  PLAIT_OK = 0,
  PLAIT_CANCELLED = 1,
  PLAIT_INVALID_ARGUMENT = 3,
  PLAIT_DEADLINE_EXCEEDED = 4,
  PLAIT_RESOURCE_EXHAUSTED = 8,
  PLAIT_FAILED_PRECONDITION = 9,
  PLAIT_UNIMPLEMENTED = 12,
  PLAIT_INTERNAL = 13,
  PLAIT_UNAVAILABLE = 14
} plait_code;

/* All three accept NULL. */
int plait_status_code(const plait_status* status);
const char* plait_status_message(const plait_status* status);
void plait_status_free(plait_status* status);

typedef struct {
  const char* name;
  int64_t size;
} plait_dim;

enum { PLAIT_TRANSPORT_AUTO, PLAIT_TRANSPORT_COPY, PLAIT_TRANSPORT_NCCL };
enum { PLAIT_CAPTURE_WHEN_WARM, PLAIT_CAPTURE_AT_ONCE, PLAIT_CAPTURE_NEVER };
enum { PLAIT_QUANTIZE_NONE, PLAIT_QUANTIZE_INT8, PLAIT_QUANTIZE_INT4 };
enum { PLAIT_LOG_INFO, PLAIT_LOG_WARNING };

/* A field means what its namesake in plait::SessionOptions or plait::CudaOptions does. */
typedef struct {
  size_t struct_size;
  const char* devices;   /* A list such as "cuda:0,cuda:1". The default is the CPU. */
  const char* weights;   /* This file replaces the graph's weights. */
  const plait_dim* mesh; /* These are new sizes for mesh axes. */
  size_t mesh_count;
  int64_t max_memory;
  int64_t cache_bytes; /* A negative number keeps nothing. */
  int32_t threads;
  int32_t transport;
  int32_t capture;
  int32_t tf32;
  int32_t forward_sm_margin;
  int32_t backward_sm_margin;
  void (*log)(void* log_data, int level, const char* message);
  void* log_data;
  int32_t for_generation; /* If this is set, the graph goes through plait::ConvertForGeneration. */
  int32_t auto_shard;     /* If this is set, it goes through plait::AutoShard. */
  int32_t quantize;
} plait_session_options;

/* `options` may be NULL. The text's weights are named relative to the working folder. */
plait_status* plait_session_open(const char* path, const plait_session_options* options,
                                 plait_session** session);
plait_status* plait_session_open_text(const char* text, size_t length,
                                      const plait_session_options* options,
                                      plait_session** session);
/* A session's runs may outlive it. */
void plait_session_free(plait_session* session);

/* Describes an input. What it points to lives as long as the session. */
typedef struct {
  const char* name;
  DLDataType dtype;
  int32_t rank;
  const plait_dim* shape; /* A dim has a name and the size -1, or else NULL and its size. */
} plait_input;

/* Each returns NULL for an index past the last. */
const plait_input* plait_session_input(const plait_session* session, size_t index);
const char* plait_session_output(const plait_session* session, size_t index);

/* Reports the shapes and memory of a run with these dims, as `plait plan --json` prints them. */
plait_status* plait_session_explain(const plait_session* session, const plait_dim* dims,
                                    size_t count, char** json);
void plait_string_free(char* string);

plait_status* plait_session_warm_up(const plait_session* session, const plait_dim* dims,
                                    size_t count);

/* Binds an input or an output. The DLTensor is copied, but its data must outlive the run. */
typedef struct {
  const char* name;
  /* This is one whole tensor, or a piece for each mesh position. NULL makes Plait allocate an
   * output. A position that has no piece, as of a pinned var, takes a DLTensor of zeros. */
  const DLTensor* tensors;
  /* These are the number of pieces and the shape of the whole, or 0 and NULL for a whole tensor. */
  size_t piece_count;
  const int64_t* whole_shape;
} plait_binding;

typedef struct {
  size_t struct_size;
  const plait_dim* dims; /* These size the named dims that no input has. */
  size_t dim_count;
} plait_bind_options;

/* Each execution reads the inputs anew, and computes only the outputs that are listed. `options`
 * may be NULL. */
plait_status* plait_run_bind(const plait_session* session, const plait_binding* inputs,
                             size_t input_count, const plait_binding* outputs, size_t output_count,
                             const plait_bind_options* options, plait_run** run);
/* Waits for any work that is in progress, and frees the run. */
void plait_run_free(plait_run* run);

typedef struct {
  size_t struct_size;
  double timeout_seconds;
  /* An execution on your GPU tensors comes after the work that is queued when it is called. On a
   * GPU that is listed here it follows only the cudaStream_t beside it, and on any other it follows
   * every stream. A GPU may be listed several times. */
  const int* gpus;
  void* const* streams;
  size_t stream_count;
} plait_run_options;

/* These are BoundRun's Run, Start, Enqueue and Wait. `options` and `on_done` may be NULL. */
plait_status* plait_run_execute(plait_run* run, const plait_run_options* options);
plait_status* plait_run_start(plait_run* run, const plait_run_options* options,
                              void (*on_done)(void* data, int code), void* data);
plait_status* plait_run_enqueue(plait_run* run, const int* gpus, void* const* streams,
                                size_t count);
plait_status* plait_run_wait(plait_run* run, const plait_run_options* options);

/* Cancels the execution, or the wait for queued work, that is under way or else comes next. Any
 * thread may call it. */
void plait_run_cancel(plait_run* run);

/* Gets an output that Plait allocated, on the host. Call its deleter, before or after freeing the
 * run. The run's next execution overwrites it. */
plait_status* plait_run_output(plait_run* run, const char* name, DLManagedTensorVersioned** tensor);

typedef struct {
  size_t struct_size;
  int64_t capacity; /* The cache has room for this many tokens. The default is 2,048. */
  int64_t chunk;    /* One run takes at most this many tokens of a prompt. The default is 256. */
} plait_generator_options;

/* Starts a conversation with a session that was opened `for_generation`, and may outlive it.
 * `options` may be NULL. The functions are those of plait::Generator. */
plait_status* plait_generator_new(const plait_session* session,
                                  const plait_generator_options* options,
                                  plait_generator** generator);
void plait_generator_free(plait_generator* generator);

plait_status* plait_generator_append(plait_generator* generator, const int64_t* tokens,
                                     size_t count);

/* A field means what its namesake in plait::Sampling does, except that a top_p of 0 means 1. */
typedef struct {
  size_t struct_size;
  double timeout_seconds;
  double temperature;
  int64_t top_k;
  double top_p;
  uint64_t seed;
} plait_next_options;

/* Chooses the next token, and adds it to the conversation. `options` may be NULL. */
plait_status* plait_generator_next(plait_generator* generator, const plait_next_options* options,
                                   int64_t* token);
/* Cancels the call of plait_generator_next that is under way or else comes next. Any thread may
 * call it. */
void plait_generator_cancel(plait_generator* generator);
/* Forgets all but the first `count` tokens. */
void plait_generator_truncate(plait_generator* generator, size_t count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming, performance-enum-size) */

#endif
