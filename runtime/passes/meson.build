layer_sources += files(
  'allocate.cc',
  'finish.cc',
  'join_kernels.cc',
  'join_launches.cc',
  'synchronise.cc',
  'verify.cc',
)
