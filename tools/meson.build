subdir('serve')
subdir('cli')

bench = static_library(
  'bench',
  'bench/cpu_cases.cc',
  'bench/gpu_cases.cc',
  'bench/limits.cc',
  'bench/main.cc',
  'bench/stopping.cc',
  dependencies: [headers, onednn],
  override_options: unity,
  build_by_default: false,
)

executable(
  'plait-bench',
  link_whole: bench,
  dependencies: [plait, onednn],
  link_language: 'cpp',
)
