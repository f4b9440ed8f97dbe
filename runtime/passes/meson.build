layer_sources += files(
  'allocate.cc',
  'join_chains.cc',
  'join_launches.cc',
  'passes.cc',
  'synchronise.cc',
  'verify.cc',
)
