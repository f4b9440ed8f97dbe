/* Builds a graph that moves w towards 8, and trains it. Each start goes on from the last one's
 * checkpoint: resume checkpoint.safetensors */
#include <stdio.h>
#include <stdlib.h>

#include "plait/c_api.h"

static const char* const kGraph =
    "{\"params\": [{\"name\": \"w\", \"dtype\": \"f32\", \"shape\": [], \"value\": 0}],"
    " \"nodes\": [{\"op\": \"constant\", \"out\": [\"goal\"], \"value\": 8.0},"
    "   {\"op\": \"sub\", \"in\": [\"w\", \"goal\"], \"out\": [\"error\"]},"
    "   {\"op\": \"mul\", \"in\": [\"error\", \"error\"], \"out\": [\"loss\"]},"
    "   {\"op\": \"sgd\", \"in\": [\"loss\", \"w\"], \"out\": [\"norm\"], \"lr\": 0.25}],"
    " \"outputs\": [\"loss\"]}";

static void Check(plait_status* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", plait_status_message(status));
  exit(1); /* NOLINT(concurrency-mt-unsafe): no run is in progress. */
}

int main(int argc, char** argv) {
  const char* path = argc == 2 ? argv[1] : "checkpoint.safetensors";
  plait_session_options options = {.struct_size = sizeof(options)};
  FILE* earlier = fopen(path, "rb");
  if (earlier != NULL) {
    options.checkpoint = path;
    fclose(earlier);
  }

  float loss = 0;
  const DLTensor scalar = {&loss, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, NULL, NULL, 0};
  const plait_binding output = {.name = "loss", .tensors = &scalar};
  plait_graph* graph = NULL;
  plait_session* session = NULL;
  plait_run* run = NULL;
  Check(plait_graph_new(&graph));
  Check(plait_graph_add(graph, kGraph));
  Check(plait_session_compile(graph, &options, &session));
  Check(plait_run_bind(session, NULL, 0, &output, 1, NULL, &run));

  for (int step = 0; step < 2; ++step) {
    Check(plait_run_execute(run, NULL));
    printf("%g\n", loss);
  }
  Check(plait_session_save(session, path, NULL));
  plait_run_free(run);
  plait_session_free(session);
  plait_graph_free(graph);
  return 0;
}
