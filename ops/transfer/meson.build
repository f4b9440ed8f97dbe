layer_sources += files('transfer.cc')
