layer_sources += files('nan_check.cc', 'trace.cc')
