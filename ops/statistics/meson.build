layer_sources += files('statistics.cc')
