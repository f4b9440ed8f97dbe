layer_sources += files('collectives.cc', 'redistribute.cc')
