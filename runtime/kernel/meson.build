layer_sources += files('kernel_context.cc', 'run_status.cc')
