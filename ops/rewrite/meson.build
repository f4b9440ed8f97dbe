layer_sources += files('decompositions.cc', 'patterns.cc')
