layer_sources += files('reshape.cc', 'shape.cc', 'slice.cc')
