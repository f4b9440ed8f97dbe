layer_sources += files(
  'digests.cc',
  'host_copies.cc',
  'param_store.cc',
  'prepacked_weights.cc',
  'transfer.cc',
  'weights.cc',
)
