catch2 = dependency('catch2', include_type: 'system', required: false, disabler: true)

suite_sources = {
  'runtime': [
    'runtime/executor_test.cc',
    'runtime/layout_test.cc',
    'runtime/memory_budget_test.cc',
    'runtime/nan_check_test.cc',
    'runtime/tensor_file_test.cc',
    'runtime/tensor_test.cc',
    'runtime/verify_test.cc',
  ],
  'api': ['api/batcher_test.cc', 'api/c_api_test.cc', 'api/generator_test.cc', 'api/models_test.cc'],
  'comm': ['comm/collectives_test.cc', 'comm/distribution_test.cc', 'comm/processes_test.cc', 'comm/redistribute_test.cc'],
  'fuzz': ['fuzz/fuzz_test.cc', 'fuzz/targets.cc'],
  'graph': [
    'graph/bad_step_test.cc',
    'graph/copy_test.cc',
    'graph/dims_test.cc',
    'graph/graph_file_test.cc',
    'graph/growth_test.cc',
    'graph/large_runs_test.cc',
    'graph/loop_test.cc',
    'graph/passes_test.cc',
    'graph/random_graph_test.cc',
    'graph/reproducible_test.cc',
    'graph/service_test.cc',
    'graph/session_test.cc',
    'graph/state_test.cc',
    'graph/tensor_ref_test.cc',
    'graph/training_test.cc',
    'graph/weights_test.cc',
  ],
  'ops': [
    'ops/attention_test.cc',
    'ops/conv_test.cc',
    'ops/dropout_test.cc',
    'ops/fusion_test.cc',
    'ops/known_values_test.cc',
    'ops/large_test.cc',
    'ops/losses_test.cc',
    'ops/precision_test.cc',
    'ops/quantize_test.cc',
    'ops/sum_order_test.cc',
    'ops/table.cc',
    'ops/table_test.cc',
  ],
}
if with_cuda
  suite_sources += {
    'cuda': [
      'cuda/attention_test.cc',
      'cuda/callers_test.cc',
      'cuda/execution_test.cc',
      'cuda/fusion_test.cc',
      'cuda/kernels_test.cc',
      'cuda/plan_test.cc',
      'cuda/support.cc',
    ],
  }
endif

suites = []
foreach suite, sources : suite_sources
  suites += static_library(
    suite + '-tests',
    sources,
    dependencies: [headers, catch2, highway, cuda_headers, dlpack],
    override_options: unity + ['optimization=0'],
  )
endforeach

# The references do the tests' heavy arithmetic, so these are optimised.
support = static_library(
  'test-support',
  'main.cc',
  'ops/reference.cc',
  'support/adversaries.cc',
  'support/array.cc',
  'support/checks.cc',
  'support/file_bytes.cc',
  'support/processes.cc',
  'support/random_graph.cc',
  dependencies: [headers, catch2, miniz],
  override_options: unity + ['optimization=1'],
)

tests = executable(
  'plait-tests',
  'support/allocations.cc',
  link_whole: suites + support,
  dependencies: [plait, catch2, highway, miniz],
  link_language: 'cpp',
)
test('plait', tests, timeout: 0, workdir: meson.project_source_root())

if with_cuda
  subdir('emulator')
endif
