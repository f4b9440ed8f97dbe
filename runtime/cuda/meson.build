if with_cuda
  layer_sources += files(
    'api.cc',
    'copies.cc',
    'cublas.cc',
    'gemm.cc',
    'gpus.cc',
    'inventory.cc',
    'launch.cc',
    'memory.cc',
    'queues.cc',
    'replay.cc',
    'staging.cc',
    'streams.cc',
    'transport_lock.cc',
  )
endif
cuda_sources += files('convert.cu', 'map.cu', 'tiled_gemm.cu', 'transpose.cu')
