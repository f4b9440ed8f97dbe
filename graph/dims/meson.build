layer_sources += files('formula.cc')
