layer_sources += files('process_group.cc', 'processes.cc', 'run_messages.cc', 'status_exchange.cc')
