layer_sources += files(
  'attach.cc',
  'binding.cc',
  'binding_runs.cc',
  'checkpoint.cc',
  'context_pool.cc',
  'engine.cc',
  'fingerprint.cc',
  'own_pieces.cc',
  'plan_cache.cc',
  'session.cc',
)
