layer_sources += files('distribution.cc', 'mesh.cc', 'parts.cc', 'placement.cc')
