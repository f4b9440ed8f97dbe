layer_sources += files('distribution.cc', 'mesh.cc', 'placement.cc')
