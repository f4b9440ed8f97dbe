layer_sources += files(
  'dtype.cc',
  'layout.cc',
  'library.cc',
  'memory.cc',
  'shape.cc',
  'status.cc',
  'thread_pool.cc',
)
