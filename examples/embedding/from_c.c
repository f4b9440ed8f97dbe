/* Runs scores.json on a C program's own arrays: from_c scores.json */
#include <stdio.h>

#include "plait/c_api.h"

static int Failed(plait_status* status) {
  const int failed = status != NULL;
  if (failed) fprintf(stderr, "%s\n", plait_status_message(status));
  plait_status_free(status);
  return failed;
}

int main(int argc, char** argv) {
  float logits[2][3] = {{0, 0, 0}, {0, 0, 0}};
  float confidence[2];
  int64_t shape[] = {2, 3};
  const DLTensor in = {logits, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  const DLTensor out = {confidence, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
  const plait_binding input = {.name = "logits", .tensors = &in};
  const plait_binding output = {.name = "confidence", .tensors = &out};
  const plait_run_options options = {.struct_size = sizeof(options), .timeout_seconds = 60};

  plait_session* session = NULL;
  plait_run* run = NULL;
  int failed = Failed(plait_session_open(argc == 2 ? argv[1] : "scores.json", NULL, &session)) ||
               Failed(plait_run_bind(session, &input, 1, &output, 1, NULL, &run));

  /* Each execution reads the array as it is then. */
  for (int step = 0; step < 2 && !failed; ++step) {
    logits[1][0] = (float)step;
    failed = Failed(plait_run_execute(run, &options));
    if (!failed) printf("%.4f %.4f\n", confidence[0], confidence[1]);
  }
  plait_run_free(run);
  plait_session_free(session);
  return failed;
}
