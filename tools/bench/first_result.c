/* Gets one result of MiniLM, for 128 tokens, from ONNX Runtime's C library: first_result MODEL */
#include <onnxruntime_c_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { kInputs = 3, kTokens = 128, kThreads = 2 };

static const OrtApi* api;

static void Check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", api->GetErrorMessage(status));
  _Exit(1);
}

int main(int argc, char** argv) {
  static int64_t ones[kTokens];
  const int64_t shape[] = {1, kTokens};
  const char* names[kInputs] = {"input_ids", "attention_mask", "token_type_ids"};
  const char* output = "last_hidden_state";
  OrtEnv* environment = NULL;
  OrtSessionOptions* options = NULL;
  OrtSession* session = NULL;
  OrtMemoryInfo* memory = NULL;
  OrtValue* input = NULL;
  OrtValue* result = NULL;
  if (argc != 2) return 2;
  for (int i = 0; i < kTokens; ++i) ones[i] = 1;

  api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  Check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "first_result", &environment));
  Check(api->CreateSessionOptions(&options));
  Check(api->SetIntraOpNumThreads(options, kThreads));
  Check(api->CreateSession(environment, argv[1], options, &session));
  Check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  Check(api->CreateTensorWithDataAsOrtValue(memory, ones, sizeof(ones), shape, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &input));
  const OrtValue* inputs[kInputs] = {input, input, input};
  Check(api->Run(session, NULL, names, inputs, kInputs, &output, 1, &result));
  return 0;
}
