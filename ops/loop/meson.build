layer_sources += files('loop.cc')
