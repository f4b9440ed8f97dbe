layer_sources += files('comp_nodes.cc', 'executable.cc', 'run_context.cc')
