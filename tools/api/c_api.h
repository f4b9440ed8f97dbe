/* Plait's C API builds, runs and trains graphs. docs/c-api.md is its guide, and docs/embedding.md
 * has the rules for threads and memory.
 *
 * A function that can fail returns NULL if it succeeds, and otherwise a status for you to free.
 * In a struct of options, zero is the default of every field. Set `struct_size` and zero the rest,
 * and the program will work with later versions, whose structs only grow. A function that takes an
 * index returns NULL for one past the last. The functions that free accept NULL. */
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
typedef struct plait_graph plait_graph;
typedef struct plait_processes plait_processes;
typedef struct plait_pool plait_pool;
typedef struct plait_session plait_session;
typedef struct plait_state plait_state;
typedef struct plait_trace plait_trace;
typedef struct plait_run plait_run;
typedef struct plait_batcher plait_batcher;
typedef struct plait_request plait_request;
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
  PLAIT_ABORTED = 10,
  PLAIT_UNIMPLEMENTED = 12,
  PLAIT_INTERNAL = 13,
  PLAIT_UNAVAILABLE = 14,
  PLAIT_DATA_LOSS = 15
} plait_code;

/* All four accept NULL. */
int plait_status_code(const plait_status* status);
const char* plait_status_message(const plait_status* status);
/* Returns whether memory ran out, as opposed to a limit being passed, so that a retry may work. */
int plait_status_is_out_of_memory(const plait_status* status);
void plait_status_free(plait_status* status);

/* Frees what a function has put in a `char**`. */
void plait_string_free(char* string);

typedef struct {
  const char* name; /* It is spelt as in plait_session_options. */
  const char* description;
  int64_t memory_bytes;
} plait_device;

/* The CPU comes first, and then each GPU that can be used. These live as long as the program. */
const plait_device* plait_available_device(size_t index);
/* Gives a reason, such as an old driver, for each GPU of this machine that cannot be used. */
const char* plait_unusable_gpu(size_t index);

typedef struct {
  const char* name;
  int64_t size;
} plait_dim;

/* Describes an input, or any other var. */
typedef struct {
  const char* name;
  DLDataType dtype;
  int32_t rank;
  /* A dim has a name or a formula and the size -1, or else NULL and its size. */
  const plait_dim* shape;
} plait_input;

/* These are copies of tensors, on the host. */
typedef struct {
  size_t count;
  const char* const* names;
  const DLTensor* tensors;
} plait_tensors;

void plait_tensors_free(const plait_tensors* tensors);

/* A graph is empty, or comes from a graph file or an ONNX model, by its path or from its bytes. A
 * call that fails leaves it as it was. */
plait_status* plait_graph_new(plait_graph** graph);
plait_status* plait_graph_load(const char* path, plait_graph** graph);
plait_status* plait_graph_parse(const char* text, size_t length, plait_graph** graph);
void plait_graph_free(plait_graph* graph);

/* Adds a part of a graph file: a JSON object with any of its keys, such as "inputs", "nodes" and
 * "outputs". It may name the vars that the graph has already. */
plait_status* plait_graph_add(plait_graph* graph, const char* json);
/* Gives a param a copy of this host tensor as its value. */
plait_status* plait_graph_set_value(plait_graph* graph, const char* param, const DLTensor* value);
/* Places an input, a param or a state anew. The JSON object has its "placement" or its "device". */
plait_status* plait_graph_set_placement(plait_graph* graph, const char* name, const char* json);

/* An optional input has a default, and can be fed only once it has been required. */
const char* plait_graph_optional_input(const plait_graph* graph, size_t index);
plait_status* plait_graph_require_input(plait_graph* graph, const char* name);

/* Describes the var of this name. The description lasts until the graph is next used. */
plait_status* plait_graph_find(plait_graph* graph, const char* name, const plait_input** var);

/* Writes a graph file. Unless `weights` is NULL, the params' values go to a file of that name. */
plait_status* plait_graph_save(const plait_graph* graph, const char* path, const char* weights);
plait_status* plait_graph_format(const plait_graph* graph, char** text);

typedef struct {
  size_t struct_size;
  double patience_seconds; /* A process waits this long for another. The default is 30 minutes. */
} plait_process_options;

/* Joins the processes of the MPI_Comm that `communicator` points to, which has `size` bytes. If it
 * is NULL, this starts MPI and joins all that mpirun started. `options` may be NULL. */
plait_status* plait_processes_join(const void* communicator, size_t size,
                                   const plait_process_options* options,
                                   plait_processes** processes);
int plait_processes_rank(const plait_processes* processes);
int plait_processes_size(const plait_processes* processes);
/* Gives every process the first failure that any has. `failure` describes this one's, or is NULL.
 */
plait_status* plait_processes_agree(const plait_processes* processes, const char* failure);
/* Tells the others that this process has ended, and of any `failure`. It frees `processes`, and
 * must be the last call on them, before MPI is finalized. If Plait started MPI, this finalizes it.
 */
