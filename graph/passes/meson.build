layer_sources += files(
  'check.cc',
  'forecast.cc',
  'gradients.cc',
  'partition.cc',
  'passes.cc',
  'recompute.cc',
  'rewrite.cc',
  'simplify.cc',
  'specialise.cc',
)
