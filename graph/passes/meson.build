layer_sources += files(
  'check.cc',
  'cuts.cc',
  'forecast.cc',
  'fully_shard.cc',
  'gradients.cc',
  'micro_batch.cc',
  'partition.cc',
  'passes.cc',
  'recompute.cc',
  'rewrite.cc',
  'simplify.cc',
  'specialise.cc',
)
