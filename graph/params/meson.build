layer_sources += files('digests.cc', 'param_store.cc', 'prepacked_weights.cc', 'weights.cc')
