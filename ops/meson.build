layer_sources += files('builtin.cc')

foreach folder : [
  'clip_loss',
  'cross_entropy',
  'elementwise',
  'gather',
  'matmul',
  'norm',
  'optimiser',
  'reduce',
  'rewrite',
  'shape',
  'softmax',
  'source',
  'transfer',
]
  subdir(folder)
endforeach
