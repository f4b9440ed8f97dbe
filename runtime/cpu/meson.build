layer_sources += files(
  'chain.cc',
  'copy.cc',
  'gemm.cc',
  'machine.cc',
  'rows.cc',
  'walk.cc',
  'wavefront.cc',
)
simd_sources += files('convert.cc', 'map.cc', 'panels.cc')
