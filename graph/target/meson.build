layer_sources += files('target.cc')
