layer_sources += files(
  'dtype.cc',
  'layout.cc',
  'library.cc',
  'memory.cc',
  'memory_budget.cc',
  'shape.cc',
  'shared_threads.cc',
  'status.cc',
  'thread_pool.cc',
)
