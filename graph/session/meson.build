layer_sources += files(
  'binding.cc',
  'binding_runs.cc',
  'checkpoint.cc',
  'context_pool.cc',
  'engine.cc',
  'fingerprint.cc',
  'plan_cache.cc',
  'session.cc',
  'state_memory.cc',
)
