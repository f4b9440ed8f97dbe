layer_sources += files('all_gather.cc', 'plan.cc', 'plan_builder.cc', 'topology.cc')
