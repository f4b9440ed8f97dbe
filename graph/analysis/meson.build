layer_sources += files('auto_shard.cc', 'index_bounds.cc', 'row_axes.cc')
