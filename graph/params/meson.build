layer_sources += files(
  'digests.cc',
  'float_weights.cc',
  'loss_scale.cc',
  'param_store.cc',
  'prepacked_weights.cc',
  'quantize.cc',
  'saved_params.cc',
  'weights.cc',
)
