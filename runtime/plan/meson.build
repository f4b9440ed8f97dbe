layer_sources += files('all_gather.cc', 'memory_order.cc', 'plan.cc', 'plan_builder.cc', 'topology.cc')
