layer_sources += files(
  'forecast.cc',
  'gradients.cc',
  'partition.cc',
  'passes.cc',
  'recompute.cc',
  'rewrite.cc',
  'simplify.cc',
  'specialise.cc',
)