plait_status* plait_processes_leave(plait_processes* processes, const char* failure);

enum { PLAIT_TRANSPORT_AUTO, PLAIT_TRANSPORT_COPY, PLAIT_TRANSPORT_NCCL };
enum { PLAIT_CAPTURE_WHEN_WARM, PLAIT_CAPTURE_AT_ONCE, PLAIT_CAPTURE_NEVER };
enum { PLAIT_QUANTIZE_NONE, PLAIT_QUANTIZE_INT8, PLAIT_QUANTIZE_INT4 };
enum { PLAIT_LOG_INFO, PLAIT_LOG_WARNING };

/* A pool is a plait::SharedThreads for sessions, and a plait::MemoryBudget for batchers, which may
 * outlive it. With `threads` at 0 it has all that are allowed, and with `memory` at 0 no budget. */
plait_status* plait_pool_new(int32_t threads, int64_t memory, plait_pool** pool);
void plait_pool_free(plait_pool* pool);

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
  const char* checkpoint;
  const plait_dim* dims;
  size_t dim_count;
  const plait_processes* processes;
  int32_t no_fuse;
  int32_t no_join_kernels;
  const plait_pool* pool; /* Its threads replace `threads`. */
  const char* precision;  /* With "bf16" or "f16", an f32 graph's products are of that type. */
  int64_t micro_batch;
  int32_t fully_shard;
  int32_t reproducible;
} plait_session_options;

/* `options` may be NULL. The text's weights are named relative to the working folder. */
plait_status* plait_session_open(const char* path, const plait_session_options* options,
                                 plait_session** session);
plait_status* plait_session_open_text(const char* text, size_t length,
                                      const plait_session_options* options,
                                      plait_session** session);
/* The session neither changes the graph nor refers to it. */
plait_status* plait_session_compile(const plait_graph* graph, const plait_session_options* options,
                                    plait_session** session);
/* A session's runs may outlive it. */
void plait_session_free(plait_session* session);

/* What these return lives as long as the session. The last gives the names of the named dims. */
const plait_input* plait_session_input(const plait_session* session, size_t index);
const char* plait_session_output(const plait_session* session, size_t index);
const plait_input* plait_session_output_type(const plait_session* session, size_t index);
const plait_input* plait_session_state(const plait_session* session, size_t index);
const char* plait_session_dim(const plait_session* session, size_t index);

/* Reports the shapes and memory of a run with these dims, as `plait plan --json` prints them. */
plait_status* plait_session_explain(const plait_session* session, const plait_dim* dims,
                                    size_t count, char** json);

enum { PLAIT_LISTING_NODES, PLAIT_LISTING_INSTRUCTIONS, PLAIT_LISTING_PICTURE };

/* Shows the plan of such a run to people. The picture is SVG. */
plait_status* plait_session_listing(const plait_session* session, const plait_dim* dims,
                                    size_t count, int listing, char** text);

plait_status* plait_session_warm_up(const plait_session* session, const plait_dim* dims,
                                    size_t count);

/* Counts the plans that are kept for later runs, and the bytes of those and of idle memory. */
plait_status* plait_session_cache_stats(const plait_session* session, int64_t* plans,
                                        int64_t* bytes);

/* Returns whether the session's runs change params. */
int plait_session_updates(const plait_session* session);
/* Gives a session that shares these params, and whose runs change none. Either may be freed first.
 */
plait_status* plait_session_without_updates(const plait_session* session, plait_session** reader);

/* Copies every param, an optimiser's state included. They are named by their keys, in order. */
plait_status* plait_session_params(const plait_session* session, const plait_tensors** params);

typedef struct {
  const char* key;
  const char* value;
} plait_metadata;

typedef struct {
  size_t struct_size;
  int32_t weights_only; /* If this is set, the file is an export in place of a checkpoint. */
  const plait_metadata* metadata;
  size_t metadata_count;
} plait_save_options;

/* Saves a safetensors file, completely or not at all. `options` may be NULL. */
plait_status* plait_session_save(const plait_session* session, const char* path,
                                 const plait_save_options* options);
/* Saves the model of this name with its tuned weights, as ONNX or as safetensors, by the ending of
 * `path`. `like` names its original checkpoint. Either may be NULL; see plait::ExportModel. */
plait_status* plait_session_export(const plait_session* session, const char* path,
                                   const char* model, const char* like);
/* Reads one entry of a safetensors file's metadata. The value is NULL if the file has no such key.
 */
plait_status* plait_read_metadata(const char* path, const char* key, char** value);

/* Makes a copy of the graph's states, all zeros, for one run at a time to use. `dims` sizes their
 * shapes. The runs that are bound to it may outlive it. */
plait_status* plait_state_new(const plait_session* session, const plait_dim* dims, size_t count,
                              plait_state** state);
void plait_state_free(plait_state* state);

/* A trace records the steps of the executions that are given it. They must not overlap, and must
 * end before it is freed. It is saved in the Trace Event format, which Perfetto opens. */
