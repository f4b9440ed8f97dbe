layer_sources += files(
  'attachment.cc',
  'forecast.cc',
  'gradients.cc',
  'partition.cc',
  'passes.cc',
  'recompute.cc',
  'rewrite.cc',
  'schedule.cc',
  'simplify.cc',
  'specialise.cc',
  'update_check.cc',
)
cuda_sources += files('update_check.cu')
