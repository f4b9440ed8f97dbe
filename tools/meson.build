str_format = dependency('absl_str_format', include_type: 'system')

subdir('serve')
subdir('cli')

# The code that is timed is in the library, so the benchmarks themselves are optimised little.
quick = unity + ['optimization=0']
timing = declare_dependency(
  link_with: static_library(
    'timing',
    'bench/cases.cc',
    'bench/gpu_cases.cc',
    'bench/table.cc',
    'bench/timer.cc',
    dependencies: headers,
    override_options: unity + ['optimization=1'],
    build_by_default: false,
  ),
  dependencies: [highway, str_format],
)

# The benchmarks take the machine's rate for matrix products from oneDNN.
onednn = dependency('dnnl', method: 'cmake', modules: 'DNNL::dnnl', include_type: 'system', required: false, disabler: true)
bench = static_library(
  'bench',
  'bench/gpu_timing.cc',
  'bench/limits.cc',
  'bench/main.cc',
  'bench/model_cases.cc',
  'bench/operator_cases.cc',
  'bench/peers.cc',
  'bench/stopping.cc',
  dependencies: [headers, onednn, timing],
  override_options: quick,
  build_by_default: false,
)
executable('plait-bench', link_whole: bench, dependencies: [timing, plait], link_language: 'cpp')
executable('plait-bench-batching', 'bench/batching.cc', dependencies: plait, link_language: 'cpp', override_options: quick)

if mpi.found()
  executable('plait-bench-mpi', 'bench/mpi.cc', dependencies: [timing, plait, mpi], link_language: 'cpp', override_options: quick)
endif
