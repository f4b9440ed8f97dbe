layer_sources += files('host_copies.cc', 'host_tensor.cc', 'io_layout.cc', 'own_pieces.cc')