plait_status* plait_trace_new(plait_trace** trace);
plait_status* plait_trace_save(const plait_trace* trace, const char* path);
void plait_trace_free(plait_trace* trace);

/* Binds an input or an output. The DLTensor is copied, but its data must outlive the run. */
typedef struct {
  const char* name;
  /* This is one whole tensor, or a piece for each mesh position. NULL makes Plait allocate an
   * output. A position that has no piece, as of a pinned var, takes a DLTensor of zeros. */
  const DLTensor* tensors;
  /* These are the number of pieces and the shape of the whole, or 0 and NULL for a whole tensor.
   * In a session with `processes`, pieces with no shape are those of this process alone. */
  size_t piece_count;
  const int64_t* whole_shape;
} plait_binding;

typedef struct {
  size_t struct_size;
  const plait_dim* dims; /* These size the named dims that no input has. */
  size_t dim_count;
  const plait_state* state; /* By default, the run has new states of its own. */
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
  int32_t check_nan; /* If this is set, the first kernel that makes a NaN causes PLAIT_ABORTED. */
  plait_trace* trace;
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
/* Copies such an output's piece at each of this process's positions. No other process takes part.
 */
plait_status* plait_run_own_pieces(plait_run* run, const char* name, const plait_tensors** pieces);

/* A field means what its namesake in plait::BatcherOptions does. The budget is that of `pool`. */
typedef struct {
  size_t struct_size;
  const plait_pool* pool;
  int64_t max_rows;
  int32_t max_running;
  int32_t max_waiting;
} plait_batcher_options;

/* A batcher joins the requests of any number of threads into runs, and may outlive its session.
 * `options` may be NULL. Freeing it cancels the requests that wait, unless a generator has it. */
plait_status* plait_batcher_new(const plait_session* session, const plait_batcher_options* options,
                                plait_batcher** batcher);
void plait_batcher_free(plait_batcher* batcher);

typedef struct {
  size_t struct_size;
  double timeout_seconds;     /* It counts from the call. */
  const char* const* outputs; /* The default is all. */
  size_t output_count;
  const plait_dim* dims; /* These size the named dims that no input has. */
  size_t dim_count;
  /* This is called once the answer is there, on one of Plait's threads or before the request's
   * handle is returned. It must not wait or call Plait, and is not called if submitting fails. */
  void (*on_done)(void* data, int code);
  void* data;
} plait_request_options;

/* Queues a request without waiting. Its inputs are whole tensors on the host, whose data must not
 * change until the answer. `options` may be NULL. */
plait_status* plait_batcher_submit(const plait_batcher* batcher, const plait_tensors* inputs,
                                   const plait_request_options* options, plait_request** request);
/* Waits for the answer, and gives the outputs in the order of their names. */
plait_status* plait_request_wait(const plait_request* request, const plait_tensors** outputs);
/* Any thread may call this. */
void plait_request_cancel(plait_request* request);
/* Cancels the request if it has no answer yet, and waits until its inputs are no longer in use. */
void plait_request_free(plait_request* request);

typedef struct {
  size_t struct_size;
  int64_t capacity; /* The cache has room for this many tokens. The default is 2,048. */
  int64_t chunk;    /* One run takes at most this many tokens of a prompt. The default is 256. */
  /* If this is set, the conversation is with its session, and shares its steps with others. */
  const plait_batcher* batcher;
} plait_generator_options;

/* Starts a conversation with a session that was opened `for_generation`, and may outlive it.
 * `options` may be NULL. The functions are those of plait::Generator. */
plait_status* plait_generator_new(const plait_session* session,
                                  const plait_generator_options* options,
                                  plait_generator** generator);
void plait_generator_free(plait_generator* generator);

plait_status* plait_generator_append(plait_generator* generator, const int64_t* tokens,
                                     size_t count);

/* A field means what its namesake in plait::Sampling does, except that a top_p of 0 means 1. The
 * others are as in plait_run_options. */
typedef struct {
  size_t struct_size;
  double timeout_seconds;
  double temperature;
  int64_t top_k;
  double top_p;
  uint64_t seed;
  int32_t check_nan;
  plait_trace* trace;
} plait_next_options;

/* Chooses the next token, and adds it to the conversation. `options` may be NULL. */
plait_status* plait_generator_next(plait_generator* generator, const plait_next_options* options,
                                   int64_t* token);
/* Cancels the call of plait_generator_next that is under way or else comes next. Any thread may
 * call it. */
void plait_generator_cancel(plait_generator* generator);
/* Forgets all but the first `count` tokens. */
void plait_generator_truncate(plait_generator* generator, size_t count);

/* These give the conversation, and the scores from which the last call of plait_generator_next
 * chose, if it succeeded. They last until the generator is next changed. */
const int64_t* plait_generator_tokens(const plait_generator* generator, size_t* count);
const float* plait_generator_logits(const plait_generator* generator, size_t* count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming, performance-enum-size) */

#endif
