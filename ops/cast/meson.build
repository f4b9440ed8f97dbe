layer_sources += files('cast.cc')
